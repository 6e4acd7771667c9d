"""A cluster's measured collectives, as curves that answer for any payload."""

import functools
import os
import re
import statistics
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront.cost._collectives._measurement import Group, Measurement, group_of, known_op, listing
from jaxfront.cost._collectives._network import Network, check_analytical
from jaxfront.cost._collectives._prediction import Prediction, payloads
from jaxfront.cost._collectives._profile_file import read_curves, write_curves
from jaxfront.cost._collectives.fit._curve import Curve, fit_curve
from jaxfront.cost._collectives.fit._polyline import Polyline

_MEMO_SIZE = 16_384
_REDUCTIONS = ("all_reduce", "reduce_scatter", "reduce")
_INTEGER = re.compile("int|char", re.IGNORECASE)


class Profile:
    """Immutable, and safe to share between threads. `fit_profile` and `Profile.load` make one."""

    def __init__(self, curves: Iterable[Curve]) -> None:
        by_group = {Group(curve.op, curve.devices, curve.devices_per_node): curve for curve in curves}
        self._curves = tuple(by_group[group] for group in sorted(by_group))
        self._lines = {group: Polyline(curve) for group, curve in by_group.items()}
        # Not a bound method, which would keep the profile alive until a garbage collection.
        answer = functools.partial(_answer, self._lines)
        self._memo = functools.lru_cache(_MEMO_SIZE, typed=True)(answer)

    @property
    def curves(self) -> tuple[Curve, ...]:
        """One for each measured group, with its points and its held-out errors."""
        return self._curves

    def covers(self, op: str, *, devices: int, devices_per_node: int | None = None) -> bool:
        """Whether this group was measured."""
        return bool(_matches(self._lines, Group.checked(op, devices, devices_per_node)))

    def predict(
        self,
        op: str,
        nbytes: npt.ArrayLike,
        *,
        devices: int,
        devices_per_node: int | None = None,
        analytical: Network | None = None,
    ) -> Prediction:
        """The time of one collective, which is never negative and never falls as `nbytes` grows.

        Args:
            op: The operation.
            nbytes: The full buffer's size, or an array of sizes.
            devices: The size of the group.
            devices_per_node: How many of them share a node. Needed only if several layouts were measured.
            analytical: Answers for a group that was not measured, which is otherwise an error.
        """
        check_analytical(analytical)
        counts = (int, np.integer, type(None))
        is_key = isinstance(op, str) and isinstance(devices, counts) and isinstance(devices_per_node, counts)
        if is_key and isinstance(nbytes, (int, float, np.number)):
            return self._memo(op, nbytes, devices, devices_per_node, analytical)
        return _answer(self._lines, op, nbytes, devices, devices_per_node, analytical)

    def cache_info(self) -> Any:
        """The `hits`, `misses`, `maxsize` and `currsize` of the memo of answers for single sizes."""
        return self._memo.cache_info()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes versioned JSON, atomically. It holds the points and the fitted lines."""
        write_curves(path, self._curves)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Profile":
        """Reads what `save` wrote. Nothing is fitted again, so the answers are the same in any release."""
        return cls(read_curves(path))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Profile) and self._curves == other._curves

    def __hash__(self) -> int:
        return hash(self._curves)

    def __reduce__(self) -> tuple[Callable[..., "Profile"], tuple[Any, ...]]:
        return Profile, (self._curves,)

    def __repr__(self) -> str:
        return f"<Profile of {listing(self._lines)}>"


def _matches(measured: Iterable[Group], asked: Group) -> list[Group]:
    return [group for group in measured if asked in (group, (group.op, group.devices, None))]


def _answer(
    lines: Mapping[Group, Polyline],
    op: str,
    nbytes: npt.ArrayLike,
    devices: int,
    devices_per_node: int | None,
    analytical: Network | None,
) -> Prediction:
    if known_op(op) is None:
        raise InputError(f"op is {op!r}, which is not a collective. The profile has {listing(lines)}.")
    asked = Group.checked(op, devices, devices_per_node)
    found = [asked] if asked in lines else _matches(lines, asked)
    if len(found) == 1:
        return lines[found[0]](payloads(nbytes))
    if found:
        raise InputError(
            f"{asked} was measured in several layouts: {listing(found)}. Choose with "
            f"{spell('devices_per_node')}."
        )
    if analytical is None:
        raise InputError(
            f"{asked} was not measured. The profile has {listing(lines)}. Measure it, or ask for the "
            "analytical model with analytical=Network(...) or the flags for the links."
        )
    return analytical.predict(op, nbytes, devices=devices, devices_per_node=devices_per_node)


def fit_profile(measurements: Iterable[Measurement], *, pool: bool = False) -> Profile:
    """Fits one curve to each (operation, devices, devices per node). Repeated sizes merge by their median.

    Two files, or two kinds of device, can differ severalfold on one curve. So a curve whose measurements have
    different origins is refused, unless `pool` says that they are runs of one cluster.

    NCCL sums integers at another speed than floats, so a reduction that was timed in both follows the floats.
    """
    if not isinstance(measurements, Iterable) or isinstance(measurements, str):
        raise InputError(
            f"measurements is {measurements!r}; give a list, as read_measurements(path) returns."
        )
    groups: dict[Group, list[Measurement]] = {}
    for one in measurements:
        if not isinstance(one, Measurement):
            raise InputError(f"measurements holds {one!r:.60}; give a flat list of cost.Measurement.")
        if one.nbytes:
            groups.setdefault(group_of(one), []).append(one)
        else:
            warnings.warn("Left out measurements of size 0, which move nothing.", stacklevel=2)
    if not groups:
        raise InputError("measurements has none above size 0; give at least one.")
    return Profile(_fit(group, members, pool) for group, members in groups.items())


def _fit(group: Group, members: list[Measurement], pool: bool) -> Curve:
    origins = sorted({one.origin for one in members} - {""})
    if len(origins) > 1 and not pool:
        raise InputError(
            f"{group} has measurements from both {origins[0]} and {origins[1]}. Fit them apart or, if they "
            f"are runs of one cluster, merge them with {spell('pool', True)}."
        )
    if group.op in _REDUCTIONS:
        members = [one for one in members if not _INTEGER.search(one.dtype or "")] or members
    repeats: dict[int, list[float]] = {}
    for one in members:
        repeats.setdefault(one.nbytes, []).append(one.seconds)
    points = {nbytes: statistics.median(times) for nbytes, times in repeats.items()}
    return fit_curve(group.op, group.devices, members[0].devices_per_node, "; ".join(origins), points)
