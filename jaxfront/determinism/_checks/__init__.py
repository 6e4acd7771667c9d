"""Checks that a function is batch-invariant or repeatable, and names the operation at fault.

`_invariance` runs a function's rows in batches of several sizes and orders (`_batched_function`), and
compares each row with what it gives alone. After a failure, `_locate` searches for the operation.
`_repeatability` runs and compiles a function several times. `_self_check` applies both to the invariant ops
on the device at hand.
"""

__all__: list[str] = []
