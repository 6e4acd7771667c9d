"""`jaxfront generate`: answers prompts with a language model, and fingerprints every token.

`prompts/`, `tokenizer/` and `model/` read their files, and `_input` makes requests of them. `_batcher` forms
the passes, `_log` records them, and `_work` runs the requests in rounds that resume.
`model/` says how `--invariant` works.
"""

__all__: list[str] = []
