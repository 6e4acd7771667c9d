"""Predicts the main job's step on larger meshes, from its measured step and a profile of collectives."""

import contextlib
import re
from collections.abc import Sequence
from typing import NamedTuple

from jaxfront import cost, embedding
from jaxfront._core._errors import InputError
from jaxfront._jobs.train._options import TrainFlags, TrainOptions
from jaxfront._run._outcome import Results
from jaxfront._run.options._collectives import network_of, profile_without_flags

_DOUBLINGS = 6


class Transfer(NamedTuple):
    """One collective of a step. `nbytes` is its full buffer."""

    what: str
    op: str
    nbytes: int


def transfers(options: TrainOptions, pairs_each: int, devices: int) -> list[Transfer]:
    """What a step moves if every device has so many pairs, whose ids are distinct and hash evenly."""
    if devices == 1:
        return []
    negatives_each = -(-options.negatives // devices)
    row_nbytes = 4 * options.dim
    lookup = embedding.estimate_traffic(2 * pairs_each + negatives_each, dim=options.dim, shards=devices)
    negatives_nbytes = devices * negatives_each * row_nbytes
    return [
        Transfer("ids", "all_to_all", lookup.ids_nbytes),
        Transfer("rows", "all_to_all", lookup.rows_nbytes),
        Transfer("negatives", "all_gather", negatives_nbytes),
        Transfer("shared gradients", "all_reduce", (options.negatives + options.dim) * row_nbytes + 4),
        Transfer("rows' gradients", "all_to_all", lookup.rows_nbytes),
    ]


class Scaling:
    """Weak scaling: each device keeps its pairs and its own time, and only the collectives change."""

    def __init__(
        self,
        options: TrainOptions,
        devices: int,
        profile: cost.Profile,
        analytical: cost.Network | None = None,
        asked: Sequence[int] = (),
    ) -> None:
        """Refuses what cannot be predicted, before the run has taken its time."""
        self._options = options
        self._devices = devices
        self._profile = profile
        self._analytical = analytical
        self._pairs_each = -(-options.batch_size // devices)
        self._sizes = self._checked(asked)

    def _checked(self, asked: Sequence[int]) -> list[int]:
        """Checks those `asked` for. By default, the measured groups and the doublings that can be priced."""
        for size in asked:
            if size <= self._devices:
                raise InputError(f"--predict_devices has {size}. Give more than the run's {self._devices}.")
            self._priced(size)
        if asked:
            return sorted(set(asked))
        doublings = {self._devices << power for power in range(1, _DOUBLINGS + 1)}
        candidates = sorted(
            doublings | {c.devices for c in self._profile.curves if c.devices > self._devices}
        )
        if not (sizes := [size for size in candidates if self._seconds(size) is not None]):
            try:
                self._priced(candidates[0])
            except InputError as error:
                raise InputError(f"--collectives can price no mesh larger than the run's. {error}") from error
        return sizes

    def predict(self, step_seconds: float) -> Results:
        """The run's own collectives stay in its devices' time if the profile cannot account for them."""
        own = self._seconds(self._devices)
        removed = own if own is not None and own < step_seconds else 0.0
        meshes = []
        for size in self._sizes:
            collectives = self._priced(size)
            moving = sum(one["seconds"] for one in collectives)
            seconds = step_seconds - removed + moving
            batch_size = self._pairs_each * size
            meshes.append(
                {
                    "devices": size,
                    "batch_size": batch_size,
                    "step_seconds": seconds,
                    "samples_per_second": batch_size / seconds,
                    "collective_seconds": moving,
                    "sources": sorted({one["source"] for one in collectives}),
                    "collectives": collectives,
                }
            )
        return {
            "measured_step_seconds": step_seconds,
            "local_seconds": step_seconds - removed,
            "origins": sorted({curve.origin for curve in self._profile.curves} - {""}),
            "meshes": meshes,
        }

    def _seconds(self, devices: int) -> float | None:
        with contextlib.suppress(InputError):
            return sum((one["seconds"] for one in self._priced(devices)), 0.0)
        return None

    def _priced(self, devices: int) -> list[Results]:
        """A group fills nodes as large as any that was measured, unless it was measured in another layout."""
        curves = self._profile.curves
        priced = []
        node = min(devices, max(curve.devices_per_node for curve in curves))
        for one in transfers(self._options, self._pairs_each, devices):
            layouts = (c.devices_per_node for c in curves if (c.op, c.devices) == (one.op, devices))
            time = self._profile.predict(
                one.op,
                one.nbytes,
                devices=devices,
                devices_per_node=max(layouts, default=node),
                analytical=self._analytical,
            )
            priced.append({**one._asdict(), "seconds": time.seconds, "source": time.source})
        return priced


def scaling_of(flags: TrainFlags) -> Scaling | None:
    """None unless the flags ask for a prediction."""
    network = network_of(flags)
    sizes = flags.predict_devices
    if flags.collectives is None:
        if network or sizes is not None:
            raise InputError("--predict_devices and the links are for a prediction. Give --collectives too.")
        return None
    if not flags.collectives:
        raise InputError("--collectives is empty. Give a profile, or leave the flag out.")
    if sizes is not None and not re.fullmatch(r"( *[0-9]{1,7} *(,(?!\Z)|\Z))+", sizes):
        raise InputError(
            f"--predict_devices is {sizes!r}. Give whole numbers joined by commas, such as 16,64."
        )
    asked = [int(size) for size in sizes.split(",")] if sizes else []
    return Scaling(flags, flags.devices or 1, profile_without_flags(flags.collectives), network, asked)
