"""A run's folder, whose files docs/formats.md describes.

A run is written in an order that survives a kill at any moment: `flags.txt`, then `environment.json`, which
makes the folder a workdir, then logs and checkpoints, and last `results.json`, which exists only while the
run is finished. `_workdir` reads a folder, `_claim` decides whether a run may start or resume in it, and
`_migration` is the one module that knows earlier releases' folders, and so the only one to name jobs.
"""

__all__: list[str] = []
