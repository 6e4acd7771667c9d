"""From flags, some with several values, to the points of a sweep."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxfront._core._errors import InputError
from jaxfront._run._job import AnyJob
from jaxfront._run.options import _flags
from jaxfront._run.options._flagfile import Argument
from jaxfront._run.options._flags import Role
from jaxfront._run.options._shared import OutputFlags

_MOST_POINTS = 10_000
_REPEAT = "For several values, repeat the flag: --seed=0 --seed=1."


class Point(NamedTuple):
    """One run. `swept` are those of its `arguments` that set it apart."""

    arguments: list[str]
    swept: list[str]
    options: OutputFlags


def values_by_flag(kind: type[OutputFlags], arguments: Iterable[Argument]) -> dict[str, list[str]]:
    """Each flag's arguments. Those from one flagfile, or the command line, replace an earlier source's."""
    values: dict[str, list[str]] = {}
    sources: dict[str, str | None] = {}
    for name, argument in _named(kind, iter(arguments)):
        if name not in values or sources[name] != argument.file:
            values[name] = []
            sources[name] = argument.file
        values[name].append(argument.text)
    return values


def _named(kind: type[OutputFlags], arguments: Iterator[Argument]) -> Iterator[tuple[str, Argument]]:
    """Joins a flag to a value that follows it. Unknown flags are left for the parser to refuse."""
    types = _flags.plain_types(kind)
    for argument in arguments:
        name, equals, _ = argument.text.lstrip("-").partition("=")
        if not (name and argument.text.startswith("-")):
            raise InputError(f"{argument.text!r} is no flag. {_REPEAT}")
        if types.get(name, bool) is not bool and not equals:
            if (value := next(arguments, None)) is None:
                raise InputError(f"--{name} has no value. Give one.")
            argument = argument._replace(text=f"--{name}={value.text}")
        if types.get(name) in (int, float) and "," in argument.text:
            where = f", in {argument.place}," if argument.file else ""
            raise InputError(f"{argument.text}{where} is not one number, such as 1000 or 0.5. {_REPEAT}")
        is_negated = name not in types and types.get(name.removeprefix("no")) is bool
        yield name.removeprefix("no") if is_negated else name, argument


def points_of(
    kind: type[OutputFlags], values: Mapping[str, list[str]], together: Sequence[str]
) -> list[Point]:
    """Every combination of `values`, once, with the last flag changing fastest.

    Each of `together` names flags, with commas between them, whose values are paired instead.
    """
    groups = _groups(values, together)
    for name in _flags.with_role(kind, Role.INVOCATION):
        if len(set(values.get(name, ()))) > 1:
            raise InputError(f"--{name} is no part of a run, so a sweep cannot vary it. Give one value.")
    choices = [list(dict.fromkeys(zip(*(values[name] for name in group), strict=True))) for group in groups]
    if (count := math.prod(map(len, choices))) > _MOST_POINTS:
        raise InputError(f"The flags' values make {count:,} points. Give at most {_MOST_POINTS:,}.")
    points: dict[OutputFlags, Point] = {}
    for chosen in itertools.product(*choices):
        arguments = list(itertools.chain(*chosen))
        swept = [text for texts, each in zip(chosen, choices, strict=True) if len(each) > 1 for text in texts]
        try:
            options = _flags.parse(kind, arguments)[0]
        except InputError as error:
            raise _at_point(swept, error) from error
        points.setdefault(options, Point(arguments, swept, options))
    return list(points.values())


def check_points(job: AnyJob, points: Sequence[Point]) -> None:
    """Refuses, before any point runs, flags that a point would refuse or that make no sense in a sweep."""
    if len(points) > 1 and getattr(points[0].options, "out", None):
        raise InputError("Each point would overwrite --out. Leave it out, since each has its own workdir.")
    for point in points:
        try:
            _check_point(job, point.options)
        except InputError as error:
            raise _at_point(point.swept, error) from error


def _check_point(job: AnyJob, options: OutputFlags) -> None:
    if any(getattr(options, name, None) for name in ("coordinator", "process_id")):
        raise InputError("A point of a sweep is one process. Leave --coordinator and --process_id out.")
    for name, value in _flags.stored(options).items():
        if isinstance(value, float) and not math.isfinite(value):
            raise InputError(f"--{name} is {value}. Give a finite number.")
    job.check(options)


def _at_point(swept: Sequence[str], error: InputError) -> InputError:
    return InputError(f"With {' '.join(swept)}: {error}") if swept else InputError(str(error))


def _groups(values: Mapping[str, list[str]], together: Sequence[str]) -> list[tuple[str, ...]]:
    groups: dict[str, tuple[str, ...]] = {}
    for text in together:
        group = tuple(name.strip().removeprefix("--") for name in text.split(","))
        for name in group:
            if name not in values:
                raise InputError(f"--together names {name!r}, which has no values. Give it some.")
            if name in groups:
                raise InputError(f"--together names {name} twice. Put all that vary with it in one list.")
            groups[name] = group
        if len({len(values[name]) for name in group}) > 1:
            counts = " and ".join(f"{len(values[name])} of --{name}" for name in group)
            raise InputError(f"--together={text} pairs values, and there are {counts}. Give equally many.")
    return list(dict.fromkeys(groups.get(name, (name,)) for name in values))
