"""Tells a table's own checkpoint, which a save may replace, from another table's.

A checkpoint holds no random identity, since the rerun of a script must write the same bytes, and may replace
what the first run saved. So tables differ by their options and features, or by being alive at the same time.
"""

import gc
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from jaxfront._errors import InputError
from jaxfront._io.store._document import checksum


def _options(content: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: content[name] for name in ("dim", "seed", "initializer", "min_count")}
    return options | {"the optimizer's state": [leaf["path"] for leaf in content["optimizer"]]}


class Lineage:
    """What a table shares with those restored from its saves, in this process."""

    _alive: ClassVar[weakref.WeakSet["Lineage"]] = weakref.WeakSet()

    def __init__(self) -> None:
        self._saves: set[str] = set()
        self._earlier_options: list[dict[str, Any]] = []
        self._alive.add(self)

    @classmethod
    def _authors(cls, content: Mapping[str, Any]) -> list["Lineage"]:
        save = _identity(content)
        return [lineage for lineage in list(cls._alive) if save in lineage._saves]

    @classmethod
    def restored_from(cls, content: Mapping[str, Any]) -> "Lineage":
        lineage = next(iter(cls._authors(content)), None) or cls()
        if _options(content) not in lineage._earlier_options:  # A restore may change them.
            lineage._earlier_options.append(_options(content))
        return lineage

    def note_save(self, content: Mapping[str, Any]) -> None:
        self._saves.add(_identity(content))

    def check_replaced(self, folder: Path, ours: Mapping[str, Any], stored: Mapping[str, Any]) -> None:
        """Refuses to put a checkpoint with the content `ours` in the place of another table's."""
        if _identity(stored) not in self._saves and (cause := self._difference(ours, stored)):
            raise InputError(
                f"{folder} holds the checkpoint of another table: {cause}. Give each table a folder of its "
                "own, or pass overwrite=True to replace it."
            )

    def _difference(self, ours: Mapping[str, Any], stored: Mapping[str, Any]) -> str | None:
        if _options(stored) not in self._earlier_options:
            for name, own in _options(ours).items():
                if (other := _options(stored)[name]) != own:
                    return f"{name} is {other} there and {own} here"
        own, other = set(ours["features"]), set(stored["features"])
        may_be_early_in_a_rerun = own < other and (ours["step"] < stored["step"] or not own)
        if other - own and not may_be_early_in_a_rerun:
            return f"its features are {sorted(other)}, and this table's are {sorted(own)}"
        if self._authors(stored):
            gc.collect()  # The table may have been dropped, as when a notebook's cell runs again.
        return "the table that saved it is still in use in this process" if self._authors(stored) else None


def _identity(content: Mapping[str, Any]) -> str:
    return checksum({name: content[name] for name in ("files", "step", "features", "dim", "seed")})
