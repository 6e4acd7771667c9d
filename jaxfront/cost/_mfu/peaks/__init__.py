"""What a device can do at most. A new accelerator is one row of `_table.py`.

`_lookup` answers from that table and guesses nothing, `_types` names the types in which products run, and
`_measure` times a device that has no row.
"""

__all__: list[str] = []
