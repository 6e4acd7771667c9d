"""Compares models of a collective's time on held-out sizes, and times predictions.

    python -m experiments.collectives [--dtype=half] [--generated] [--speed] [SET ...]

A SET is a file, a folder of files, or several with commas between them, and gets one table. A curve is one
file's (operation, devices, devices per node). Interpolation holds out every fifth size but never the last.
Extrapolation fits the sizes up to an eighth of the largest and predicts the rest. A log that names no
operation takes it from the end of its file's name.

A cell is the median over curves of the mean absolute error in percent. Each generated row is 100 sweeps in
powers of two, with 3% noise unless it says otherwise. --speed predicts 2 M payloads in random order, with
their sources and bands.
"""

import functools
import pathlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from absl import app, flags

from experiments.turns import seconds_in_turns
from jaxfront import cost
from jaxfront._io.tabular._columns import name_key

Points = tuple[np.ndarray, np.ndarray]
Model = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def profile_of(nbytes: np.ndarray, seconds: np.ndarray) -> cost.Profile:
    return cost.fit_profile(
        cost.Measurement("all_reduce", size, 8, 8, taken) for size, taken in zip(nbytes, seconds, strict=True)
    )


def ours(nbytes: np.ndarray, seconds: np.ndarray, asked: np.ndarray) -> np.ndarray:
    return profile_of(nbytes, seconds).predict("all_reduce", asked, devices=8).seconds


def _forest(nbytes: np.ndarray, seconds: np.ndarray, asked: np.ndarray) -> np.ndarray:
    from sklearn.ensemble import RandomForestRegressor

    return RandomForestRegressor(50, random_state=0).fit(nbytes[:, None], seconds).predict(asked[:, None])


def constant_bandwidth(nbytes: np.ndarray, seconds: np.ndarray, asked: np.ndarray) -> np.ndarray:
    return np.interp(asked, nbytes, seconds) * np.maximum(1, asked / nbytes[-1])


def theil_sen(nbytes: np.ndarray, seconds: np.ndarray, asked: np.ndarray) -> np.ndarray:
    from scipy import optimize, stats

    fitted = np.exp(optimize.isotonic_regression(np.log(seconds)).x)
    top = nbytes >= min(nbytes[-1] / 4, nbytes[-2])
    slope = max(0, stats.theilslopes(seconds[top], nbytes[top]).slope)
    return np.interp(asked, nbytes, fitted) + slope * np.maximum(0, asked - nbytes[-1])


_MODELS: dict[str, Model] = {
    "Random forest": _forest,
    "Linear, then constant bandwidth": constant_bandwidth,
    "Monotone, then Theil-Sen": theil_sen,
    "jaxfront": ours,
}


def every_fifth(nbytes: np.ndarray) -> np.ndarray:
    return (np.arange(len(nbytes)) % 5 == 4) & (nbytes < nbytes[-1])


def top_sizes(nbytes: np.ndarray) -> np.ndarray:
    return nbytes > nbytes[-1] / 8


class Split(NamedTuple):
    nbytes: np.ndarray
    seconds: np.ndarray
    asked: np.ndarray
    truth: np.ndarray


def splits(curves: list[Points], held_out: Callable[[np.ndarray], np.ndarray]) -> Iterator[Split]:
    for nbytes, seconds in curves:
        held = held_out(nbytes)
        if held.any() and np.count_nonzero(~held) > 1:
            yield Split(nbytes[~held], seconds[~held], nbytes[held], seconds[held])


def errors(model: Model, cases: Iterator[Split]) -> list[float]:
    """Each curve's mean absolute percentage error."""
    return [100 * np.mean(np.abs(model(*case[:3]) / case.truth - 1)) for case in cases]


def _coverage(cases: Iterator[Split]) -> list[float]:
    """The percentage of each curve's held-out points that lie in the band of a fit to the others."""
    answers = ((profile_of(*c[:2]).predict("all_reduce", c.asked, devices=8), c.truth) for c in cases)
    return [100 * np.mean((p.low <= truth) & (truth <= p.high)) for p, truth in answers if p.low is not None]


def read_curves(paths: str, dtype: str | None = None) -> list[Points]:
    """`dtype` picks the rows of a file that has several types."""
    curves = []
    for path in map(pathlib.Path, paths.split(",")):
        found = [
            p for p in sorted(path.rglob("*")) if p.suffix in (".csv", ".parquet", ".log", ".txt", ".out")
        ]
        for file in found if path.is_dir() else [path]:
            op = next((op for op in cost.OPS if name_key(file.stem).endswith(name_key(op))), None)
            rows = cost.read_measurements(file, op=op)
            if dtype and len({row.dtype for row in rows}) > 1:
                rows = [row for row in rows if row.dtype == dtype]
            curves += [
                (np.array(c.nbytes, float), np.array(c.seconds)) for c in cost.fit_profile(rows).curves
            ]
    return curves


class Family(NamedTuple):
    """Sweeps in powers of two, like multi-node logs. `slowed` is the share that takes 1.2 to 2.5x."""

    noise: float
    slowed: float = 0.0
    switches_algorithm: bool = False
    hits_a_cap: bool = False
    points: int | None = None


FAMILIES = {
    "1% noise": Family(0.01),
    "7% noise": Family(0.07),
    "3% noise, an eighth slowed": Family(0.03, 0.125),
    "3% noise, a change of algorithm": Family(0.03, 0.03, switches_algorithm=True),
    "3% noise, bandwidth hits a cap": Family(0.03, 0.05, hits_a_cap=True),
    "3% noise, six sizes": Family(0.03, 0.03, points=6),
}


def generated_curves(family: Family, count: int) -> list[Points]:
    random = np.random.default_rng(6)
    curves = []
    for _ in range(count):
        nbytes = 2.0 ** np.arange(random.choice([3, 10, 20]), random.choice([33, 34, 35]))
        latency = 10 ** random.uniform(-4.5, -3.2)
        moving = nbytes / 10 ** random.uniform(10.3, 11.3)
        knee = 2 ** random.uniform(26, 31)
        if family.hits_a_cap:
            moving *= np.maximum(1, (knee / nbytes) ** random.uniform(0.2, 0.5))
        else:
            moving += random.random() * np.sqrt(latency * moving / (1 + moving / latency / 30))
        if family.switches_algorithm:
            moving[nbytes < knee] *= random.uniform(1.1, 1.8)
        slowdown = np.where(
            random.random(len(nbytes)) < family.slowed, random.uniform(1.2, 2.5, len(nbytes)), 1
        )
        seconds = (latency + moving) * slowdown * random.lognormal(0, family.noise, len(nbytes))
        curves.append((nbytes[-(family.points or 0) :], seconds[-(family.points or 0) :]))
    return curves


def _table(title: str, curves: list[Points], models: dict[str, Model]) -> None:
    print(f"\n{title}: {len(curves)} curves; median (mean) error, %\n{'':32} interpolation  extrapolation")
    for name, model in models.items():
        found = [errors(model, splits(curves, held_out)) for held_out in (every_fifth, top_sizes)]
        cells = [f"{np.median(one):.2f} ({np.mean(one):.1f})" if one else "-" for one in found]
        print(f"{name:<32}{cells[0]:>14} {cells[1]:>14}")
    found = [_coverage(splits(curves, held_out)) for held_out in (every_fifth, top_sizes)]
    print(f"{'Held-out points in its band, %':<31}", *(f"{np.mean(one or np.nan):14.0f}" for one in found))


def _speed() -> None:
    asked = 2 ** np.random.default_rng(0).uniform(0, 36, 2_000_000)
    print("\nMillions of payloads a second, in random order; best of 5")
    for nbytes in (2.0 ** np.arange(3, 34), np.linspace(2048, 2**29, 2248).round()):
        seconds = 2e-5 + nbytes / 1e11
        predict = functools.partial(profile_of(nbytes, seconds).predict, "all_reduce", asked, devices=8)
        best = seconds_in_turns([predict, functools.partial(np.interp, asked, nbytes, seconds)], 5).min(0)
        rate, peer = len(asked) / best / 1e6
        print(
            f"{len(nbytes):>5} points: {rate:.1f} with source and band; numpy.interp {peer:.1f}, times alone"
        )


def main(arguments: list[str]) -> None:
    options = flags.FLAGS
    if not (arguments[1:] or options.generated or options.speed):
        raise app.UsageError("Give files, --generated or --speed.")
    for paths in arguments[1:]:
        _table(paths, read_curves(paths, options.dtype), _MODELS)
    for name, family in FAMILIES.items() if options.generated else ():
        _table(name, generated_curves(family, 100), {k: v for k, v in _MODELS.items() if v is not _forest})
    if options.speed:
        _speed()


if __name__ == "__main__":
    flags.DEFINE_string("dtype", None, "Of a file with several types, keep only this one.")
    flags.DEFINE_bool("generated", False, "Also compare on generated sweeps.")
    flags.DEFINE_bool("speed", False, "Also time predictions.")
    app.run(main)
