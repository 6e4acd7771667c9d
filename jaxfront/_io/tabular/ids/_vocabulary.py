"""Numbers a stream of ids by first appearance, and names each number."""

from __future__ import annotations

import uuid
from typing import TYPE_CHECKING

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._io._messages import shown
from jaxfront._io.tabular._columns import Locate
from jaxfront._io.tabular.ids._checks import SPACES, refuse_damaged_ids

if TYPE_CHECKING:
    import pyarrow as pa

PLAIN_INTEGER = r"^(0|-?[1-9][0-9]{0,19})$"
"""An id that is an integer in its one plain spelling, as `7` is and `007` is not."""


def string_buffers(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Views the int64 offsets and the bytes of an array of large strings, or of large binary values."""
    _, offsets, text = strings.buffers()
    ours = np.frombuffer(offsets, np.int64)[strings.offset : strings.offset + len(strings) + 1]
    return ours, np.frombuffer(text, np.uint8)


class Vocabulary:
    """Encodes one column of ids, block by block, in memory that follows the codes and the distinct ids.

    Args:
        label: The column's name, for messages.
        option: The option that chooses the column.
        ids: "as_written" to take ids that look damaged, or "trimmed" to drop the spaces round them.
    """

    def __init__(self, label: str, option: str, ids: str | None = None) -> None:
        from jaxfront._io.tabular.ids._hash_table import HashTable  # It imports Numba.

        self._label = label
        self._option = option
        self._treatment = ids
        self._is_uuid = False
        self._has_text = False  # Integers that kept their type show no damage.
        self._table = HashTable()
        self._codes = np.empty(0, np.int32)
        self._rows = 0

    @property
    def nbytes(self) -> int:
        """The memory that it has filled."""
        return self._codes.itemsize * self._rows + self._table.nbytes

    def add(self, ids: pa.Array, locate: Locate) -> None:
        """Appends a block of ids."""
        import pyarrow as pa

        from jaxfront._io.tabular.ids._hash_table import MOST_STRINGS, Strings, with_room

        if not len(ids):
            return
        ids = self._exact(ids, locate)
        if ids.type != pa.large_binary():
            ids = ids.cast(pa.large_string())
        if self._table.count + len(ids) > MOST_STRINGS:
            raise InputError(f"{self._label} has too many distinct ids; keep them below {MOST_STRINGS:,}.")
        self._codes = with_room(self._codes, self._rows, len(ids))
        self._table.number(Strings(*string_buffers(ids)), self._codes[self._rows : self._rows + len(ids)])
        self._rows += len(ids)

    def finish(self, notes: list[str]) -> tuple[np.ndarray, pa.LargeStringArray]:
        """Returns every row's int32 code, and each code's id as text."""
        import pyarrow as pa

        codes = self._codes[: self._rows]
        buffers = [None, *map(pa.py_buffer, self._table.known())]
        ids = pa.Array.from_buffers(pa.large_binary(), self._table.count, buffers)
        if self._is_uuid:
            return codes, pa.array((str(uuid.UUID(bytes=i.as_py())) for i in ids), pa.large_string())
        try:
            names = ids.cast(pa.large_string())
        except pa.ArrowInvalid:
            notes.append(f"The ids in {self._label} are bytes and not text, so they are named in hex.")
            return codes, pa.array((i.as_py().hex() for i in ids), pa.large_string())
        if self._treatment != "as_written" and self._has_text:
            refuse_damaged_ids(codes, names, self._label)
        return codes, names

    def _exact(self, ids: pa.Array, locate: Locate) -> pa.Array:
        """Returns the ids as integers, text or bytes, or refuses them if one is missing or inexact."""
        import pyarrow as pa
        import pyarrow.compute as pc

        if pa.types.is_dictionary(ids.type):
            ids = ids.dictionary_decode()
        if isinstance(ids.type, pa.BaseExtensionType):
            self._is_uuid = ids.type.extension_name == "arrow.uuid"
            ids = ids.storage
        kind = ids.type
        is_bytes = kind in (pa.binary(), pa.large_binary(), pa.binary_view())
        is_whole = pa.types.is_integer(kind) or (pa.types.is_decimal(kind) and not kind.scale)
        if kind in (pa.string(), pa.large_string(), pa.string_view()):
            self._has_text = True
            ids = ids.cast(pa.large_string())
            ids = pc.utf8_trim(ids, SPACES) if self._treatment == "trimmed" else ids
            missing = pc.equal(pc.ascii_trim(ids, " \t"), "")
        elif is_bytes or pa.types.is_fixed_size_binary(kind):
            ids = ids.cast(pa.large_binary())
            missing = pc.equal(ids, b"")
        elif pa.types.is_floating(kind):
            missing = pc.is_nan(ids.cast(pa.float64()))
        elif is_whole or pa.types.is_null(kind):
            missing = ids.is_null()
        else:
            raise InputError(
                f"{self._label} holds {shown(str(kind))} values, and ids are integers or text; "
                f"choose another column with {spell(self._option)}."
            )
        row = pc.index(missing.fill_null(True), True).as_py()
        if row >= 0:
            raise InputError(
                f"{locate(row)} has no id in {self._label}; fill in or remove such rows, "
                f"or choose another column with {spell(self._option)}."
            )
        return self._integers(ids, locate) if pa.types.is_floating(kind) else ids

    def _integers(self, ids: pa.Array, locate: Locate) -> pa.Array:
        import pyarrow as pa

        values = ids.to_numpy()
        # From this size on, two integers round to one float, so ids may have been merged already.
        limit = 2 ** (np.finfo(values.dtype).nmant + 1)
        inexact = np.flatnonzero((np.abs(values) >= limit) | (values != np.trunc(values)))
        if len(inexact):
            raise InputError(
                f"{locate(int(inexact[0]))} has the float {values[inexact[0]]} in {self._label}, which is "
                f"not a whole number below {limit:,}, so not an exact id; save the ids as integers or text, "
                f"or choose another column with {spell(self._option)}."
            )
        return pa.array(values.astype(np.int64))
