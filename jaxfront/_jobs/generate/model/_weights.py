"""Gives the tensors of a Hugging Face checkpoint their places among the decoder's parameters."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._jobs.generate.model._config import DecoderConfig

_EMBEDDINGS, _LOGITS = "model.embed_tokens.weight", "lm_head.weight"


class Weights(NamedTuple):
    """The embeddings, and the flax parameters of each `Layer` and of the `Head`."""

    embeddings: jax.Array
    layers: list[dict[str, Any]]
    head: dict[str, Any]


def decoder_weights(config: DecoderConfig, tensors: Mapping[str, np.ndarray], dtype: Any) -> Weights:
    """Reads each tensor once. Refuses one that is missing, has another shape, or has no place."""
    # Old checkpoints store the rotary frequencies, which follow from the configuration.
    unused = {name for name in tensors if not name.endswith("rotary_emb.inv_freq")}

    def read(name: str, *shape: int) -> np.ndarray:
        if name not in unused:
            raise InputError(
                f"the weights lack {name}, which config.json calls for; give a whole checkpoint."
            )
        unused.remove(name)
        if (tensor := tensors[name]).shape != shape:
            raise InputError(
                f"{name} has shape {list(tensor.shape)}, and config.json calls for {list(shape)}; "
                "give the weights that belong to it."
            )
        return tensor.astype(dtype, copy=False)

    def projection(block: str, outputs: dict[str, int], inputs: int, use_bias: bool) -> dict[str, jax.Array]:
        """Projections of one input become one matrix."""
        parts = {"kernel": [read(f"{block}.{n}_proj.weight", size, inputs) for n, size in outputs.items()]}
        if use_bias:
            parts["bias"] = [read(f"{block}.{n}_proj.bias", size) for n, size in outputs.items()]
        return {name: jax.device_put(np.concatenate(arrays)) for name, arrays in parts.items()}

    def norm(name: str) -> dict[str, jax.Array]:
        return {"scale": jax.device_put(read(f"{name}.weight", hidden))}

    def layer(name: str) -> dict[str, Any]:
        attention, mlp, inner = f"{name}.self_attn", f"{name}.mlp", config.mlp_size
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        return {
            "attention_norm": norm(f"{name}.input_layernorm"),
            "qkv": projection(attention, {"q": queries, "k": keys, "v": keys}, hidden, config.qkv_bias),
            "output": projection(attention, {"o": hidden}, queries, config.output_bias),
            "mlp_norm": norm(f"{name}.post_attention_layernorm"),
            "gate_up": projection(mlp, {"gate": inner, "up": inner}, hidden, config.mlp_bias),
            "down": projection(mlp, {"down": hidden}, inner, config.mlp_bias),
        }

    hidden = config.hidden_size
    # Either copy of a tied matrix may be the one that was saved.
    source = _LOGITS if config.tied and _EMBEDDINGS not in unused and _LOGITS in unused else _EMBEDDINGS
    embeddings = logits = jax.device_put(read(source, config.vocab_size, hidden))
    if not config.tied:
        logits = jax.device_put(read(_LOGITS, config.vocab_size, hidden))
    elif _LOGITS in unused and not np.array_equal(read(_LOGITS, config.vocab_size, hidden), embeddings):
        raise InputError(
            f"tie_word_embeddings is true, but {_LOGITS} differs from {_EMBEDDINGS}; set it to false."
        )
    layers = [layer(f"model.layers.{number}") for number in range(len(config.windows))]
    head = {"norm": norm("model.norm"), "logits": {"kernel": logits}}
    if unused:
        others = f" and {len(unused) - 1} more tensors" if len(unused) > 1 else ""
        raise InputError(
            f"the weights hold {min(unused)}{others}, for which the decoder of config.json has no place; "
            "give an unquantised Llama, Mistral or Qwen2 model."
        )
    return Weights(embeddings, layers, head)
