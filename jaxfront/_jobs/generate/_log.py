"""What the fingerprint log holds of a pass. It only reads the pass's results, and so changes no bit."""

import jax
import numpy as np

from jaxfront import determinism
from jaxfront._jobs.generate._batcher import Pass
from jaxfront._jobs.generate._options import GenerateOptions
from jaxfront.determinism import invariant

_probabilities = jax.jit(invariant.softmax)


def record_pass(log: determinism.Recorder, step: int, done: Pass, options: GenerateOptions) -> None:
    """Records causes before their effects, since a diff names the first difference."""
    shape = len(done.fed), max(len(span.tokens) for span in done.fed)
    tokens = np.zeros(shape, np.int32)
    positions = np.full(shape, -1, np.int32)
    for row, span in enumerate(done.fed):
        tokens[row, : len(span.tokens)] = span.tokens
        positions[row, : len(span.tokens)] = range(span.start, span.start + len(span.tokens))
    requests = [span.request.id for span in done.fed]
    log.record_batch(step, tokens, requests=requests, positions=positions, stage=done.stage)
    if options.tap_layers:
        outputs = [output.reshape(*done.input_rows.positions.shape, -1) for output in done.layers]
        log.record(step, {"layers": outputs}, **done.input_rows._asdict(), stage=done.stage)
    if done.logits is not None:
        whose = done.logit_rows._asdict()
        tensors = {"logits": done.logits} | ({"probs": _probabilities(done.logits)} if options.md5 else {})
        log.record(step, tensors, **whose, stage=done.stage, md5=options.md5)
        # Otherwise the token is the argmax, which the logits' record has.
        if options.temperature or options.repetition_penalty not in (None, 1):
            log.record(step, {"token": done.tokens}, **whose, stage=done.stage)
