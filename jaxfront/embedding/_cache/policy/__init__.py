"""Eviction policy: which rows deserve the cache. A new policy, or knowledge of coming batches, belongs here.

A policy is a way to give keys 32-bit scores. The rest of the table only stores and compares them: a miss
takes the slot of its bucket with the least score, and the host spills its least to the disk. A key that
leaves the cache keeps its score in the index. Scores steer only where rows live, never a result.

- `_policy` is what a shard talks to. It sees every training batch, and keeps the time.
- `_scores` says what a use does to a score, in Numba. `_jax_scores` gives the same bits on a device.
- `_shadow` adapts the half-life of "decay".
"""

__all__: list[str] = []
