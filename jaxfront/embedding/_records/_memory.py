"""Arrays that grow without being copied, and the allocator of their elements."""

import contextlib
import math
import mmap
import threading

import numpy as np
from numpy.typing import DTypeLike

from jaxfront._core._errors import InputError

# The index fills three quarters of at most 2**32 cells.
_MOST_KEYS = 3 << 30

_HUGE_PAGE_NBYTES = 1 << 21
# The first write to a page costs several times the write itself, so a thread keeps this much ready.
_LEAD_NBYTES = 4 * _HUGE_PAGE_NBYTES


def _map(nbytes: int) -> mmap.mmap:
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # Huge pages only make scattered reads faster.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


class GrowingArray:
    """Zeroed, page-aligned elements. It grows by remapping its pages, so no second copy is ever resident.

    Attributes:
        array: All elements. Growing replaces it, and must copy if a view of it is still held.
    """

    def __init__(self, dtype: DTypeLike, shape: tuple[int, ...] = ()) -> None:
        self._dtype = np.dtype(dtype)
        self._shape = shape
        self._element_nbytes = self._dtype.itemsize * math.prod(shape)
        self._pages = _map(mmap.PAGESIZE)
        self._prefaulter: threading.Thread | None = None
        self._prefaulting = range(0)
        self.array = self._view()

    def _view(self) -> np.ndarray:
        size = len(self._pages) // self._element_nbytes
        flat = np.frombuffer(self._pages, self._dtype, size * math.prod(self._shape))
        return flat.reshape(size, *self._shape)

    def reserve(self, size: int) -> None:
        """Lets the caller write the first `size` elements."""
        nbytes = size * self._element_nbytes
        if nbytes <= self._prefaulting.start and size <= len(self.array):
            return
        if self._prefaulter is not None:
            self._prefaulter.join()
        if size > len(self.array):
            self._grow(size)
        start = max(nbytes, self._prefaulting.stop)
        stop = max(start, min(start + _LEAD_NBYTES, len(self._pages)))
        self._prefaulting = range(start, stop, mmap.PAGESIZE)
        if start > _LEAD_NBYTES and self._prefaulting:
            self._prefaulter = threading.Thread(target=self._prefault, name="jaxfront-pages")
            self._prefaulter.start()

    def _prefault(self) -> None:
        """Writes a zero to each page. No caller may write these bytes yet, so they are zero already."""
        pages = self._prefaulting
        np.frombuffer(self._pages, np.uint8)[pages.start : pages.stop : pages.step] = 0

    def _grow(self, size: int) -> None:
        nbytes = max(size, len(self.array) * 5 // 4) * self._element_nbytes
        if nbytes > _HUGE_PAGE_NBYTES:  # Linux aligns only such sizes to huge pages.
            nbytes += -nbytes % _HUGE_PAGE_NBYTES
        del self.array
        try:
            self._resize(nbytes)
        except (OSError, OverflowError) as error:
            raise MemoryError(
                f"Host memory has no room for {nbytes:,} bytes of embedding table. Give the table a smaller "
                "cache, or a disk tier with host_rows= and disk=."
            ) from error
        finally:
            self.array = self._view()

    def _resize(self, nbytes: int) -> None:
        try:
            self._pages.resize(nbytes)
        except (AttributeError, BufferError, SystemError):  # No `mremap` here, or a view is still alive.
            larger = _map(nbytes)
            larger.write(self._pages)
            self._pages = larger


class Allocator:
    """Hands out the numbers 0, 1, 2... and reuses those that are freed.

    Attributes:
        extent: One more than the highest number ever allocated.
    """

    def __init__(self) -> None:
        self.extent = 0
        self._free = GrowingArray(np.uint32)
        self._spare = 0

    def __len__(self) -> int:
        return self.extent - self._spare

    def extent_after(self, more: int) -> int:
        """What `extent` would be after allocating `more` numbers."""
        if len(self) + more > _MOST_KEYS:
            raise InputError(f"A table holds at most {_MOST_KEYS:,} keys. Spread the features over several.")
        return max(self.extent, len(self) + more)

    def allocate(self, count: int) -> np.ndarray:
        reused = min(count, self._spare)
        numbers = np.arange(self.extent - reused, self.extent_after(count))
        numbers[:reused] = self._free.array[self._spare - reused : self._spare]
        self._spare -= reused
        self.extent += count - reused
        return numbers

    def free(self, numbers: np.ndarray) -> None:
        self._free.reserve(self._spare + len(numbers))
        self._free.array[self._spare : self._spare + len(numbers)] = numbers
        self._spare += len(numbers)
