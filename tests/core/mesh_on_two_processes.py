"""Run by test_mesh.py, as two processes of two devices."""

import jax
import numpy as np
import pytest

from jaxfront._core._mesh import Shards

me = jax.process_index()
mesh = jax.make_mesh((2, 2), ("hosts", "chips"))
shards = Shards.of(mesh)
processes = shards.processes
assert (len(shards), shards.local, processes.index, processes.count) == (4, (2 * me, 2 * me + 1), me, 2)
assert Shards.of(mesh, "hosts").local == (me,)
assert int(jax.jit(lambda x: x.sum())(shards.joined([np.full(3, n, np.int32) for n in shards.local]))) == 18

with jax.set_mesh(mesh):
    (small,), (big, text) = processes.gather(*([np.arange(999) + 2**60, "é"] if me else [0.1]))
assert (small.item(), big.tolist(), text.item()) == (0.1, [2**60 + i for i in range(999)], "é")
assert processes.first(me + 5) == (5,)
words, count, anyone = processes.total(np.uint32([2**32 - 1, me + 2]), 2**60 + me, bool(me))
assert (words.dtype, words.tolist(), count, anyone) == (np.uint32, [2**32 - 2, 5], 2**61 + 1, True)

processes.agree({"k": 3})
with pytest.raises(ValueError, match="seed is 0 on process 0 and 1 on process 1"):
    processes.agree({"k": 3, "seed": me})
with pytest.raises(ValueError, match="^invalid" if me else "^On process 1: invalid"), processes.together():
    int("bad row" if me else "0")
with pytest.raises(RuntimeError if me else OSError, match="full"), processes.together():
    raise ValueError("bad row") if me else OSError("full")

# The first messages of a size compile a collective, which the two reach from different lines.
if me:
    assert processes.all_to_all([b"to 0" * 9000, b"kept"], 36_000) == [b"to 1", b"kept"]
else:
    assert processes.all_to_all([b"", b"to 1"], 36_000) == [b"", b"to 0" * 9000]
