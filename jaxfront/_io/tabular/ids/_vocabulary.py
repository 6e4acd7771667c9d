"""Numbers a stream of ids by first appearance, and names each number."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._io._messages import shown
from jaxfront._io.tabular.ids._checks import SPACES, refuse_damaged_ids

if TYPE_CHECKING:
    import pyarrow as pa

MOST_IDS = 1 << 30  # Twice as many cells are all that the table's 31 bits of hash can address.


def string_buffers(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Views the int64 offsets and the bytes of an array of large strings, or of large binary values."""
    _, offsets, text = strings.buffers()
    ours = np.frombuffer(offsets, np.int64)[strings.offset : strings.offset + len(strings) + 1]
    return ours, np.frombuffer(text, np.uint8)


def _with_room(array: np.ndarray, used: int, more: int) -> np.ndarray:
    """`array`, or a longer one with the same start. Its end takes no memory until it is written."""
    if used + more <= len(array):
        return array
    longer = np.empty(2 * (used + more), array.dtype)
    longer[:used] = array[:used]
    return longer


class Vocabulary:
    """Encodes one column of ids, block by block, in memory that follows the codes and the distinct ids.

    `option` chooses the column. `ids` is "as_written" to take ids that look damaged, or "trimmed" to drop
    the spaces round them.

    Arrow has no hash table that outlives a call, so it would hash the known ids again and again.
    """

    def __init__(self, label: str, option: str, ids: str | None = None) -> None:
        self._label, self._option, self._reading, self._is_uuid = label, option, ids, False
        self._has_text = False  # Integers that kept their type show no damage.
        self._codes, self._rows = np.empty(0, np.int32), 0
        self._offsets, self._text, self._ids = np.zeros(1, np.int64), np.empty(0, np.uint8), 0
        self._cells = np.zeros(1, np.int64)

    @property
    def nbytes(self) -> int:
        """The memory that it has filled."""
        return 4 * self._rows + 8 * self._ids + int(self._offsets[self._ids]) + self._cells.nbytes

    def add(self, ids: pa.Array, locate: Callable[[int], str]) -> None:
        """Appends a block of ids. `locate` gives a row's place in the file, for errors."""
        import pyarrow as pa

        from jaxfront._io.tabular.ids._hash_table import move_cells, number_strings

        if not len(ids):
            return
        ids = self._exact(ids, locate)
        offsets, text = string_buffers(ids if ids.type == pa.large_binary() else ids.cast(pa.large_string()))
        # Numba would compile the kernel again for the buffers that Arrow lets it write.
        offsets.flags.writeable = text.flags.writeable = False
        if (most := self._ids + len(ids)) > MOST_IDS:
            raise InputError(f"{self._label} has too many distinct ids; keep them below {MOST_IDS:,}.")
        if 2 * most > len(self._cells):
            old, self._cells = self._cells, np.zeros(1 << (2 * most - 1).bit_length(), np.int64)
            move_cells(old, self._cells)
        self._codes = _with_room(self._codes, self._rows, len(ids))
        self._offsets = _with_room(self._offsets, self._ids + 1, len(ids))
        self._text = _with_room(self._text, self._offsets[self._ids], offsets[-1] - offsets[0])
        codes = self._codes[self._rows : self._rows + len(ids)]
        self._ids = number_strings(offsets, text, self._cells, self._offsets, self._text, self._ids, codes)
        self._rows += len(ids)

    def finish(self, notes: list[str]) -> tuple[np.ndarray, pa.LargeStringArray]:
        """Returns every row's int32 code, and each code's id as text."""
        import pyarrow as pa

        codes, offsets = self._codes[: self._rows], self._offsets[: self._ids + 1]
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(self._text[: offsets[-1]])]
        ids = pa.Array.from_buffers(pa.large_binary(), self._ids, buffers)
        if self._is_uuid:
            return codes, pa.array((str(uuid.UUID(bytes=i.as_py())) for i in ids), pa.large_string())
        try:
            names = ids.cast(pa.large_string())
        except pa.ArrowInvalid:
            notes.append(f"The ids in {self._label} are bytes and not text, so they are named in hex.")
            return codes, pa.array((i.as_py().hex() for i in ids), pa.large_string())
        if self._reading != "as_written" and self._has_text:
            refuse_damaged_ids(codes, names, self._label)
        return codes, names

    def _exact(self, ids: pa.Array, locate: Callable[[int], str]) -> pa.Array:
        """Returns the ids as integers, text or bytes, or refuses them if one is missing or inexact."""
        import pyarrow as pa
        import pyarrow.compute as pc

        if pa.types.is_dictionary(ids.type):
            ids = ids.dictionary_decode()
        if isinstance(ids.type, pa.BaseExtensionType):
            self._is_uuid = ids.type.extension_name == "arrow.uuid"
            ids = ids.storage
        kind = ids.type
        if kind in (pa.string(), pa.large_string(), pa.string_view()):
            ids, self._has_text = ids.cast(pa.large_string()), True
            ids = pc.utf8_trim(ids, SPACES) if self._reading == "trimmed" else ids
            missing = pc.equal(pc.ascii_trim(ids, " \t"), "")
        elif kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(
            kind
        ):
            ids = ids.cast(pa.large_binary())
            missing = pc.equal(ids, b"")
        elif pa.types.is_floating(kind):
            missing = pc.is_nan(ids.cast(pa.float64()))
        elif (
            pa.types.is_integer(kind)
            or pa.types.is_null(kind)
            or (pa.types.is_decimal(kind) and not kind.scale)
        ):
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

    def _integers(self, ids: pa.Array, locate: Callable[[int], str]) -> pa.Array:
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
