import collections
import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from jaxfront._jobs.generate._batcher import Batcher, Request
from jaxfront._jobs.generate.model._config import decoder_config
from jaxfront._jobs.generate.model._decoder import Decoder
from jaxfront._jobs.generate.model._sampling import Sampling
from jaxfront._jobs.generate.model._weights import decoder_weights
from tests.tiny_model import CONFIG, random_tensors, reference_logits

TENSORS = random_tensors(CONFIG)


def requests_of(*sizes):
    random = np.random.default_rng(0)
    return [
        Request(id, random.integers(256, size=given).tolist(), (id, 7), new)
        for id, (given, new) in enumerate(sizes)
    ]


def serve(requests, *, dtype="float32", invariant=False, sampling=None, **batching):
    """Returns each request's logits and new tokens, and the passes."""
    config = decoder_config(CONFIG)
    decoder = Decoder(config, decoder_weights(config, TENSORS, jnp.dtype(dtype)), invariant=invariant)
    batcher = Batcher(decoder=decoder, sampling=sampling or Sampling(), **batching)
    passes, logits = list(batcher.run(requests)), collections.defaultdict(list)
    for done in passes:
        for row, id in enumerate(done.logit_rows.requests):
            logits[id].append(np.asarray(done.logits)[row])
    tokens = {request.id: new for done in passes for request, new in done.finished}
    return {id: np.stack(logits[id]) for id in tokens}, tokens, passes


def caches_of(passes):
    """The slots and length of the cache, each time that they change."""
    return [cache for cache, _ in itertools.groupby(done.shapes[2:4] for done in passes)]


@pytest.mark.usefixtures("unoptimised")
def test_slots_are_reused_moved_and_resized_without_harm():
    requests = requests_of(*[(1, 1)] * 7, (20, 3), *[(1, 1)] * 7, (128, 2), (2, 4))
    logits, tokens, passes = serve(requests, batch_size=16, prefill_chunk=16)
    for request in requests:
        sequence = request.prompt + tokens[request.id][:-1]
        expected = reference_logits(CONFIG, TENSORS, sequence)[-request.max_tokens :]
        np.testing.assert_allclose(logits[request.id], expected, atol=1e-4)
        assert tokens[request.id] == expected.argmax(1).tolist()
    assert caches_of(passes) == [(16, 128), (8, 128), (8, 256), (8, 128)]
    assert max(sum(len(span.tokens) for span in done.fed) for done in passes) == 16


def assert_invariant(requests, batchings, *, dtype, tolerance, **options):
    """Returns each batching's caches. `tolerance` bounds the root mean square error of a request's logits."""
    options |= {"dtype": dtype, "invariant": True}
    alone, tokens, _ = serve(requests, batch_size=1, prefill_chunk=1, **options)
    caches = []
    for batch_size, chunk in batchings:
        requests = requests[::-1]
        batched = serve(requests, batch_size=batch_size, prefill_chunk=chunk, **options)
        assert batched[1] == tokens
        assert [id for id in alone if batched[0][id].tobytes() != alone[id].tobytes()] == []
        caches.append(caches_of(batched[2]))
    rounded = {name: tensor.astype(jnp.dtype(dtype)) for name, tensor in TENSORS.items()}
    for request in requests:
        expected = reference_logits(CONFIG, rounded, request.prompt + tokens[request.id][:-1])
        error = alone[request.id] - expected[-request.max_tokens :]
        assert np.sqrt(np.square(error).mean()) < tolerance
    return caches


def test_invariant_bits_ignore_batch_order_padding_and_chunks():
    """With real kernels, in bfloat16. The command's tests have float32 and sampling."""
    assert_invariant(requests_of((70, 4), (1, 4), (37, 4)), [(3, 256)], dtype="bfloat16", tolerance=0.1)


@pytest.mark.large
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_invariant_bits_outlast_every_change_of_the_cache(dtype, tolerance):
    sizes = np.random.default_rng(1).integers(1, [120, 30], size=(20, 2)).tolist()
    requests, sampling = requests_of((250, 12), *sizes), Sampling(temperature=1.5, top_k=50, top_p=0.95)
    batchings = [(19, 256), (3, 37)]
    caches = assert_invariant(requests, batchings, dtype=dtype, tolerance=tolerance, sampling=sampling)
    slots, lengths = np.diff(caches[0], axis=0).T
    assert slots.min() < 0, "Slots were dropped."
    assert lengths.min() < 0 < lengths.max(), "The cache grew and shrank."
