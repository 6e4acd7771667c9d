"""Numbers a stream of ids by first appearance, and names each number."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from jaxfront._errors import InputError
from jaxfront.io._columns import shown

if TYPE_CHECKING:
    import pyarrow as pa

MERGE_IDS = 1 << 20


class Vocabulary:
    """Encodes one column of ids, block by block, in memory that follows the codes and the distinct ids.

    Arrow has no hash table that outlives a call. So each block is encoded alone, and the blocks' distinct
    ids are merged with the known ones once they outnumber them, which keeps the total work linear.
    """

    def __init__(self, label: str, flag: str) -> None:
        self._label = label
        self._flag = flag
        self._codes: list[np.ndarray] = []
        self._known: list[pa.Array] = []  # One array, after the first merge.
        self._unmerged: list[pa.DictionaryArray] = []
        self._unmerged_ids = 0
        self._is_uuid = False

    def add(self, ids: pa.Array, locate: Callable[[int], str]) -> None:
        """Appends a block of ids. `locate` gives a row's place in the file, for errors."""
        block = self._exact(ids, locate).dictionary_encode()
        self._unmerged.append(block)
        self._unmerged_ids += len(block.dictionary)
        if self._unmerged_ids > max(MERGE_IDS, sum(map(len, self._known))):
            self._merge()

    def finish(self, notes: list[str]) -> tuple[np.ndarray, pa.LargeStringArray]:
        """Returns every row's int32 code, and each code's id as text."""
        import pyarrow as pa
        import pyarrow.compute as pc

        self._merge()
        codes, ids = np.concatenate(self._codes), self._known.pop()
        self._codes.clear()
        if self._is_uuid:
            return codes, pa.array((str(uuid.UUID(bytes=i.as_py())) for i in ids), pa.large_string())
        try:
            names = ids.cast(pa.large_string())
        except pa.ArrowInvalid:
            notes.append(f"The ids in {self._label} are bytes and not text, so they are named in hex.")
            return codes, pa.array((i.as_py().hex() for i in ids), pa.large_string())
        trimmed = pc.utf8_trim_whitespace(names)
        spaced = pc.not_equal(names, trimmed)
        if pc.any(spaced).as_py():
            twins = names.filter(pc.and_(spaced, pc.is_in(trimmed, names)))
            if len(twins):
                notes.append(
                    f"Kept apart {len(twins):,} id(s) in {self._label} that differ from another only by "
                    f"spaces round them, such as {shown(twins[0].as_py())}."
                )
        return codes, names

    def _merge(self) -> None:
        import pyarrow as pa

        if not self._unmerged:
            return
        # The known ids are distinct and come first, so they keep their codes.
        merged = pa.concat_arrays(self._known + [block.dictionary for block in self._unmerged])
        start = sum(map(len, self._known))
        merged = merged.dictionary_encode()
        codes = merged.indices.to_numpy()
        for block in self._unmerged:
            self._codes.append(codes[start:][block.indices.to_numpy()])
            start += len(block.dictionary)
        self._known, self._unmerged, self._unmerged_ids = [merged.dictionary], [], 0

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
            ids = ids.cast(pa.large_string())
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
                f"choose another column with {self._flag}."
            )
        row = pc.index(missing.fill_null(True), True).as_py()
        if row >= 0:
            raise InputError(
                f"{locate(row)} has no id in {self._label}; fill in or remove such rows, "
                f"or choose another column with {self._flag}."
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
                f"or choose another column with {self._flag}."
            )
        return pa.array(values.astype(np.int64))
