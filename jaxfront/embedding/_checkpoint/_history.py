"""Tells a table's own checkpoint, which a save may replace, from another table's.

A table's origin is the checksum of its first save that has keys. All its checkpoints carry it, as do those
of every table that is restored from one. It is not random, so that a script which is run again writes the
same bytes, and may replace what it saved before.
"""

import gc
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxfront._core._errors import InputError
from jaxfront._core._types import Json
from jaxfront._io.store._document import checksum
from jaxfront.embedding._shard._shard import Shard

_Content = Mapping[str, Json]

# By folder, the table that began the checkpoints there. Two that start alike have one origin, and then part.
_FIRST_WRITERS = weakref.WeakValueDictionary[Path, "History"]()


def _origin(content: _Content) -> str:
    """Version 1 stores none. There, tables that are made alike count as one."""
    return content.get("origin") or checksum({name: content[name] for name in ("dim", "seed", "features")})


def _table_checksum(content: _Content) -> str:
    parts = [content["files"][part["file"]]["sha256"] for part in content["parts"]]
    names = ("dim", "seed", "initializer", "min_count", "optimizer", "step", "features")
    return checksum({"parts": parts} | {name: content[name] for name in names})


class History:
    """One table's checkpoints. `restored` is the manifest of the one that it came from.

    Attributes:
        last_stamp: That of the checkpoint from which the table's changes are counted, if there is one.
    """

    def __init__(self, restored: _Content | None = None) -> None:
        self.last_stamp: object = None
        self._is_restored = restored is not None
        self._origins = [_origin(restored)] if restored else []
        self._has_final_origin = bool(restored and restored["parts"])

    def count_changes_from(self, stamp: object, shards: Sequence[Shard]) -> None:
        """Notes that the checkpoint with this stamp holds all that the shards do."""
        self.last_stamp = None  # If the marking is interrupted, the next save is whole.
        for shard in shards:
            shard.index.mark_saved()
        self.last_stamp = stamp

    def claim(self, folder: Path, stored: _Content, new: _Content, *, overwrite: bool) -> dict[str, Json]:
        """The manifest that replaces the `stored` one, unless that is another table's."""
        origins = self._origins if self._has_final_origin else [*self._origins, _table_checksum(new)]
        if stored["files"] and not overwrite:
            is_related = _origin(stored) in origins or _table_checksum(stored) in origins
            if not is_related or self._has_live_twin(folder):
                raise InputError(
                    f"{folder} holds the checkpoint of another table or run, with dim {stored['dim']} and "
                    f"features {sorted(stored['features'])}, at step {stored['step']:,}. Give each table a "
                    "folder of its own, go on with Table.restore, or pass overwrite=True to replace it."
                )
        self._origins = origins
        self._has_final_origin |= bool(new["parts"])
        if not self._is_restored:
            _FIRST_WRITERS[folder.resolve()] = self
        return {**new, "origin": origins[-1]}

    def _has_live_twin(self, folder: Path) -> bool:
        if self._is_restored or _FIRST_WRITERS.get(folder.resolve(), self) is self:
            return False
        gc.collect()  # It may have been dropped, as when a notebook's cell runs again.
        return folder.resolve() in _FIRST_WRITERS
