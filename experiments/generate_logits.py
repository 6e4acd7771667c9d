"""Checks the decoder's logits and prompt tokens against `transformers`.

    python -m experiments.generate_logits --peer_python=PYTHON_WITH_TORCH_AND_TRANSFORMERS

It takes a trained model, and small random ones that `transformers` saves, for the features that the first
lacks. Ours come from batched generation with a cache, and theirs from one float32 pass over each sequence.
Exits with status 1 if they disagree.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from absl import app, flags

from experiments.generate_transformers import ask
from jaxfront._jobs.generate._input import BUILT_IN_PROMPTS, read_input
from jaxfront._jobs.generate._options import DEFAULT_MODEL, GenerateOptions
from jaxfront._jobs.generate._work import make_batcher

_PEER_PYTHON = flags.DEFINE_string("peer_python", sys.executable, "A Python with torch and transformers.")
_MODEL = flags.DEFINE_string("model", DEFAULT_MODEL, "A model that has a chat template.")

_PROMPTS = [BUILT_IN_PROMPTS[1], "Is 2 ** 10 = 1024 in Zürich, 東京 and 🌍?  Say why."]
_NEW_TOKENS = 12
# Of the largest error over the logits' standard deviation.
_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.25}

_SMALL = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_RANDOM_MODELS = {
    "llama3-rope": {"model_type": "llama", "rope_parameters": _LLAMA3_ROPE, "head_dim": 16},
    "llama-biases-linear-rope": {
        "model_type": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 4.0},
    },
    "mistral-window": {"model_type": "mistral", "sliding_window": 9},
    "qwen2-tied-window": {
        "model_type": "qwen2",
        "tie_word_embeddings": True,
        "use_sliding_window": True,
        "sliding_window": 9,
        "max_window_layers": 1,
    },
}


def _ours(options: GenerateOptions) -> list[tuple[list[int], list[int], np.ndarray]]:
    """For each request: its prompt, its new tokens, and the logits from which they were chosen."""
    data = read_input(options)
    logits, tokens = {request.id: [] for request in data.requests}, {}
    for done in make_batcher(data).run(data.requests):
        for row, id in enumerate(done.logit_rows.requests):
            if id is not None:
                logits[id].append(np.asarray(done.logits)[row])
        tokens |= {request.id: new for request, new in done.finished}
    return [(request.prompt, tokens[request.id], np.stack(logits[request.id])) for request in data.requests]


def _check(folder: Path) -> bool:
    small = {str(folder / name): _SMALL | settings for name, settings in _RANDOM_MODELS.items()}
    ask(_PEER_PYTHON.value, "save_random", models=small, tokenizer_of=_MODEL.value)
    (prompts := folder / "prompts.txt").write_text("\n".join(_PROMPTS), encoding="utf-8")
    common = {"prompts": str(prompts), "max_tokens": _NEW_TOKENS, "ignore_eos": True, "prefill_chunk": 32}
    runs = {
        (model, dtype, invariant): _ours(
            GenerateOptions(model=model, dtype=dtype, invariant=invariant, **common)
        )
        for model in (_MODEL.value, *small)
        for dtype in (("float32",) if model in small else _TOLERANCES)
        for invariant in (False, True)
    }
    sequences: dict[str, list[list[int]]] = {}
    for (model, _, _), requests in runs.items():
        sequences.setdefault(model, []).extend(prompt + new[:-1] for prompt, new, _ in requests)
    out = str(folder / "logits.npz")
    peer = ask(
        _PEER_PYTHON.value, "score", model_name=_MODEL.value, prompts=_PROMPTS, sequences=sequences, out=out
    )

    is_sound = peer["prompts"] == [prompt for prompt, _, _ in runs[_MODEL.value, "float32", False]]
    print(f"transformers {peer['version']}: the prompts' tokens {'agree' if is_sound else 'DIFFER'}\n")
    print("| Model | Type | Path | Largest error | Over the logits' deviation | Same argmax |")
    print("|---|---|---|---|---|---|")
    theirs = iter(np.load(out).values())
    for (model, dtype, invariant), requests in runs.items():
        got = np.concatenate([logits for _, _, logits in requests])
        expected = np.concatenate([next(theirs)[-_NEW_TOKENS:] for _ in requests])
        error = np.abs(got - expected).max()
        is_sound &= bool(error / expected.std() < _TOLERANCES[dtype])
        print(
            f"| {Path(model).name} | {dtype} | {'invariant' if invariant else 'default'} | {error:.1e} | "
            f"{error / expected.std():.1e} | {(got.argmax(1) == expected.argmax(1)).sum()} of {len(got)} |"
        )
    return is_sound


def main(_: list[str]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        return 0 if _check(Path(folder)) else 1


if __name__ == "__main__":
    app.run(main)
