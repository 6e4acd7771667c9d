"""Throughput and MFU of a user's step function, from one line round it."""

import contextlib
import functools
import math
import time
import types
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec, TypeVar

import jax

from jaxfront._core._errors import InputError, finite_number, positive_number, require_function, whole_number
from jaxfront.cost._mfu._flops import FlopCount
from jaxfront.cost._mfu._peaks import mixed_peak, type_name
from jaxfront.cost._mfu._rates import (
    ABOVE_PEAK_WARNING,
    DENSE_WARNING,
    Interval,
    check_separator,
    is_above_peak,
    rates,
    sparse_scale,
    total,
)
from jaxfront.cost._mfu._side_effects import StoresResults
from jaxfront.cost._mfu._signatures import Call, Signatures, is_jitted
from jaxfront.cost._mfu._stopwatch import Lap, Step, Stopwatch

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_PerStep = float | Callable[..., Any] | None

# A few shapes compile once each. A loop that compiles more often pays for it as it does for its steps.
_WARM_UP_COMPILATIONS = 5


class Monitor(Generic[_Arguments, _Result]):
    """Calls `step_fn` and keeps its throughput and MFU, which `compute` returns.

    `step_fn` need not be jitted, but it is traced for each signature, so it must be pure. With `flops`, it
    may do anything.

    Args:
        step_fn: the step.
        samples: the samples in one call, over all devices: a number, or a function of the step's arguments.
        lengths: likewise its tokens, or other items.
        flops: likewise its model FLOPs, in place of the count.
        dtype: the type whose peak applies. By default each product is held to the peak of its own type.
        available_flops: one device's dense peak in FLOP/s, in place of the published one.
        world_size: the devices that share the work. By default, those that hold the step's arrays.
        window_size: rates span at least this many of the latest timed steps, or all if there are fewer.
        separator: as for `Throughput`.
        using_sparse_model: as for `Throughput`.
        sparse_cuda_acceleration_factor: as for `Throughput`.
        sync_every: the most steps between two waits for the device.
        pause_seconds: leaves out an occasional gap between two calls that exceeds this, plus twice the time
            that the queued steps need, even if it is a loader's stall. By default every gap counts.
        clock: returns the time in seconds.

    Attributes:
        count: the `FlopCount` of the latest call, or None if there is none.
    """

    def __init__(
        self,
        step_fn: Callable[_Arguments, _Result],
        *,
        samples: _PerStep = None,
        lengths: _PerStep = None,
        flops: _PerStep = None,
        dtype: jax.typing.DTypeLike | None = None,
        available_flops: float | None = None,
        world_size: int | None = None,
        window_size: int = 100,
        separator: str = "/",
        using_sparse_model: bool | None = None,
        sparse_cuda_acceleration_factor: float = 2.0,
        sync_every: int = 50,
        pause_seconds: float = math.inf,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        require_function("step_fn", step_fn)
        require_function("clock", clock)
        functools.update_wrapper(self, step_fn, updated=())
        self._step_fn = step_fn
        self._per_step = {
            name: value if value is None or callable(value) else finite_number(name, value)
            for name, value in (("samples", samples), ("lengths", lengths), ("flops", flops))
        }
        self._dtype = None if dtype is None else type_name(dtype)
        self._given_peak = (
            None if available_flops is None else positive_number("available_flops", available_flops)
        )
        self._given_world_size = (
            None if world_size is None else whole_number("world_size", world_size, minimum=1)
        )
        self._window_size = whole_number("window_size", window_size, minimum=2)
        self._separator = check_separator(separator)
        self._scale = sparse_scale(using_sparse_model, sparse_cuda_acceleration_factor)
        self._is_density_assumed = using_sparse_model is None
        self._stopwatch = Stopwatch(
            self._record,
            clock,
            min(whole_number("sync_every", sync_every, minimum=1), self._window_size),
            pause_seconds if pause_seconds == math.inf else finite_number("pause_seconds", pause_seconds),
        )
        # Beside given FLOPs, a trace still finds the products' types, and does a jitted function no harm.
        is_traced = flops is None or (dtype is None and available_flops is None and is_jitted(step_fn))
        self._signatures = Signatures(step_fn if is_traced else None)
        self._devices: set[Any] = set()
        self._caveats: dict[str, bool] = {}  # Whether each has been given as a warning.
        self._pauses = 0
        self._compilations = 0
        self._window: deque[Lap] = deque()
        self._totals: dict[str, float] = defaultdict(int)
        self.count: FlopCount | None = None
        if available_flops is not None and self._is_density_assumed:
            self._caveat(DENSE_WARNING)
            self._warn()

    def __call__(self, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if self._pauses:
            return self._step_fn(*args, **kwargs)
        call = Call.of(args, kwargs)
        if call.is_traced:
            self._caveat("Under jit or scan a Monitor times nothing; put it round the outermost function.")
            return self._step_fn(*args, **kwargs)
        # Nothing after the step may refuse or warn: with donated arguments, its result is the only copy.
        given = {name: _evaluate(name, value, args, kwargs) for name, value in self._per_step.items()}
        count = self._signatures.known(call)
        is_new = count is None
        self._stopwatch.before_step(is_new=is_new)
        try:
            count = self._signatures.count(call) if count is None else count
            result = self._step_fn(*args, **kwargs)
        except jax.errors.UnexpectedTracerError as error:
            if is_new and self._signatures.may_store:
                raise StoresResults from error
            raise
        if self._stopwatch.after_step(self._describe(count, **given), result, is_new=is_new):
            self._devices = _devices([call.leaves, result]) or self._devices
        return result

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """Lets a monitor decorate a method."""
        return self if instance is None else types.MethodType(self, instance)

    def compute(self) -> dict[str, float]:
        """Waits for the device, and returns `Throughput`'s metrics. Rates appear with the first timed step.

        `time` sums the timed steps, and `untimed_batches` says how many of `batches` are not among them.
        `pause_time` sums the gaps that were taken for pauses, without `paused`.
        """
        self._stopwatch.catch_up()
        size = self.world_size
        metrics: dict[str, float] = {
            name: self._totals[name] for name in ("time", "batches", "untimed_batches")
        }
        metrics["pause_time"] = self._stopwatch.pause_time
        for name in ("samples", "lengths"):
            if self._per_step[name] is not None:
                metrics[name] = self._totals[name] / size
        window = [_interval(lap, size) for lap in self._window if self._keeps_compiling or not lap.compiled]
        if self._keeps_compiling:
            metrics["time"] += self._totals["compiling_time"]
        else:
            metrics["untimed_batches"] += self._totals["compiling_batches"]
        metrics |= rates(
            window,
            world_size=size,
            available_flops=self.available_flops,
            separator=self._separator,
            whole=True,
        )
        if is_above_peak(metrics.get(mfu := f"device{self._separator}mfu", 0)):
            del metrics[mfu]
            self._caveat(ABOVE_PEAK_WARNING)
        self._warn()
        return metrics

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves out the block's time, and any calls made in it. It first waits for the steps so far."""
        with self._stopwatch.stopped():
            self._pauses += 1
            try:
                yield
            finally:
                self._pauses -= 1

    def reset(self) -> None:
        """Forgets all steps, and keeps the counts of FLOPs."""
        self._stopwatch.reset()
        self._compilations = 0
        self._window.clear()
        self._totals.clear()

    @property
    def world_size(self) -> int:
        return self._given_world_size or len(self._devices) or 1

    @property
    def available_flops(self) -> float | None:
        """The peak of one device that MFU rests on, or None while none is known."""
        peak = self._given_peak * self._scale if self._given_peak else self._published_peak()
        if peak is not None and self._is_density_assumed:
            self._caveat(DENSE_WARNING)
        return peak

    @property
    def _keeps_compiling(self) -> bool:
        return self._compilations > _WARM_UP_COMPILATIONS

    def _published_peak(self) -> float | None:
        mix = Counter({self._dtype: 1} if self._dtype else {})
        if not mix:
            for step in (step for lap in self._window for step in lap.steps):
                mix.update(step.flops_by_type)
        if not mix and self.count:
            mix.update(self.count.matmul_by_type)
        kinds = sorted({device.device_kind for device in self._devices})
        if not self._window and not (mix and kinds):
            return None
        if len(kinds) != 1:
            self._caveat(f"There is no MFU, since the step's arrays lie on {kinds}; give available_flops=.")
        elif not mix:
            self._caveat("There is no MFU, since no product of the step is known; give flops= and dtype=.")
        else:
            try:
                return mixed_peak(kinds[0], mix, sparse_factor=self._scale)
            except InputError as error:
                self._caveat(f"There is no MFU. {error}")
        return None

    def _describe(self, count: FlopCount | str, samples: Any, lengths: Any, flops: Any) -> Step:
        if isinstance(count, str):
            self.count = None
            if flops is None:
                self._caveat(
                    f"The step's FLOPs are not known, since {count}; put the Monitor round the jitted "
                    "function itself, inside any wrapper or partial, or give flops=."
                )
            return Step(samples, lengths, flops, {})
        self.count = count
        if flops is None and count.uncounted:
            self._caveat(
                f"There is no MFU, since the FLOPs of {', '.join(count.uncounted)} cannot be counted; give "
                f"flops=. The rest of the step has {count.matmul}."
            )
        elif flops is None and count.branches_differ:
            self._caveat(
                "There is no MFU, since the step's FLOPs depend on the branch that a cond takes; give "
                f"flops=. With the dearest branches it has {count.matmul}."
            )
        elif flops is None:
            flops = count.matmul
        return Step(samples, lengths, flops, count.matmul_by_type)

    def _record(self, lap: Lap) -> None:
        steps = [Step._make(map(_on_host, step)) for step in lap.steps]
        self._totals["batches"] += len(steps)
        self._totals["samples"] += sum(step.samples or 0 for step in steps)
        self._totals["lengths"] += sum(step.lengths or 0 for step in steps)
        self._compilations += lap.compiled
        if lap.seconds is None or (lap.compiled and self._compilations == 1):
            self._totals["untimed_batches"] += len(steps)
            return
        if lap.compiled:
            self._totals["compiling_time"] += lap.seconds
            self._totals["compiling_batches"] += len(steps)
        else:
            self._totals["time"] += lap.seconds
        if self._keeps_compiling:
            self._caveat(
                "The step keeps being traced or compiled, and that time counts; jit it once, outside the "
                "loop, and pad batches to a few shapes."
            )
        self._window.append(lap._replace(steps=steps))
        while sum(len(lap.steps) for lap in self._window) - len(self._window[0].steps) >= self._window_size:
            self._window.popleft()

    def _caveat(self, message: str) -> None:
        self._caveats.setdefault(message, False)

    def _warn(self) -> None:
        for message in [message for message, is_given in self._caveats.items() if not is_given]:
            self._caveats[message] = True
            warnings.warn(message, stacklevel=3)


def _evaluate(name: str, value: _PerStep, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A scalar on a device is left there, since reading it would wait for the steps before it."""
    if not callable(value):
        return value
    amount = value(*args, **kwargs)
    if isinstance(amount, jax.Array) and amount.shape == ():
        return amount.copy()  # It may be an argument that the step donates.
    return finite_number(name, amount)


def _on_host(amount: Any) -> Any:
    return amount.item() if isinstance(amount, jax.Array) else amount


def _interval(lap: Lap, world_size: int) -> Interval:
    amounts = [total(step[field] for step in lap.steps) for field in range(3)]
    return Interval(
        lap.seconds or 0.0, len(lap.steps), *(amount and amount / world_size for amount in amounts)
    )


def _devices(tree: Any) -> set[Any]:
    """Where the arrays lie, on all hosts. Beside accelerators, a CPU only holds data."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    shardings = {array.sharding for array in arrays if not isinstance(array, jax.core.Tracer)}
    devices: set[Any] = {device for sharding in shardings for device in sharding.device_set}
    return {device for device in devices if device.platform != "cpu"} or devices
