"""The files behind a folder or a pattern, as one set of data.

`_find` lists them. `_table_logs` drops those that a Delta log does not count, and `_checks` refuses a set
that may not be the whole data, once.
"""

__all__: list[str] = []
