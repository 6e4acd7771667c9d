"""Checks that a function gives each row the same bits in any batch."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxfront._core._errors import InputError, whole_number
from jaxfront.determinism._checks._batched_function import BatchedFunction, Layout
from jaxfront.determinism._checks._verdict import Operation, Verdict, blame
from jaxfront.determinism._trace._locate import Case, locate
from jaxfront.determinism._trace._outputs import describe_gap, refuse_all_nan, same_bits

# At each size, so many batches of consecutive rows are run at most, and so many shuffled ones.
_MAX_WINDOWS, _SHUFFLES = 16, 3
_CAUSES = {
    "size": "the batch size",
    "place": "the row's place in the batch",
    "neighbours": "the values of the other rows",
    "run": "the run, even for one batch",
}


def check_batch_invariance(
    fn: Callable[..., Any],
    *args: Any,
    in_axes: Any = 0,
    out_axes: Any = "infer",
    batch_sizes: Iterable[int] | None = None,
    find_operation: bool = True,
) -> Verdict:
    """Checks that `jax.jit(fn)` gives each row the same bits at any batch size, place and neighbours.

    If not, the verdict names the first operation that differs, its source line, and the batch size.

    >>> assert check_batch_invariance(lambda w, x: invariant.matmul(x, w), w, x, in_axes=(None, 0))

    Args:
        fn: any function that `jax.jit` takes.
        args: pytrees that hold a batch of different rows. Leaves that are not arrays are passed as they are.
        in_axes: the batch axis of each argument, or None for one that has none, as for `jax.vmap`.
        out_axes: the same for the outputs. By default, the axis that grows with the batch.
        batch_sizes: the sizes to try; rows are repeated to fill those above the batch's own. By default 1 to
            8, each power of two and the size after it, and the whole batch.
        find_operation: False saves the compilations that finding the operation takes.

    Raises:
        InputError: if a pass would prove nothing: for one row, no batched argument or output, an output that
            is all NaN, or the same output for every row.
    """
    function = BatchedFunction(fn, args, in_axes)
    sizes = _default_sizes(function.rows) if batch_sizes is None else _given_sizes(batch_sizes)
    trials = _Trials(function, sizes, out_axes)
    good = sizes[0]
    for size in sizes:
        if mismatch := trials.mismatch(size):
            break
        good = size
    else:
        return trials.passed()
    while batch_sizes is None and len(mismatch.rows) - good > 1:
        middle = (good + len(mismatch.rows)) // 2
        if sooner := trials.mismatch(middle):
            mismatch = sooner
        else:
            good = middle
    return trials.failed(mismatch, trials.operation(mismatch) if find_operation else None)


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


class _Mismatch(NamedTuple):
    rows: list[int]
    place: int
    output: int
    layout: Layout
    outputs: list[np.ndarray]

    def bits(self, outputs: list[np.ndarray], place: int) -> np.ndarray:
        return self.layout.row(outputs[self.output], place, len(self.rows))


class _Trials:
    """Compares rows in batches with their references: each row alone, or among copies of itself."""

    def __init__(self, function: BatchedFunction, sizes: list[int], out_axes: Any) -> None:
        self._function, self._least = function, sizes[0]
        self._outputs = function.layouts(sizes, out_axes)
        if not any(layouts for _, layouts in self._outputs):
            raise InputError(
                "No output of fn has a batch axis, so there are no rows to compare; return a value for each "
                "row, such as the losses before their mean."
            )
        self._references: dict[int, dict[tuple[int, Layout], np.ndarray]] = {}
        self._tried: set[int] = set()

    def mismatch(self, size: int) -> _Mismatch | None:
        self._function.require_same_outputs(self._least, size)
        self._tried.add(size)
        for rows in self._arrangements(size) if size > 1 else ():
            outputs = self._function.run(rows)
            for output, (_, layouts) in enumerate(self._outputs):
                wrong = {layout: self._wrong_places(rows, outputs, output, layout) for layout in layouts}
                if wrong and all(wrong.values()):
                    layout = min(wrong, key=lambda layout: len(wrong[layout]))
                    return _Mismatch(rows, wrong[layout][0], output, layout, outputs)
                layouts[:] = [layout for layout in layouts if not wrong[layout]]
        return None

    def passed(self) -> Verdict:
        varies, constant = False, []
        for output, (name, layouts) in enumerate(self._outputs):
            rows = [reference[output, layouts[0]] for reference in self._references.values() if layouts]
            refuse_all_nan(name, rows)
            if any(not same_bits(row, rows[0]) for row in rows):
                varies = True
            elif rows:
                constant.append(name)
        if not varies:
            raise InputError(
                "fn gives every row the same output, which hides differences; give rows that differ, such "
                "as random ones."
            )
        facts = self._facts()
        reason = f"Each row has the same bits at batch sizes {', '.join(map(str, facts['batch_sizes']))}."
        if len(facts["batch_sizes"]) == 1:
            reason = f"Each row has the same bits anywhere in a batch of {self._least}, the only size tried."
        if facts["unchecked"]:
            reason += f" Not compared, for lack of a batch axis: {', '.join(facts['unchecked'])}."
        if constant:
            reason += f" The same for every row, which hides differences: {', '.join(constant)}."
        return Verdict(passed=True, reason=reason, **facts)

    def failed(self, mismatch: _Mismatch, operation: Operation | None) -> Verdict:
        size, row, name = len(mismatch.rows), mismatch.rows[mismatch.place], self._outputs[mismatch.output][0]
        cause = self._cause(mismatch)
        reference = self._reference(row)[mismatch.output, mismatch.layout]
        gap = describe_gap(reference, mismatch.bits(mismatch.outputs, mismatch.place))
        return Verdict(
            passed=False,
            reason=f"{blame(operation)} at batch size {size}. {name!r} depends on {_CAUSES[cause]}: "
            f"row {row} differs in {gap}.",
            depends_on=cause,
            operation=operation,
            output=name,
            batch_size=size,
            row=row,
            **self._facts(),
        )

    def operation(self, mismatch: _Mismatch) -> Operation | None:
        function, row = self._function, mismatch.rows[mismatch.place]

        def case(rows: list[int], place: int) -> Case:
            stand_ins = [function.arguments(rows, (place, values)) for values in function.stand_ins(row)]
            jaxpr = function.traced(len(rows)).jaxpr
            return Case(jaxpr, function.arguments(rows), stand_ins, function.run(rows), len(rows), place)

        cases = case([row] * self._least, 0), case(mismatch.rows, mismatch.place)
        return locate(*cases, list(function.axes), mismatch.output)

    def _facts(self) -> dict[str, Any]:
        unchecked = tuple(name for name, layouts in self._outputs if not layouts)
        return {"batch_sizes": tuple(sorted(self._tried)), "unchecked": unchecked}

    def _arrangements(self, size: int) -> Iterator[list[int]]:
        count = self._function.rows
        for start in range(0, count, size)[:_MAX_WINDOWS]:
            yield [(start + place) % count for place in range(size)]
        yield [place % count for place in reversed(range(size))]
        random = np.random.default_rng(size)
        for _ in range(_SHUFFLES):
            yield (random.permutation(max(count, size))[:size] % count).tolist()

    def _reference(self, row: int) -> dict[tuple[int, Layout], np.ndarray]:
        if row not in self._references:
            outputs = self._function.run([row] * self._least)
            self._references[row] = {
                (output, layout): layout.row(outputs[output], 0, self._least).copy()
                for output, (_, layouts) in enumerate(self._outputs)
                for layout in layouts
            }
        return self._references[row]

    def _wrong_places(self, rows: list[int], outputs: list[Any], output: int, layout: Layout) -> list[int]:
        found = (layout.row(outputs[output], place, len(rows)) for place in range(len(rows)))
        expected = (self._reference(row)[output, layout] for row in rows)
        return [place for place, same in enumerate(map(same_bits, found, expected)) if not same]

    def _cause(self, mismatch: _Mismatch) -> Literal["size", "place", "neighbours", "run"]:
        bits = mismatch.bits(mismatch.outputs, mismatch.place)
        if not same_bits(bits, mismatch.bits(self._function.run(mismatch.rows), mismatch.place)):
            return "run"
        # Among copies of itself, a row keeps its size and place and loses its neighbours.
        copies = self._function.run([mismatch.rows[mismatch.place]] * len(mismatch.rows))
        if not same_bits(bits, mismatch.bits(copies, mismatch.place)):
            return "neighbours"
        everywhere = (mismatch.bits(copies, place) for place in range(len(mismatch.rows)))
        return "size" if all(same_bits(bits, other) for other in everywhere) else "place"
