"""Gives the tensors of a Hugging Face checkpoint their places among the decoder's parameters."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxfront._core._errors import InputError
from jaxfront._jobs.generate.model._config import DecoderConfig

_EMBEDDINGS = "model.embed_tokens.weight"
_LOGITS = "lm_head.weight"

Parameters = dict[str, dict[str, jax.Array]]
"""A flax module's arrays, by submodule and name."""


class Weights(NamedTuple):
    """The embeddings, and the flax parameters of each `Layer` and of the `Head`."""

    embeddings: jax.Array
    layers: list[Parameters]
    head: Parameters


def decoder_weights(config: DecoderConfig, tensors: Mapping[str, np.ndarray], dtype: DTypeLike) -> Weights:
    """Reads each tensor once. Refuses one that is missing, has another shape, or has no place."""
    loader = _Loader(config, tensors, dtype)
    embeddings, logits = loader.embeddings_and_logits()
    layers = [loader.layer(f"model.layers.{number}") for number in range(len(config.windows))]
    head = {"norm": loader.norm("model.norm"), "logits": {"kernel": logits}}
    if unused := loader.unused:
        others = f" and {len(unused) - 1} more tensors" if len(unused) > 1 else ""
        raise InputError(
            f"the weights hold {min(unused)}{others}, for which the decoder of config.json has no place; "
            "give an unquantised Llama, Mistral or Qwen2 model."
        )
    return Weights(embeddings, layers, head)


class _Loader:
    """Puts tensors on the device, and knows which are still `unused`."""

    def __init__(self, config: DecoderConfig, tensors: Mapping[str, np.ndarray], dtype: DTypeLike) -> None:
        self._config = config
        self._tensors = tensors
        self._dtype = dtype
        # Old checkpoints store the rotary frequencies, which follow from the configuration.
        self.unused = {name for name in tensors if not name.endswith("rotary_emb.inv_freq")}

    def embeddings_and_logits(self) -> tuple[jax.Array, jax.Array]:
        shape = (self._config.vocab_size, self._config.hidden_size)
        if not self._config.tied:
            embeddings = jax.device_put(self._read(_EMBEDDINGS, *shape))
            return embeddings, jax.device_put(self._read(_LOGITS, *shape))
        # Either copy of a tied matrix may be the one that was saved.
        source = _LOGITS if _EMBEDDINGS not in self.unused and _LOGITS in self.unused else _EMBEDDINGS
        tied = jax.device_put(self._read(source, *shape))
        if _LOGITS in self.unused and not np.array_equal(self._read(_LOGITS, *shape), tied):
            raise InputError(
                f"tie_word_embeddings is true, but {_LOGITS} differs from {_EMBEDDINGS}; set it to false."
            )
        return tied, tied

    def layer(self, name: str) -> Parameters:
        config = self._config
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        hidden = config.hidden_size
        inner = config.mlp_size
        queries = config.heads * config.head_dim
        keys = config.kv_heads * config.head_dim
        return {
            "attention_norm": self.norm(f"{name}.input_layernorm"),
            "qkv": self._projection(attention, {"q": queries, "k": keys, "v": keys}, hidden, config.qkv_bias),
            "output": self._projection(attention, {"o": hidden}, queries, config.output_bias),
            "mlp_norm": self.norm(f"{name}.post_attention_layernorm"),
            "gate_up": self._projection(mlp, {"gate": inner, "up": inner}, hidden, config.mlp_bias),
            "down": self._projection(mlp, {"down": hidden}, inner, config.mlp_bias),
        }

    def norm(self, name: str) -> dict[str, jax.Array]:
        return {"scale": jax.device_put(self._read(f"{name}.weight", self._config.hidden_size))}

    def _projection(
        self, block: str, outputs: dict[str, int], inputs: int, use_bias: bool
    ) -> dict[str, jax.Array]:
        """Projections of one input become one matrix."""
        sizes = {f"{block}.{part}_proj": size for part, size in outputs.items()}
        parts = {"kernel": [self._read(f"{name}.weight", size, inputs) for name, size in sizes.items()]}
        if use_bias:
            parts["bias"] = [self._read(f"{name}.bias", size) for name, size in sizes.items()]
        return {name: jax.device_put(np.concatenate(arrays)) for name, arrays in parts.items()}

    def _read(self, name: str, *shape: int) -> np.ndarray:
        if name not in self.unused:
            raise InputError(
                f"the weights lack {name}, which config.json calls for; give a whole checkpoint."
            )
        self.unused.remove(name)
        if (tensor := self._tensors[name]).shape != shape:
            raise InputError(
                f"{name} has shape {list(tensor.shape)}, and config.json calls for {list(shape)}; "
                "give the weights that belong to it."
            )
        return tensor.astype(self._dtype, copy=False)
