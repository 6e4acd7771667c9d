"""The one list of jobs."""

import pkgutil

from jaxfront._run._job import Jobs

# FOLDER:CLASS, for the class in that folder's `_job.py`, in the order of `jaxfront --help`.
_LISTED = (
    "train:Train",
    "cluster:Cluster",
    "replay:Replay",
    "collective:Measure",
    "collective:Fit",
    "collective:Predict",
    "mfu:Mfu",
    "plan:Plan",
    "generate:Generate",
)

_LOADED = [pkgutil.resolve_name(f"{__package__}.{line.replace(':', '._job:')}")() for line in _LISTED]
JOBS: Jobs = {job.name: job for job in _LOADED}
assert len(JOBS) == len(_LOADED), "Two jobs have one name."
