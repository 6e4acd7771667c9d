"""Fits a curve of time against payload to one group's points. One model serves every file, with no settings.

A curve is a chain of straight lines, whose corners are its `Knots`:

- At measured sizes, the times are made to rise, by isotonic regression with absolute error (`_shape`). Times
  that already rise are kept exactly. Where they fall, the fit leans to the faster points.
- Below the smallest size runs the line through the first three octaves, down to size 0 (`_shape`).
- Above the largest, a robust Bayesian fit to the top three octaves says how the curve goes on (`_tail`).
- The error band comes from held-out points (`_curve`).

`_predictor` evaluates the lines. All of it is arrays in, arrays out.
"""

__all__: list[str] = []
