"""Where a run's logs lie in its folder."""

import os
from pathlib import Path

_ONE_PROCESS = "fingerprints.jsonl"
_EACH_PROCESS = "fingerprints.process-{}.jsonl"


def log_name(process: int | None = None) -> str:
    """Returns the name that a `Recorder` gives its log in a folder.

    Args:
        process: the index of the process under `jax.distributed`, or None if the run has only one.
    """
    return _ONE_PROCESS if process is None else _EACH_PROCESS.format(process)


def find_logs(folder: str | os.PathLike[str]) -> list[Path]:
    """Returns the files in `folder` that are named as logs, in the order of their processes.

    That of a run of one process comes first. A folder that does not exist holds none.
    """
    one = Path(folder, _ONE_PROCESS)
    each = Path(folder).glob(_EACH_PROCESS.format("*"))
    # Shorter names first, so that process 10 follows process 9.
    ordered = sorted(each, key=lambda path: (len(path.name), path.name))
    return [one, *ordered] if one.exists() else ordered
