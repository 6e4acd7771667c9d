"""The parts' checks fail on small faults."""

import json

import jax
import numpy as np
import pytest

from experiments.gpu_check.report import Report
from jaxfront.embedding._cache.device._cache import DeviceCache

pytestmark = pytest.mark.usefixtures("unoptimised")


def errors_of(part, folder):
    Report(folder / "report.json", toy=True).run(f"experiments.gpu_check.parts.{part}")
    return [check.get("error") for check in json.loads((folder / "report.json").read_text())["checks"]]


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("result", "place", "fault"),
    [(0, 1, "not its candidate's in 1 of"), (1, 0, "not the least in 1 of"), (1, 3, "is wrong in 1 of")],
)
def test_one_wrong_label_or_bound_fails_the_assignment_kernel(result, place, fault, tmp_path, monkeypatch):
    def shortlist(operands, target):
        x, sizes, factors, offsets, margins = (array.astype(np.float32) for array in jax.device_get(operands))
        bounds = (x @ factors.T + offsets - sizes[:, None] * margins).T
        results = np.argsort(bounds, 0)[:3].astype(np.int32), np.sort(bounds, 0)[:4]
        results[result][place, 5] += 1
        return results

    monkeypatch.setattr("experiments.gpu_check.assignment.shortlist", shortlist)
    (error,) = errors_of("mma", tmp_path)
    assert fault in error


@pytest.mark.slow
def test_writes_lost_at_the_end_of_the_cache_fail_the_large_table(tmp_path, monkeypatch):
    write = DeviceCache.write

    def losing(cache, slots, *others):
        write(cache, np.where(slots >= len(cache._records) * 4 // 5, -1, slots), *others)

    monkeypatch.setattr(DeviceCache, "write", losing)
    with jax.numpy_dtype_promotion("standard"):
        of_the_cache, of_the_directory = errors_of("large_table", tmp_path)
    assert "the rows" in of_the_cache
    assert of_the_directory is None
