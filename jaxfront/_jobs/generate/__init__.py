"""`jaxfront generate`: answers prompts with a language model, and fingerprints every token.

`prompts/`, `tokenizer/` and `model/` read their files, and `_input` makes requests of them. `_batcher` forms
the passes, `_log` records them, and `_work` runs the requests in rounds that resume.

With `--invariant`, products, norms and attention are the invariant ops. Rotary positions, the SiLU gate and
sampling run in `invariant.rowwise`, residual sums are rounded explicitly, and sines come from the host. A
sample is the argmax of the logits plus Gumbel noise, which is a hash of the request's seed, the position and
the token. `--top_p` sums probabilities as integers.
"""

__all__: list[str] = []
