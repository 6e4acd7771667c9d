"""Compares two logs in one pass, with memory only for what has no partner yet.

A `Source` streams the records of one run, from its one file or its processes' files, or from FastDeploy's
(`_fastdeploy`), as `_rows` of JSON text that `_scanner` cuts out. `_pairing` lines two such streams up, and
`_matching` says whether a pair agrees where either may be redacted. From there:

- `diff` feeds the pairs to `_findings`, which keeps the earliest difference and each request's state.
  `_inputs` compares the tokens that were fed, `_size` says how large the difference is, and `_explain` puts
  it into words.
- `diff_spans` keeps the outcome at every step or position.
"""

__all__: list[str] = []
