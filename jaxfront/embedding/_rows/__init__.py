"""A row's values: what they start as, and how the optimizer changes them.

`_optimizer` lays an optax optimizer's state out in a record and runs its step, once `_probe` has shown that
it works row by row. `fused` compiles that step for the CPU.
"""

__all__: list[str] = []
