"""A Llama-family decoder's shape, from the `config.json` that Hugging Face's models carry."""

import dataclasses
import json
import math

import numpy as np

from jaxfront._core._errors import InputError, positive_number, whole_number
from jaxfront._core._types import Json

# What `transformers` assumes of each family where the file is silent.
_DEFAULTS: dict[str, dict[str, Json]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
}
# Settings that would change the arithmetic, and the values, besides null, that leave it as it is here.
_SUPPORTED: dict[str, tuple[Json, ...]] = {
    "hidden_act": ("silu", "swish"),
    "quantization_config": (),
    "auto_map": (),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "transformers_weights": ("model.safetensors", "model.safetensors.index.json"),
}
_ROPE_PARAMETERS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """Hashable, so that it can be static under `jit`.

    Attributes:
        windows: For each layer, how many tokens a query sees, itself included, or None for all before it.
        frequencies: The radians by which one position turns each pair of a head's coordinates.
        context: The most tokens, given and generated, that the model was made for.
        tied: Whether the embeddings also give the logits.
    """

    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]
    frequencies: tuple[float, ...]
    context: int = dataclasses.field(compare=False)  # No compiled program depends on it.
    epsilon: float
    tied: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool


def decoder_config(stored: dict[str, Json]) -> DecoderConfig:
    """Reads the spellings of `transformers` 4 and 5, and refuses what this decoder would compute wrongly."""
    family = stored.get("model_type")
    _require("model_type", family, tuple(_DEFAULTS))
    settings = _DEFAULTS[str(family)] | stored
    causal_lm = f"{str(family).capitalize()}ForCausalLM"
    for name, values in (_SUPPORTED | {"architectures": ([causal_lm],)}).items():
        if settings.get(name) is not None:
            _require(name, settings[name], values)

    def size(name: str, default: int | None = None) -> int:
        return whole_number(name, default if settings.get(name) is None else settings[name], minimum=1)

    hidden_size = size("hidden_size")
    heads = size("num_attention_heads")
    kv_heads = size("num_key_value_heads", heads)
    head_dim = size("head_dim", hidden_size // heads)
    if heads % kv_heads:
        raise InputError(f"num_key_value_heads is {kv_heads}; give a divisor of the {heads} attention heads.")
    if head_dim % 2:
        raise InputError(f"head_dim is {head_dim}; rotary positions need an even number.")
    attention_bias = bool(settings.get("attention_bias"))
    return DecoderConfig(
        vocab_size=size("vocab_size"),
        hidden_size=hidden_size,
        mlp_size=size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=_windows(settings, size("num_hidden_layers")),
        frequencies=tuple(_frequencies(settings, head_dim).tolist()),
        context=size("max_position_embeddings"),
        epsilon=float(positive_number("rms_norm_eps", settings.get("rms_norm_eps", 1e-6))),
        tied=bool(settings.get("tie_word_embeddings")),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias and family != "qwen2",
        mlp_bias=bool(settings.get("mlp_bias")),
    )


def _require(name: str, value: Json, supported: tuple[Json, ...]) -> None:
    if value not in supported:
        wanted = f"with {' or '.join(map(json.dumps, supported))}" if supported else "without it"
        raise InputError(f"{name} is {json.dumps(value):.80}, which is not supported; give a model {wanted}.")


def _windows(settings: dict[str, Json], layers: int) -> tuple[int | None, ...]:
    family = settings["model_type"]
    window = settings.get("sliding_window")
    kinds = settings.get("layer_types")
    if family == "qwen2" and not settings.get("use_sliding_window"):
        window = None
    if window is not None:
        if family == "llama":
            _require("sliding_window", window, ())
        window = whole_number("sliding_window", window, minimum=1)
    if kinds is None:
        first = 0
        if window and family == "qwen2":
            first = whole_number("max_window_layers", settings["max_window_layers"], minimum=0)
        return tuple(window if layer >= first else None for layer in range(layers))
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise InputError(f"layer_types does not list {layers} layers; give one entry for each.")
    supported = ("full_attention", "sliding_attention") if window else ("full_attention",)
    for kind in kinds:
        _require("an entry of layer_types", kind, supported)
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _frequencies(settings: dict[str, Json], head_dim: int) -> np.ndarray:
    section = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    if not isinstance(rope := settings.get(section) or {}, dict):
        raise InputError(f"{section} is {rope!r}; give an object or null.")
    rope = dict(rope)
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    _require(f"the type of {section}", kind, tuple(_ROPE_PARAMETERS))
    _require(f"{section}.partial_rotary_factor", rope.pop("partial_rotary_factor", 1), (1,))
    theta = positive_number("rope_theta", rope.pop("rope_theta", settings.get("rope_theta", 10_000)))
    parameters = [
        positive_number(f"{section}.{name}", rope.pop(name, None)) for name in _ROPE_PARAMETERS[kind]
    ]
    for name, value in rope.items():
        _require(f"{section}.{name}", value, ())

    frequencies = np.array([theta ** (-pair / head_dim) for pair in range(0, head_dim, 2)])
    if kind != "llama3":
        return frequencies / math.prod(parameters)
    # A pair that turns under `low` times in the original context is slowed by `factor`, one that turns over
    # `high` times is left alone, and those between are blended.
    factor, low, high, original_context = parameters
    if (outer := settings.get("original_max_position_embeddings")) not in (None, original_context):
        raise InputError(
            f"original_max_position_embeddings is {outer!r:.60}, and {original_context} in {section}; "
            "remove the one that is wrong."
        )
    if high <= low:
        raise InputError(f"{section}.high_freq_factor is {high}; give more than low_freq_factor, {low}.")
    turns = original_context * frequencies / (2 * math.pi)
    return frequencies * np.interp(turns, [low, high], [1 / factor, 1])
