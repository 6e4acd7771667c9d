"""Reads a file of prompts: JSON Lines, a table, or a prompt on each line.

`_read` tells the format. `_jsonl` and `_table` give each request's fields, `_header` tells a table from plain
lines, and `_prompt` makes a `Prompt` of the fields. `_fields` knows those that would change an answer.
"""

__all__: list[str] = []
