"""Times generation with and without `--invariant`, what recording adds, and `transformers` beside them.

    python -m experiments.generate_speed [--peer_python=PYTHON_WITH_TORCH_AND_TRANSFORMERS]

One batch of the built-in prompts runs on both paths, which take turns pass by pass, so that they meet the
same noise. A run of the first layer alone compiles everything beforehand. Recording is timed after each pass
until its work on the device is done, as if nothing overlapped it.

The prompts have 36 to 49 tokens. Recording is timed without --tap_layers and --md5. The default path is
tuned: it fuses projections, keeps its cache heads first, and for up to 64 rows makes the weights the left
operand, so that XLA does not repack them. On jax 0.10.2, unlike 0.12.1, XLA converts a bfloat16 cache to
float32 and back in every pass.
"""

import collections
import dataclasses
import itertools
import tempfile
import time
from pathlib import Path

import jax
from absl import app, flags

from experiments.generate_transformers import ask
from jaxfront import determinism
from jaxfront._jobs.generate._batcher import Batcher, Request
from jaxfront._jobs.generate._input import GenerateInput, read_input
from jaxfront._jobs.generate._log import record_pass
from jaxfront._jobs.generate._options import DEFAULT_MODEL, GenerateOptions
from jaxfront._jobs.generate.model._decoder import Decoder
from jaxfront._jobs.generate.model._sampling import Sampling
from jaxfront._jobs.generate.model._weights import Weights

_MODEL = flags.DEFINE_string("model", DEFAULT_MODEL, "A folder, or a name on Hugging Face.")
_DTYPES = flags.DEFINE_list("dtypes", ["float32", "bfloat16"], "The types to time.")
_BATCH_SIZES = flags.DEFINE_list("batch_sizes", ["8", "32"], "The batch sizes to time.")
_MAX_TOKENS = flags.DEFINE_integer("max_tokens", 64, "New tokens for each prompt.", lower_bound=2)
_LAYERS = flags.DEFINE_integer("layers", None, "Run only this many layers, for a quick look.", lower_bound=1)
_PEER_PYTHON = flags.DEFINE_string("peer_python", None, "A Python with torch and transformers.")

_PATHS = {"default": False, "invariant": True}


def _race(data: GenerateInput, weights: Weights, requests: list[Request]) -> dict[tuple[str, str], float]:
    """Seconds by path, and by stage or "recording"."""
    runs = {
        path: Batcher(
            decoder=Decoder(data.config, weights, invariant=invariant),
            sampling=Sampling(),
            batch_size=len(requests),
            prefill_chunk=data.options.prefill_chunk,
        ).run(requests)
        for path, invariant in _PATHS.items()
    }
    seconds, steps = collections.defaultdict[tuple[str, str], float](float), itertools.count()
    with tempfile.TemporaryDirectory() as folder, determinism.Recorder(Path(folder) / "log.jsonl") as log:
        while runs:
            for path, run in list(runs.items()):
                start = time.perf_counter()
                if (done := next(run, None)) is None:
                    del runs[path]
                    continue
                middle = time.perf_counter()
                record_pass(log, next(steps), done, data.options)
                for array in jax.live_arrays():
                    array.block_until_ready()
                seconds[path, done.stage] += middle - start
                seconds[path, "recording"] += time.perf_counter() - middle
    return seconds


def _row(data: GenerateInput, weights: Weights, batch_size: int) -> list[str]:
    cycle = itertools.islice(itertools.cycle(data.requests), batch_size)
    requests = [request._replace(id=number) for number, request in enumerate(cycle)]
    _race(data, weights._replace(layers=weights.layers[:1]), requests)
    seconds = _race(data, weights._replace(layers=weights.layers[: _LAYERS.value]), requests)
    total = {path: seconds[path, "prefill"] + seconds[path, "decode"] for path in _PATHS}
    cells = [
        *(f"{total[path]:.2f}" for path in _PATHS),
        f"{total['invariant'] / total['default']:.2f}",
        *(
            f"{seconds['invariant', stage] / seconds['default', stage]:.2f}"
            for stage in ("prefill", "decode")
        ),
        ", ".join(f"{seconds[path, 'recording'] / total[path]:.1%}" for path in _PATHS),
    ]
    if _PEER_PYTHON.value:
        job = {"prompts": [request.prompt for request in requests], "max_tokens": _MAX_TOKENS.value}
        peer = ask(
            _PEER_PYTHON.value, "time_generate", model_name=_MODEL.value, dtype=data.options.dtype, **job
        )
        cells.append(f"{peer:.2f}")
    return cells


def main(_: list[str]) -> None:
    data = read_input(GenerateOptions(model=_MODEL.value, max_tokens=_MAX_TOKENS.value))
    lengths = [len(request.prompt) for request in data.requests]
    print(f"jax {jax.__version__}; {min(lengths)} to {max(lengths)} tokens given, {_MAX_TOKENS.value} new\n")
    titles = ["Type", "Batch", "Default, s", "Invariant, s", "Ratio", "In prefill", "In decode", "Recording"]
    titles += ["transformers, s"] if _PEER_PYTHON.value else []
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for dtype in _DTYPES.value:
        data = dataclasses.replace(data, options=dataclasses.replace(data.options, dtype=dtype))
        weights = data.weights()
        for batch_size in _BATCH_SIZES.value:
            print(f"| {' | '.join([dtype, batch_size, *_row(data, weights, int(batch_size))])} |", flush=True)


if __name__ == "__main__":
    app.run(main)
