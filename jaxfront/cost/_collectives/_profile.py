"""A cluster's measured collectives, as curves that answer for any payload."""

import functools
import os
import re
import statistics
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, overload

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront.cost._collectives._group import Group, known_op, list_groups
from jaxfront.cost._collectives._measurement import Measurement, group_of
from jaxfront.cost._collectives._network import Network, check_analytical
from jaxfront.cost._collectives._prediction import Prediction, payloads
from jaxfront.cost._collectives._profile_file import read_curves, write_curves
from jaxfront.cost._collectives.fit._curve import Curve, fit_curve
from jaxfront.cost._collectives.fit._predictor import Predictor

_MEMO_SIZE = 16_384
_REDUCTIONS = ("all_reduce", "reduce_scatter", "reduce")
_INTEGER_TYPE = re.compile("int|char", re.IGNORECASE)


class CacheInfo(NamedTuple):
    """The state of a profile's memo of answers, in the words of `functools.lru_cache`.

    Attributes:
        hits: The answers that came from it.
        misses: Those that were worked out.
        maxsize: The most that it keeps.
        currsize: How many it has.
    """

    hits: int
    misses: int
    maxsize: int | None
    currsize: int


class Profile:
    """Predicts the time of collectives at any payload, with one `Curve` for each group that was measured.

    `fit_profile`, `read_profile` and `Profile.load` make one. It is immutable and safe to share between
    threads, and keeps its last 16,384 answers for single payloads.
    """

    def __init__(self, curves: Iterable[Curve]) -> None:
        by_group = {Group(curve.op, curve.devices, curve.devices_per_node): curve for curve in curves}
        self._curves = tuple(by_group[group] for group in sorted(by_group))
        self._predictors = {group: Predictor(curve) for group, curve in by_group.items()}
        # Not a bound method, which would keep the profile alive until a garbage collection.
        predict = functools.partial(_predict, self._predictors)
        self._memo = functools.lru_cache(_MEMO_SIZE, typed=True)(predict)

    @property
    def curves(self) -> tuple[Curve, ...]:
        """One for each measured group, with its points and its held-out errors."""
        return self._curves

    def covers(self, op: str, *, devices: int, devices_per_node: int | None = None) -> bool:
        """Returns whether this group was measured. Nothing is scaled from another number of devices."""
        return bool(_matches(self._predictors, Group.checked(op, devices, devices_per_node)))

    @overload
    def predict(
        self,
        op: str,
        nbytes: float,
        *,
        devices: int,
        devices_per_node: int | None = None,
        analytical: Network | None = None,
    ) -> Prediction[float, str]: ...

    @overload
    def predict(
        self,
        op: str,
        nbytes: Sequence[float] | np.ndarray,
        *,
        devices: int,
        devices_per_node: int | None = None,
        analytical: Network | None = None,
    ) -> Prediction[np.ndarray, np.ndarray]: ...

    def predict(
        self,
        op: str,
        nbytes: float | Sequence[float] | np.ndarray,
        *,
        devices: int,
        devices_per_node: int | None = None,
        analytical: Network | None = None,
    ) -> Prediction:
        """Returns the time of one collective.

        Args:
            op: The operation.
            nbytes: The full buffer's size, or an array of sizes.
            devices: The size of the group.
            devices_per_node: How many of them share a node. Needed only if several layouts were measured.
            analytical: Answers for a group that was not measured.

        Raises:
            InputError: If the group was not measured, and there is no `analytical`.
        """
        check_analytical(analytical)
        count = (int, np.integer, type(None))
        is_key = isinstance(op, str) and isinstance(devices, count) and isinstance(devices_per_node, count)
        if is_key and isinstance(nbytes, (int, float, np.number)):
            return self._memo(op, nbytes, devices, devices_per_node, analytical)
        return _predict(self._predictors, op, nbytes, devices, devices_per_node, analytical)

    def cache_info(self) -> CacheInfo:
        """Returns the state of the memo of answers for single payloads."""
        return CacheInfo(*self._memo.cache_info())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the points and the fitted lines as versioned JSON, atomically."""
        write_curves(path, self._curves)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Profile":
        """Reads what `save` wrote. Nothing is fitted again, so the answers are the same in any release."""
        return cls(read_curves(path))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Profile) and self._curves == other._curves

    def __hash__(self) -> int:
        return hash(self._curves)

    def __reduce__(self) -> tuple[type["Profile"], tuple[tuple[Curve, ...]]]:
        return Profile, (self._curves,)

    def __repr__(self) -> str:
        return f"<Profile of {list_groups(self._predictors)}>"


def _matches(measured: Iterable[Group], asked: Group) -> list[Group]:
    return [group for group in measured if asked in (group, (group.op, group.devices, None))]


def _predict(
    predictors: Mapping[Group, Predictor],
    op: str,
    nbytes: float | Sequence[float] | np.ndarray,
    devices: int,
    devices_per_node: int | None,
    analytical: Network | None,
) -> Prediction:
    if known_op(op) is None:
        raise InputError(
            f"op is {op!r}, which is not a collective. The profile has {list_groups(predictors)}."
        )
    asked = Group.checked(op, devices, devices_per_node)
    found = [asked] if asked in predictors else _matches(predictors, asked)
    if len(found) == 1:
        return predictors[found[0]](payloads(nbytes))
    if found:
        raise InputError(
            f"{asked} was measured in several layouts: {list_groups(found)}. Choose with "
            f"{spell('devices_per_node')}."
        )
    if analytical is None:
        raise InputError(
            f"{asked} was not measured. The profile has {list_groups(predictors)}. Measure it, or ask for "
            "the analytical model with analytical=Network(...) or the flags for the links."
        )
    return analytical.predict(op, nbytes, devices=devices, devices_per_node=devices_per_node)


def fit_profile(measurements: Iterable[Measurement], *, pool: bool = False) -> Profile:
    """Fits one `Curve` to each (operation, devices, devices per node).

    Repeated sizes merge by their median, and size 0 is left out with a warning. NCCL sums integers at another
    speed than floats, so a reduction that was timed in both follows the floats.

    Args:
        measurements: As `read_measurements` or `measure_collectives` returns them.
        pool: Whether measurements of different origins are runs of one cluster, which may share a curve.

    Raises:
        InputError: If a curve has several origins and `pool` is not set. Two files, or two kinds of device,
            can differ severalfold.

    Example:
        >>> from jaxfront import cost
        >>> points = [cost.Measurement("reduce", nbytes, 8, 8, nbytes / 1024) for nbytes in (1024, 4096)]
        >>> cost.fit_profile(points).predict("reduce", 2048, devices=8)
        Prediction(seconds=2.0, source='interpolated', low=None, high=None)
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
    return Profile(_fit_group(group, members, pool) for group, members in groups.items())


def _fit_group(group: Group, members: list[Measurement], pool: bool) -> Curve:
    origins = sorted({one.origin for one in members} - {""})
    if len(origins) > 1 and not pool:
        raise InputError(
            f"{group} has measurements from both {origins[0]} and {origins[1]}. Fit them apart or, if they "
            f"are runs of one cluster, merge them with {spell('pool', True)}."
        )
    if group.op in _REDUCTIONS:
        members = [one for one in members if not _INTEGER_TYPE.search(one.dtype or "")] or members
    repeats: dict[int, list[float]] = {}
    for one in members:
        repeats.setdefault(one.nbytes, []).append(one.seconds)
    points = {nbytes: statistics.median(times) for nbytes, times in repeats.items()}
    return fit_curve(group.op, group.devices, members[0].devices_per_node, "; ".join(origins), points)
