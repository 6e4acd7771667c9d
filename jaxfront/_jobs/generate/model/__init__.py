"""A Llama-family language model: its files, and the decoder that runs it.

`_pretrained` finds the files. `_config`, `_generation_config` and `_weights` read them, and refuse what the
decoder would compute wrongly. A new family of models starts in `_config` and `_weights`.

`_decoder` runs the flax modules of `_layers` over a KV cache, and `_sampling` picks the next tokens. Both do
their arithmetic through `_ops`. With `--invariant`, products, norms and attention are the invariant ops.
Rotary positions, the SiLU gate and sampling then run in `invariant.rowwise`. In either mode residual sums are
rounded explicitly, and sines come from the host.
"""

__all__: list[str] = []
