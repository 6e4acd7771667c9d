"""The monitor against a simulated clock, and a simulated device that works through a queue."""

import functools
import math
import subprocess
import sys

import flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxfront import InputError
from jaxfront.cost import Monitor, count_flops
from jaxfront.cost._mfu.monitor import _signatures, _stopwatch
from jaxfront.cost._mfu.peaks._table import BY_KIND

pytestmark = pytest.mark.filterwarnings("error")

ROW = 2 * 4 * 4  # The FLOPs of one row of `x @ w`.
W, X = np.eye(4, dtype="float32"), np.ones((8, 4), "float32")
product = jax.jit(lambda w, x: x @ w)


class Machine:
    """Calls return at once, and a row takes the device 1/8 s. Compiling takes the host 100 s."""

    def __init__(self):
        self.now = self.idle_at = 0.0
        self.waits = self._rows = 0
        self._compilations = _stopwatch._compilations()
        self._compiled = self._compilations.count

    def clock(self):
        self.now += 100 * (self._compilations.count - self._compiled)
        self._compiled = self._compilations.count
        return self.now

    def dispatch(self):
        self.idle_at = max(self.clock(), self.idle_at) + self._rows / 8
        self._rows = 0

    def wait(self, result=None):
        self.waits += 1
        self.now = max(self.clock(), self.idle_at)

    def monitor(self, fn=product, **options):
        defaults = {"available_flops": 16 * ROW, "using_sparse_model": False, "clock": self.clock}
        self.step = Monitor(fn, **defaults | options)
        after_step = self.step._stopwatch.after_step
        self.step._stopwatch.after_step = lambda *args, **kwargs: (
            self.dispatch() or after_step(*args, **kwargs)
        )
        return self.step

    def run(self, steps, *args, gap=0.0, blocking=False, **kwargs):
        args = args or (W, X)
        for _ in range(steps):
            self._rows = len(args[1])
            result = self.step(*args, **kwargs)
            self.now = (max(self.now, self.idle_at) if blocking else self.now) + gap
        return result


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(_stopwatch, "_wait", machine.wait)
    return machine


@pytest.fixture
def traces(monkeypatch):
    """The calls of the counter that succeeded."""
    counts, count_call = [], _signatures.count_call
    monkeypatch.setattr(
        _signatures, "count_call", lambda *args: counts.append(count_call(*args)) or counts[-1]
    )
    return counts


@pytest.mark.parametrize("fn", [product, lambda w, x: x @ w], ids=["jitted", "eager"])
def test_rates_are_the_device_s_and_leave_out_compilation(machine, traces, fn):
    step = machine.monitor(fn, samples=lambda w, x: len(x), lengths=32)
    assert "device/mfu" not in step.compute()
    np.testing.assert_array_equal(machine.run(11), X)
    rates = {"batches_per_sec": 1, "samples_per_sec": 8, "items_per_sec": 32, "flops_per_sec": 8 * ROW}
    assert step.compute() == {
        **{"time": 10, "batches": 11, "untimed_batches": 1, "samples": 88, "lengths": 352, "device/mfu": 0.5},
        "pause_time": 0,
        **rates,
        **{f"device/{name}": rate for name, rate in rates.items()},
    }
    assert [count.matmul for count in traces] == [step.count.matmul] == [8 * ROW]


def test_the_device_is_rarely_waited_for_and_never_left_idle(machine):
    step = machine.monitor()
    machine.run(1)
    machine.run(200, gap=0.75)  # Loading a batch hides behind the step before it.
    assert step.compute()["device/mfu"] == 0.5
    assert machine.waits <= 10


def test_changing_shapes_are_each_counted_once(machine, traces):
    step = machine.monitor(jax.jit(lambda w, x: x @ w), samples=lambda w, x: jnp.asarray(np.int32(len(x))))
    for rows in [8, 8, 8, 2, 8, 2, 2, 5, 5, 8]:
        machine.run(1, W, X[:rows])
    metrics = step.compute()
    assert (metrics["device/mfu"], metrics["samples_per_sec"], metrics["samples"]) == (0.5, 8, 56)
    assert (metrics["untimed_batches"], len(traces)) == (3, 3)


@pytest.mark.parametrize(
    "wrap", [functools.partial(jax.jit, static_argnames=("depth", "twice")), lambda fn: fn]
)
def test_static_arguments_make_a_signature_and_a_step_counter_does_not(machine, wrap):
    def model(w, x, number, depth, twice):
        return functools.reduce(lambda x, _: x @ w, range(depth * (1 + twice)), x) * number

    step, products = machine.monitor(wrap(model)), []
    for number, (depth, twice) in enumerate([(1, False), (3, False), (1, True)] * 3):
        machine.run(1, W, X, number, depth, twice=twice)
        products.append(step.count.matmul // (8 * ROW))
    assert products == [1, 3, 2] * 3
    assert (step.compute()["untimed_batches"], step.compute()["device/mfu"]) == (3, 1)


def test_a_number_that_bounds_a_loop_is_static(machine):
    def body(_, x):
        return x @ W

    step = machine.monitor(
        lambda w, x, scale, times: jax.lax.fori_loop(0, times, body, x * scale), available_flops=1e9
    )
    for scale, times in enumerate([2, 3, 2, 3]):
        machine.run(1, W, X, float(scale), times)
        assert step.count.matmul == times * 8 * ROW
    assert step.compute()["untimed_batches"] == 2


def test_a_sample_count_may_be_a_donated_argument(machine):
    fn = jax.jit(lambda w, x, rows: (x @ w, rows + 1), donate_argnums=2)
    step = machine.monitor(fn, samples=lambda w, x, rows: rows)
    for rows in (5, 6, 7):
        machine.run(1, W, X, jnp.asarray(np.int32(rows)))
    assert step.compute()["samples"] == 18


def test_a_compilation_that_the_shapes_do_not_show_is_left_out(machine):
    fn = jax.jit(lambda w, x: x @ w)
    step = machine.monitor(fn)
    machine.run(9)
    fn.clear_cache()
    machine.run(9)
    assert step.compute()["device/mfu"] == 0.5
    assert 2 <= step.compute()["untimed_batches"] < 6


def test_a_marked_pause_loses_no_step(machine):
    step = machine.monitor()
    machine.run(6)
    with step.paused():
        machine.run(2, gap=0.5, blocking=True)
        assert step.compute()["time"] == 5
    machine.run(6)
    metrics = step.compute()
    assert (metrics["batches"], metrics["time"], metrics["device/mfu"]) == (12, 11, 0.5)


@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize(("pause_seconds", "is_left_out"), [(1, True), (math.inf, False)])
def test_a_long_gap_is_taken_for_a_pause_on_request(machine, pause_seconds, is_left_out, reads):
    step = machine.monitor(pause_seconds=pause_seconds)
    for _ in range(4):
        machine.run(5)
        if reads:
            step.compute()
        machine.now += 30
    machine.run(1)
    assert (step.compute()["device/mfu"] == 0.5) == is_left_out


@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize(("gap", "mfu"), [(0, 0.5), (1, 0.25), (9, 0.05)])
def test_a_loop_that_waits_for_its_loss_or_its_loader_is_not_pausing(machine, gap, mfu, reads):
    step = machine.monitor(window_size=4, pause_seconds=0.5)
    for _ in range(20):
        machine.run(1, blocking=True)
        if reads:
            step.compute()
        machine.now += gap
    machine.run(1, blocking=True, gap=0 if reads else gap)
    assert step.compute()["device/mfu"] == pytest.approx(mfu)
    assert step.compute()["untimed_batches"] <= 3


@pytest.mark.parametrize("steps", [5, 60, 110])
def test_a_pause_is_found_wherever_in_a_lap_it_falls(machine, steps):
    step = machine.monitor(pause_seconds=1)
    machine.run(steps, blocking=True)
    machine.now += 10
    machine.run(3, blocking=True)
    assert (step.compute()["device/mfu"], step.compute()["pause_time"]) == (0.5, 10)


def test_reading_a_loss_behind_a_long_queue_is_no_pause(machine):
    step = machine.monitor(pause_seconds=1)
    for _ in range(4):
        machine.run(39)
        machine.run(1, blocking=True)
    metrics = step.compute()
    assert (metrics["device/mfu"], metrics["untimed_batches"], metrics["pause_time"]) == (0.5, 1, 0)


def evaluation(machine):
    with machine.step.paused():
        machine.now += 1000


BESIDE_A_STALL = {
    "nothing": lambda machine: None,
    "a log line": lambda machine: machine.step.compute(),
    "an evaluation": evaluation,
    "a short batch": lambda machine: machine.run(1, W, X[: 1 + int(machine.now) % 7], blocking=True),
}


@pytest.mark.parametrize("before", BESIDE_A_STALL)
@pytest.mark.parametrize("after", BESIDE_A_STALL)
def test_a_loader_s_stall_counts_whatever_happens_beside_it(machine, before, after):
    step = machine.monitor()
    machine.run(9, blocking=True)
    BESIDE_A_STALL[before](machine)
    machine.now += 22
    BESIDE_A_STALL[after](machine)
    machine.run(3, blocking=True)
    metrics = step.compute()
    assert (metrics["time"], metrics["batches_per_sec"], metrics["pause_time"]) == (33, 1 / 3, 0)


def test_what_the_loader_compiles_counts(machine):
    step = machine.monitor()
    machine.run(6, blocking=True)
    machine._compilations.count += 1
    machine.run(5, blocking=True)
    assert step.compute()["time"] == 110


def test_a_step_that_keeps_compiling_pays_for_it(machine):
    def compiling(w, x):
        machine._compilations.count += next(calls) % 2 == 0
        return product(w, x)

    product(W, X)
    machine.clock()
    calls = iter(range(21))
    step = machine.monitor(compiling, flops=8 * ROW)
    machine.run(21, blocking=True)
    with pytest.warns(UserWarning, match="keeps being traced or compiled"):
        metrics = step.compute()
    assert (metrics["time"], metrics["untimed_batches"]) == (20 + 10 * 100, 1)
    assert metrics["batches_per_sec"] == 20 / 1020


def test_a_batch_may_hold_text(machine):
    step = machine.monitor(lambda w, x, names: product(w, x))
    machine.run(3, W, X, np.array(["a"] * 8))
    assert step.compute()["device/mfu"] == 0.5


def test_old_steps_leave_the_window(machine):
    step = machine.monitor(window_size=4)
    machine.run(10, gap=1, blocking=True)
    machine.run(8)
    assert step.compute()["device/mfu"] == 0.5
    step.reset()
    assert step.compute() == {"time": 0, "batches": 0, "untimed_batches": 0, "pause_time": 0}


def test_a_step_that_raises_takes_time_and_does_no_work(machine):
    step = machine.monitor()
    machine.run(3)
    with pytest.raises(TypeError, match="dot_general"):
        step(W, X[:, :3])
    machine.now += 0.5
    machine.run(3)
    assert (step.compute()["batches"], step.compute()["time"]) == (6, 5.5)


def test_the_throughput_options_are_passed_on(machine):
    sparse = {"using_sparse_model": True, "sparse_cuda_acceleration_factor": 4}
    step = machine.monitor(world_size=2, separator="|", samples=8, **sparse)
    machine.run(3)
    metrics = step.compute()
    assert (metrics["device|mfu"], metrics["device|samples_per_sec"], metrics["samples_per_sec"]) == (
        1 / 16,
        4,
        8,
    )
    with pytest.warns(UserWarning, match="MFU assumes dense"):
        step = machine.monitor(using_sparse_model=None)
    machine.run(3)
    assert step.compute()["device/mfu"] == 0.5


def mixed(w, x):
    return (x @ w).astype("bfloat16") @ w.astype("bfloat16")


@pytest.mark.parametrize(
    ("fn", "options", "teraflops"),
    [
        (product, {}, 156),
        (product, {"flops": 5}, 156),
        (product, {"dtype": "bf16"}, 312),
        (lambda w, x: jnp.dot(x, w, precision="highest"), {}, 19.5),
        (jax.jit(mixed), {}, 2 / (1 / 156 + 1 / 312)),
    ],
)
def test_the_peak_is_that_of_the_products_types(machine, monkeypatch, fn, options, teraflops):
    monkeypatch.setitem(BY_KIND, "cpu", BY_KIND["NVIDIA A100-SXM4-80GB"])
    step = machine.monitor(fn, available_flops=None, using_sparse_model=None, **options)
    machine.run(3)
    with pytest.warns(UserWarning, match="MFU assumes dense"):
        step.compute()
    metrics = step.compute()
    assert metrics["flops_per_sec"] / metrics["device/mfu"] == pytest.approx(teraflops * 1e12)


@pytest.mark.parametrize(("dtype", "teraflops"), [("bfloat16", 624), ("float32", 19.5)])
def test_sparsity_raises_only_a_peak_that_has_it(machine, monkeypatch, dtype, teraflops):
    monkeypatch.setitem(BY_KIND, "cpu", BY_KIND["NVIDIA A100-SXM4-80GB"])
    step = machine.monitor(available_flops=None, using_sparse_model=True, dtype=dtype)
    machine.run(2)
    assert step.available_flops == pytest.approx(teraflops * 1e12)


@pytest.mark.parametrize(
    ("fn", "options", "warning", "known"),
    [
        (product, {"available_flops": None}, r"no MFU.*'cpu'.*measure_peak", {"flops_per_sec"}),
        (product, {"available_flops": 989.5e-12}, "exceed the peak", {"flops_per_sec"}),
        (lambda w, x: float((x @ w)[0, 0]), {}, "FLOPs are not known.*Concretization", set()),
        (lambda w, x: product(w, x), {"flops": 5, "available_flops": None}, "dtype=", {"flops_per_sec"}),
        (jax.jit(lambda w, x: jnp.fft.fft(x @ w)), {}, f"fft cannot.* has {8 * ROW}", set()),
        (jax.jit(lambda w, x: jax.lax.cond(x[0, 0] > 0, lambda: x, lambda: x @ w)), {}, "branch", set()),
    ],
)
def test_what_is_not_known_is_said_once_and_not_guessed(machine, fn, options, warning, known):
    step = machine.monitor(fn, **options)
    machine.run(3)
    with pytest.warns(UserWarning, match=warning) as caught:
        step.compute()
    assert [each.filename for each in caught] == [__file__]
    assert step.compute().keys() & {"batches_per_sec", "flops_per_sec", "device/mfu"} == {
        "batches_per_sec",
        *known,
    }


def test_a_monitor_under_a_trace_says_why_it_times_nothing(machine):
    step = machine.monitor()
    assert jax.eval_shape(step, W, X).shape == X.shape
    with pytest.warns(UserWarning, match="outermost"):
        assert step.compute()["batches"] == 0


class Trainer:
    def __init__(self):
        self.x, self.steps, self.history = X, 0, {"loss": []}

    def step(self, w, x):
        self.x, self.steps = product(w, self.x), self.steps + 1
        self.history["loss"].append(self.x)
        return float(self.x[0, 0])


def test_a_step_that_stores_its_results_is_refused_unharmed_unless_its_flops_are_given(machine):
    trainer, state = Trainer(), X

    def closure(w, x):
        nonlocal state
        state = product(w, state)

    for fn in (trainer.step, closure, functools.partial(Trainer.step, trainer)):
        with pytest.raises(InputError, match="stores its results"):
            machine.monitor(fn)(W, X)
        assert (trainer.x is X, state is X, trainer.steps, trainer.history) == (True, True, 0, {"loss": []})
    step = machine.monitor(trainer.step, flops=8 * ROW)
    machine.run(4)
    assert (step.compute()["device/mfu"], trainer.steps) == (0.5, 4)


def test_an_nnx_model_is_counted_as_an_argument_and_left_alone_in_a_closure(machine):
    model = nnx.Dict(w=nnx.Param(W), calls=nnx.Variable(np.int32(0)))

    @nnx.jit
    def forward(model, x):
        model.calls[...] += 1
        return x @ model.w[...]

    step = machine.monitor(forward)
    machine.run(3, model, X)
    assert step.compute()["device/mfu"] == 0.5
    step = machine.monitor(lambda w, x: forward(model, x))
    machine.run(3)
    with pytest.warns(UserWarning, match="NNX"):
        assert step.compute()["batches_per_sec"] == 1
    assert model.calls[...] == 6


def test_counting_a_closure_over_an_nnx_model_leaves_the_model_whole():
    model = nnx.Dict(layers=nnx.List([nnx.Dict(w=nnx.Param(W))]))

    def forward(model, x):
        return x @ model.layers[0].w[...]

    with pytest.raises(flax.errors.TraceContextError, match="make that object an argument"):
        count_flops(lambda x: nnx.jit(forward)(model, x), X)
    assert count_flops(lambda x: forward(model, x), X).matmul == 8 * ROW
    np.testing.assert_array_equal(nnx.jit(forward)(model, X), X)


def test_a_monitor_decorates_a_method():
    class Model:
        @Monitor
        def forward(self, x):
            return product(W, x)

    model = Model()
    np.testing.assert_array_equal(model.forward(X), X)
    assert model.forward.count.matmul == 8 * ROW


def test_with_given_flops_the_arguments_may_be_anything(machine):
    step = machine.monitor(lambda w, x, batch: product(w, x), flops=lambda w, x, batch: len(x) * ROW)
    for _ in range(4):
        machine.run(1, W, X, object())
    assert (step.compute()["device/mfu"], step.compute()["untimed_batches"]) == (0.5, 1)


def test_donated_and_deleted_arrays_are_no_obstacle(monkeypatch):
    waited, block = [], type(jnp.zeros(())).block_until_ready
    monkeypatch.setattr(type(jnp.zeros(())), "block_until_ready", lambda self: waited.append(block(self)))
    double = jax.jit(lambda x: x @ (2 * W), donate_argnums=0)
    step, x = Monitor(double, available_flops=1e15, using_sparse_model=False, sync_every=2), jnp.array(X)
    for _ in range(5):
        previous, x = x, step(x)
        assert previous.is_deleted()
    step.compute()
    assert waited[-1] is x
    x = double(step(x))
    assert step.compute()["batches"] == 6
    assert any(array is x for array in waited)
    np.testing.assert_array_equal(x, 128 * X)


SHARDED = """
import itertools, jax, numpy as np
from jaxfront import cost
jax.config.update("jax_num_cpu_devices", 8)
mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("data",))
x = jax.device_put(np.ones((8, 4), "float32"), jax.NamedSharding(mesh, jax.P("data")))
step = cost.Monitor(
    jax.jit(lambda x: x @ np.eye(4, dtype="float32"), donate_argnums=0),
    samples=8, available_flops=1e3, using_sparse_model=False, clock=itertools.count(step=0.125).__next__,
)
for _ in range(5):
    x = step(x)
metrics = step.compute()
assert (step.world_size, step.count.matmul, metrics["samples"]) == (4, 256, 10)
assert np.isclose(metrics["device/mfu"], 64 * 4 / metrics["time"] / 1e3), metrics
"""


def test_a_sharded_step_is_shared_among_the_devices_that_it_uses():
    outcome = subprocess.run([sys.executable, "-c", SHARDED], capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stderr


@pytest.mark.parametrize(
    "options",
    [
        {"step_fn": 1},
        {"samples": -1},
        {"flops": "many"},
        {"sync_every": 0},
        {"pause_seconds": math.nan},
        {"sparse_cuda_acceleration_factor": 0},
        {"window_size": 1},
        {"clock": 1.0},
    ],
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Monitor(**{"step_fn": product} | options)
