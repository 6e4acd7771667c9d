"""Runs a job for each combination of some flags. Each combination is a point, and has a workdir.

`_points` turns flags into points, `_index` remembers which workdir is which point's, `_stamp` tells whether a
finished point is still current, and `_sweep` runs the others and writes the table of results.
`jaxfront sweep --help` has the rules that users see.
"""

__all__: list[str] = []
