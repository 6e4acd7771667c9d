"""Checks that a function gives each row the same bits in any batch."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from jaxfront._core._errors import InputError, whole_number
from jaxfront._core._types import PyTree
from jaxfront.determinism._checks._batched_function import BatchedFunction, Layout
from jaxfront.determinism._checks._locate import locate
from jaxfront.determinism._checks._outputs import describe_gap, refuse_all_nan, same_bits
from jaxfront.determinism._checks._row_values import Batch
from jaxfront.determinism._checks._verdict import Operation, Verdict, blame
from jaxfront.determinism._types import Function

# At each size, the most batches of consecutive rows that are run, and the number of shuffled ones.
_MAX_WINDOWS = 16
_SHUFFLES = 3
_CAUSES = {
    "size": "the batch size",
    "place": "the row's place in the batch",
    "neighbours": "the values of the other rows",
    "run": "the run, even for one batch",
}


def check_batch_invariance(
    fn: Function,
    *args: PyTree,
    in_axes: PyTree = 0,
    out_axes: PyTree = "infer",
    batch_sizes: Iterable[int] | None = None,
    find_operation: bool = True,
) -> Verdict:
    """Checks that `jax.jit(fn)` gives each row the same bits at any batch size, place and neighbours.

    It compiles `fn` at several batch sizes and runs the rows in several orders. Each row's output is compared
    with what the row gives alone, or among copies of itself if the least size is above 1.

    Args:
        fn: any function that `jax.jit` takes. An NNX model has its weights passed as arguments.
        *args: pytrees that hold a batch of different rows. Leaves that are not arrays are passed as they are.
        in_axes: the batch axis of each argument, or None for one that has none, as for `jax.vmap`.
        out_axes: the same for the outputs. By default, the axis that grows with the batch.
        batch_sizes: the sizes to try; rows are repeated to fill those above the batch's own. By default 1 to
            8, each power of two and the size after it, and the whole batch. Sharded arguments keep their
            sharding, so give sizes that the mesh divides.
        find_operation: False saves the compilations, up to eight, that finding the operation takes.

    Returns:
        A verdict that is true if all bits agreed. If not, it names the first operation that differs, its
        source line, and the batch size. If only some outputs are the same for every row, its `reason` names
        them.

    Raises:
        InputError: if a pass would prove nothing: for one row, no batched argument or output, an output that
            is all NaN, or the same output for every row.

    Example:
        >>> import numpy as np
        >>> from jaxfront import determinism
        >>> x = np.arange(6, dtype=np.float32).reshape(2, 3)
        >>> determinism.check_batch_invariance(abs, x)
        <Passed: Each row has the same bits at batch sizes 1, 2.>
    """
    function = BatchedFunction(fn, args, in_axes)
    sizes = _default_sizes(function.rows) if batch_sizes is None else _given_sizes(batch_sizes)
    check = _Check(function, sizes, out_axes)
    largest_passed = sizes[0]
    for size in sizes:
        if mismatch := check.find_mismatch(size):
            break
        largest_passed = size
    else:
        return check.passed()
    # Bisects for the least size that fails, unless the caller chose the sizes.
    while batch_sizes is None and mismatch.size - largest_passed > 1:
        middle = (largest_passed + mismatch.size) // 2
        if smaller := check.find_mismatch(middle):
            mismatch = smaller
        else:
            largest_passed = middle
    return check.failed(mismatch, check.find_operation(mismatch) if find_operation else None)


def _default_sizes(rows: int) -> list[int]:
    """Kernels change at small sizes, and where a vector or a tile is just full or overflows."""
    powers = (2**exponent + extra for exponent in range(3, rows.bit_length()) for extra in (0, 1))
    return sorted(size for size in {*range(1, 9), *powers, rows} if size <= rows)


def _given_sizes(batch_sizes: Iterable[int]) -> list[int]:
    given = batch_sizes if isinstance(batch_sizes, Iterable) else [batch_sizes]
    sizes = sorted({whole_number("A batch size", size, minimum=1) for size in given})
    if max(sizes, default=0) < 2:
        raise InputError(f"batch_sizes is {sizes}, which compares nothing; include a size above 1.")
    return sizes


def _batches(row_count: int, size: int) -> Iterator[list[int]]:
    """The rows of each batch to try at one size: in order, reversed, and shuffled."""
    for start in range(0, row_count, size)[:_MAX_WINDOWS]:
        yield [(start + place) % row_count for place in range(size)]
    yield [place % row_count for place in reversed(range(size))]
    random = np.random.default_rng(size)
    for _ in range(_SHUFFLES):
        yield (random.permutation(max(row_count, size))[:size] % row_count).tolist()


class _Mismatch(NamedTuple):
    """In the batch of `rows`, which gave `results`, the row at `place` has other bits in number `output`."""

    rows: list[int]
    place: int
    output: int
    layout: Layout
    results: list[np.ndarray]

    @property
    def size(self) -> int:
        return len(self.rows)

    @property
    def row(self) -> int:
        return self.rows[self.place]

    def bits(self, results: list[np.ndarray], place: int) -> np.ndarray:
        """The same output at `place`, from the `results` of any batch of this size."""
        return self.layout.row(results[self.output], place, self.size)


class _Check:
    """Compares rows in batches with their references: each row alone, or among copies of itself."""

    def __init__(self, function: BatchedFunction, sizes: list[int], out_axes: PyTree) -> None:
        self._function = function
        self._least_size = sizes[0]
        self._outputs = function.outputs(sizes, out_axes)
        if not any(output.layouts for output in self._outputs):
            raise InputError(
                "No output of fn has a batch axis, so there are no rows to compare; return a value for each "
                "row, such as the losses before their mean."
            )
        self._unchecked = tuple(output.name for output in self._outputs if not output.layouts)
        self._references: dict[int, dict[tuple[int, Layout], np.ndarray]] = {}
        self._sizes_tried: set[int] = set()

    def find_mismatch(self, size: int) -> _Mismatch | None:
        """An output fails only if it does in every possible layout. One that fails alone is ruled out."""
        self._function.require_same_structure(self._least_size, size)
        self._sizes_tried.add(size)
        if size == 1:
            return None
        for rows in _batches(self._function.rows, size):
            results = self._function.run(rows)
            for number, output in enumerate(self._outputs):
                wrong = {
                    layout: self._wrong_places(rows, results, number, layout) for layout in output.layouts
                }
                if wrong and all(wrong.values()):
                    layout = min(wrong, key=lambda layout: len(wrong[layout]))
                    return _Mismatch(rows, wrong[layout][0], number, layout, results)
                output.layouts = [layout for layout in output.layouts if not wrong[layout]]
        return None

    def find_operation(self, mismatch: _Mismatch) -> Operation | None:
        function = self._function

        def batch(rows: list[int], place: int) -> Batch:
            perturbations = function.perturbations(mismatch.row)
            return Batch(
                jaxpr=function.traced(len(rows)).jaxpr,
                args=function.arguments(rows),
                perturbed_args=[function.arguments(rows, (place, values)) for values in perturbations],
                outputs=function.run(rows),
                size=len(rows),
                place=place,
            )

        reference = batch([mismatch.row] * self._least_size, 0)
        return locate(batch(mismatch.rows, mismatch.place), reference, list(function.axes), mismatch.output)

    def passed(self) -> Verdict:
        constant = self._constant_outputs()
        if len(constant) + len(self._unchecked) == len(self._outputs):
            raise InputError(
                "fn gives every row the same output, which hides differences; give rows that differ, such "
                "as random ones."
            )
        sizes = tuple(sorted(self._sizes_tried))
        reason = f"Each row has the same bits at batch sizes {', '.join(map(str, sizes))}."
        if len(sizes) == 1:
            reason = f"Each row has the same bits anywhere in a batch of {sizes[0]}, the only size tried."
        if self._unchecked:
            reason += f" Not compared, for lack of a batch axis: {', '.join(self._unchecked)}."
        if constant:
            reason += f" The same for every row, which hides differences: {', '.join(constant)}."
        return Verdict(passed=True, reason=reason, batch_sizes=sizes, unchecked=self._unchecked)

    def failed(self, mismatch: _Mismatch, operation: Operation | None) -> Verdict:
        name = self._outputs[mismatch.output].name
        cause = self._cause(mismatch)
        expected = self._reference(mismatch.row)[mismatch.output, mismatch.layout]
        gap = describe_gap(expected, mismatch.bits(mismatch.results, mismatch.place))
        return Verdict(
            passed=False,
            reason=f"{blame(operation)} at batch size {mismatch.size}. {name!r} depends on {_CAUSES[cause]}: "
            f"row {mismatch.row} differs in {gap}.",
            depends_on=cause,
            operation=operation,
            output=name,
            batch_size=mismatch.size,
            row=mismatch.row,
            batch_sizes=tuple(sorted(self._sizes_tried)),
            unchecked=self._unchecked,
        )

    def _constant_outputs(self) -> list[str]:
        """The names of the outputs that have a batch axis, but the same bits for every row."""
        constant = []
        for number, output in enumerate(self._outputs):
            if output.layouts:
                rows = [reference[number, output.layouts[0]] for reference in self._references.values()]
                refuse_all_nan(output.name, rows)
                if all(same_bits(row, rows[0]) for row in rows):
                    constant.append(output.name)
        return constant

    def _reference(self, row: int) -> dict[tuple[int, Layout], np.ndarray]:
        """The row's part of each output, in each layout, in a batch of the least size."""
        if row not in self._references:
            results = self._function.run([row] * self._least_size)
            self._references[row] = {
                (number, layout): layout.row(results[number], 0, self._least_size).copy()
                for number, output in enumerate(self._outputs)
                for layout in output.layouts
            }
        return self._references[row]

    def _wrong_places(
        self, rows: list[int], results: list[np.ndarray], output: int, layout: Layout
    ) -> list[int]:
        return [
            place
            for place, row in enumerate(rows)
            if not same_bits(
                layout.row(results[output], place, len(rows)), self._reference(row)[output, layout]
            )
        ]

    def _cause(self, mismatch: _Mismatch) -> Literal["size", "place", "neighbours", "run"]:
        bits = mismatch.bits(mismatch.results, mismatch.place)
        again = self._function.run(mismatch.rows)
        if not same_bits(bits, mismatch.bits(again, mismatch.place)):
            return "run"
        # Among copies of itself, a row keeps its size and place and loses its neighbours.
        copies = self._function.run([mismatch.row] * mismatch.size)
        if not same_bits(bits, mismatch.bits(copies, mismatch.place)):
            return "neighbours"
        everywhere = (mismatch.bits(copies, place) for place in range(mismatch.size))
        return "size" if all(same_bits(bits, other) for other in everywhere) else "place"
