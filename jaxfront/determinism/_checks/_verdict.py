"""What the checks of invariance and repeatability return."""

import dataclasses
import linecache
import os
from typing import Literal

from jaxfront.determinism._trace._graph import Node
from jaxfront.determinism._trace._jaxpr import Execution
from jaxfront.determinism._trace._source_lines import user_frame


@dataclasses.dataclass(frozen=True, kw_only=True)
class Operation:
    """The first operation that gave other bits, of those that led to the output's difference.

    Attributes:
        primitive: JAX's name for it, such as "dot_general". A Pallas kernel counts as one operation.
        file: the source file of the user's code that called it, or else of the nearest library; None if no
            such code is known. A backward pass has the line of its forward operation.
        line: the line in that file.
        function: the name of the function there.
        scope: the named scopes around it, such as linen's layers.
        turns: the iteration of each loop around it, outermost first, counted from 0.
        fused: whether the operations that feed it could not be judged apart, so that one of them may be the
            cause. That is so where watching them changed how XLA fused them, beyond the first 1 GiB of
            intermediates, and where values are too coarse to compare, as booleans are.
        confirmed: whether the watched programs behaved as the real ones: they gave the same output bits or,
            in a check of repeatability, an output that changes.
    """

    primitive: str
    file: str | None
    line: int | None
    function: str | None
    scope: str
    turns: tuple[int, ...]
    fused: bool
    confirmed: bool

    def __str__(self) -> str:
        where = f" at {os.path.basename(self.file)}:{self.line}" if self.file else ""
        return self.primitive + where


def operation_at(node: Node, execution: Execution, *, fused: bool, confirmed: bool) -> Operation:
    """What a verdict says of one execution of `node`."""
    file, line, function = user_frame(node.frames) or (None, None, None)
    return Operation(
        primitive=node.primitive,
        file=file,
        line=line,
        function=function,
        scope=node.scope,
        turns=tuple(iteration for _, iteration in execution.iterations),
        fused=fused,
        confirmed=confirmed,
    )


def blame(operation: Operation | None) -> str:
    """The opening of a failed verdict's reason, which claims no more than was seen."""
    if operation is None:
        return "The bits change"
    subject = f"{operation}, or one that feeds it," if operation.fused else operation
    return f"{subject} is {'' if operation.confirmed else 'probably '}the first operation whose bits change"


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Verdict:
    """The result of a check, which is true if the check passed.

    Its `repr` is the `reason`, so that `assert verdict` shows the cause. Its `str` adds the source line.

    Attributes:
        passed: whether all compared bits agreed.
        reason: one line that says what was compared, or what differed.
        depends_on: what the output was seen to depend on: the batch's "size", the row's "place", its
            "neighbours", the "run" or the "compilation". None if the check passed.
        operation: the first operation that differed, if one was found.
        output: the path of the first output that differed.
        batch_size: the least size that was seen to give a row other bits.
        row: that row's index in the arguments.
        batch_sizes: the sizes that were tried.
        unchecked: the paths of the outputs that have no batch axis.
    """

    passed: bool
    reason: str
    depends_on: Literal["size", "place", "neighbours", "run", "compilation"] | None = None
    operation: Operation | None = None
    output: str | None = None
    batch_size: int | None = None
    row: int | None = None
    batch_sizes: tuple[int, ...] = ()
    unchecked: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"<{'Passed' if self.passed else 'Failed'}: {self.reason}>"

    def __str__(self) -> str:
        if (operation := self.operation) is None:
            return self.reason
        lines = [self.reason]
        if operation.file and operation.line:
            lines.append(f'  File "{operation.file}", line {operation.line}, in {operation.function}')
            if code := linecache.getline(operation.file, operation.line).strip():
                lines.append(f"    {code}")
        if operation.scope:
            lines.append(f"  Scope: {operation.scope}")
        if operation.turns:
            lines.append(f"  Turn of each enclosing loop: {', '.join(map(str, operation.turns))}")
        return "\n".join(lines)
