"""Runs `collective measure` on simulated devices, and then checks the programs that it timed."""

import sys

import jax
import numpy as np
from jax.sharding import Mesh

from jaxfront.cli._main import main
from jaxfront.cost._collectives._measure import repeated

jax.config.update("jax_disable_most_optimizations", True)
assert main(["collective", "measure", "--simulated_devices=4", *sys.argv[1:]]) == 0

x = np.arange(16, dtype=np.float32).reshape(4, 4)
WANTED = {
    "all_reduce": ("all-reduce", np.tile(x.sum(0), 4)),
    "all_gather": ("all-gather", np.tile(x.ravel(), 4)),
    "reduce_scatter": ("reduce-scatter", x.sum(0)),
    "all_to_all": ("all-to-all", x.T),
    "broadcast": ("all-reduce", np.tile(x[0], 4)),
    "reduce": ("all-reduce", np.vstack([x.sum(0), x[1:]])),
    "send_recv": ("collective-permute", np.roll(x, 1, axis=0)),
}
for op, (instruction, result) in WANTED.items():
    arguments = x.ravel(), np.int32(0)
    program = repeated(op, Mesh(np.array(jax.devices()), ("devices",))).lower(*arguments).compile()
    np.testing.assert_array_equal(program(*arguments), result.ravel())
    calls = [line for line in program.as_text().splitlines() if f" {instruction}(" in line]
    assert ["while/body" in line for line in calls].count(True) == 1, (op, calls)
