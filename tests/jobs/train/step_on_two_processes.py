"""Run by test_step.py in two processes of two devices each."""

import re
import sys

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxfront import determinism, embedding
from jaxfront._core._mesh import Processes
from jaxfront._jobs.train._options import TrainOptions
from jaxfront._jobs.train._sharding import MeshLayout
from jaxfront._jobs.train._step import Step
from jaxfront._jobs.train._trainer import example_ids
from jaxfront._jobs.train.analysis._scaling import transfers
from jaxfront._jobs.train.input._pairs import Example
from jaxfront._run.launch._launch import AXIS
from tests import unoptimised

unoptimised.for_this_process()  # Floats are compared with a tolerance, and digests are integer arithmetic.
mesh, processes = Mesh(np.array(jax.devices()), (AXIS,)), Processes(jax.process_index(), 2)
random = np.random.default_rng(0)


def stepped(options, example, dense, layout):
    """The new dense model, the loss, the updated rows and the compiled step."""
    table = embedding.Table(options.dim, cache_rows=1024, optimizer=optax.sgd(1.0), mesh=layout and mesh)
    if layout:
        batch, dense = table.lookup(layout.ids(example), mask=layout.mask(example)), layout.replicate(dense)
    else:
        batch = table.lookup(example_ids(example))
    program = jax.jit(Step(options, layout)).lower(dense, batch, example).compile()
    dense, grads, prints = program(dense, batch, example)
    table.update(batch, grads)
    return (jax.device_get(dense), prints.sum("loss"), table.read(example_ids(example)), len(table)), program


for pairs, negatives in (37, 3), (48, 20):
    options = TrainOptions(dim=8, batch_size=pairs, negatives=negatives)
    users, items = random.integers(1, 30, size=pairs), random.integers(1, 30, size=pairs + negatives)
    example = Example(users, items, *(-random.random(n, np.float32) for n in (len(items), negatives)))
    dense = jax.tree.map(
        lambda x: x + random.random(x.shape, np.float32), jax.device_get(Step(options).initial())
    )
    alone, _ = stepped(options, example, dense, None)
    together, program = stepped(options, example, dense, MeshLayout(mesh, processes, pairs, negatives))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6), alone, together)

# The prediction prices what the step moves, and the logits stay on their devices.
moved = dict.fromkeys(("all_to_all", "all_gather", "all_reduce"), 0)
for shapes, op in re.findall(r"= (.*?) (all-[\w-]+|collective-\w+|reduce-scatter)\(", program.as_text()):
    sizes = [np.prod(list(map(int, re.findall(r"\d+", s)))) for s in re.findall(r"\[([\d,]*)\]", shapes)]
    moved[op.replace("-", "_")] += 4 * sum(sizes)
for one in transfers(options, pairs // 4, 4):
    moved[one.op] -= one.nbytes * (one.what != "ids")  # Those travel before the step.
assert moved["all_to_all"] == moved["all_gather"] == 0, moved
assert 0 <= moved["all_reduce"] <= 4 * negatives + 64, moved  # Partial sums, the loss and the fingerprints.

# Arrays that span the processes have the records of the whole.
whole = random.normal(size=(8, 12)).astype(np.float32)
with (
    determinism.Recorder(f"{sys.argv[1]}/sharded/") as log,
    determinism.Recorder(f"{sys.argv[1]}/whole/") as expected,
):
    for spec in PartitionSpec(AXIS), PartitionSpec(None, AXIS):
        x = jax.make_array_from_callback(whole.shape, NamedSharding(mesh, spec), whole.__getitem__)
        assert determinism.digest({"x": x}).tolist() == determinism.digest({"x": whole}).tolist()
        program = jax.jit(lambda x: (determinism.fingerprint(x), determinism.summary(x))).lower(x).compile()
        assert spec[0] is None or "all-gather" not in program.as_text()
        for form in x, *program(x):
            log.record(0, form)
            expected.record(0, whole)
