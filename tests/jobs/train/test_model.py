import jax
import numpy as np

from jaxfront._jobs.train._model import sampled_softmax_loss


def test_with_every_item_drawn_the_loss_is_the_full_cross_entropy():
    scores = np.random.default_rng(0).normal(size=(5, 7))
    true = np.array([0, 6, 2, 2, 3])
    drawn = np.array([0, 1, 1, 1, 2, 2, 3, 4, 5, 6])
    logits = np.column_stack([scores[np.arange(5), true], scores[:, drawn]]).astype(np.float32)
    log_draws = np.log(np.bincount(drawn)[drawn]).astype(np.float32)
    loss = jax.jit(sampled_softmax_loss)(logits, log_draws, true[:, None] == drawn)
    np.testing.assert_allclose(loss, np.log(np.exp(scores).sum(1)) - logits[:, 0], rtol=1e-5)
