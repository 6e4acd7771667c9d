"""Runs a job for each combination of some flags. Each combination is a point, and has a workdir.

`_points` turns flags into points, `_index` remembers which workdir is which point's, `_stamp` tells whether a
finished point is still current, and `_sweep` runs the others and writes the table of results.

- Flags are checked for all points first. Files, devices and models are opened only when their point runs.
- Several flagfiles are layers, and not points: a later one replaces an earlier one's values.
- A workdir is named for its swept flags, so that `--k=256,256` gives `k=256_256`.
- A flag that is not swept may change between two sweeps if its role is INPUT, LENGTH or TUNING, and the table
  then has a column for it.
- A job that `has_unseen_input` is started on every sweep, and judges its stored results itself.
- One sweep at a time has a folder. If it alone gets SIGKILL, its running point goes on to its end.
"""

__all__: list[str] = []
