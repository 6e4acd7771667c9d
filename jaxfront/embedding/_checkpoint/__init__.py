"""Saves and restores a table. `jaxfront._io.store._table_file` has the format, which KMeans reads too.

A checkpoint is a manifest and some parts, each with one kind of one shard's keys. An incremental save adds
parts for what changed. `_parts` streams a shard as parts, `_save` and `_restore` drive that, and `_history`
knows which checkpoints are the table's own.
"""

__all__: list[str] = []
