"""The file that `generate` adds to a workdir."""

COMPLETIONS = "completions.jsonl"
