"""Throughput and MFU of a user's step function, from one line round it."""

import contextlib
import functools
import math
import time
import types
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, ParamSpec, TypeVar

import jax

from jaxfront._core._errors import InputError, finite_number, positive_number, require_function, whole_number
from jaxfront.cost._mfu._utilization import sparse_scale
from jaxfront.cost._mfu.flops._count import FlopCount
from jaxfront.cost._mfu.flops._user_state import StoresResultsError
from jaxfront.cost._mfu.monitor._history import History
from jaxfront.cost._mfu.monitor._rates import (
    ABOVE_PEAK_WARNING,
    DENSE_WARNING,
    check_separator,
    drop_impossible_mfu,
    rates,
)
from jaxfront.cost._mfu.monitor._signatures import Call, Signatures, Untraced, is_jitted
from jaxfront.cost._mfu.monitor._stopwatch import Amount, Step, Stopwatch
from jaxfront.cost._mfu.peaks._lookup import mixed_peak, type_name

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_PerStep = float | Callable[..., jax.typing.ArrayLike] | None

_UNDER_A_TRACE = "Under jit or scan a Monitor times nothing; put it round the outermost function."
_KEEPS_COMPILING = (
    "The step keeps being traced or compiled, and that time counts; jit it once, outside the loop, and pad "
    "batches to a few shapes."
)


class Monitor(Generic[_Arguments, _Result]):
    """Is called as `step_fn` is, and keeps its throughput and MFU, which `compute` returns.

    The step may be jitted or not, donate its arguments, take static ones, change shapes, and be sharded.

    Time is wall time from the end of the first call on, so a loader's stalls count. Calls that trace or
    compile the step are left out while there have been five at most. A loop that keeps compiling pays for all
    but the first. Dispatch stays asynchronous: the monitor waits for the device only after each lap of steps.

    FLOPs are counted as by `count_flops`, once for each set of shapes, types and static values. So without
    `flops` a step that is not jitted must be pure, and one that stores its results is refused. A step gets
    rates but no FLOPs if it reads its results, closes over a Flax NNX object, was compiled ahead of time, or
    has `uncounted` operations or branches that differ in cost. Then give `flops`, or monitor the jitted
    function inside it, as in `nnx.cached_partial(monitor, model, optimizer)`.

    With products of several types, MFU is the time that they would take, each at its own peak, over the time
    taken. Types with no peak may make up 1% of the FLOPs.

    Args:
        step_fn: The step.
        samples: The samples in one call, over all devices: a number, or a function of the step's arguments.
        lengths: Likewise its tokens, or other items.
        flops: Likewise its model FLOPs, in place of the count.
        dtype: The type whose peak applies. By default each product is held to the peak of its own type.
        available_flops: One device's dense peak in FLOP/s, in place of the published one.
        world_size: The devices that share the work. By default, those that hold the step's arrays.
        window_size: Rates span at least this many of the latest timed steps, or all if there are fewer.
        separator: As for `Throughput`.
        using_sparse_model: As for `Throughput`. It raises a published peak only for devices and types that
            have structured sparsity.
        sparse_cuda_acceleration_factor: As for `Throughput`.
        sync_every: The most steps in a lap. Laps start at one step, and double.
        pause_seconds: Leaves out an occasional gap between two calls that exceeds this, plus twice the time
            that the queued steps need, even if it is a loader's stall. By default every gap counts.
        clock: Returns the time in seconds.

    Attributes:
        count: The `FlopCount` of the latest call, or None if there is none.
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
        self._samples = _checked_amount("samples", samples)
        self._lengths = _checked_amount("lengths", lengths)
        self._flops = _checked_amount("flops", flops)
        self._dtype = None if dtype is None else type_name(dtype)
        if available_flops is not None:
            available_flops = positive_number("available_flops", available_flops)
        self._given_peak = available_flops
        if world_size is not None:
            world_size = whole_number("world_size", world_size, minimum=1)
        self._given_world_size = world_size
        self._separator = check_separator(separator)
        self._sparse_scale = sparse_scale(using_sparse_model, sparse_cuda_acceleration_factor)
        self._is_density_assumed = using_sparse_model is None

        window_size = whole_number("window_size", window_size, minimum=2)
        longest_lap = min(whole_number("sync_every", sync_every, minimum=1), window_size)
        if pause_seconds != math.inf:
            pause_seconds = finite_number("pause_seconds", pause_seconds)
        self._history = History(window_size)
        self._stopwatch = Stopwatch(self._history.record, clock, longest_lap, pause_seconds)
        # Beside given FLOPs, a trace still finds the products' types, and does a jitted function no harm.
        is_traced = flops is None or (dtype is None and available_flops is None and is_jitted(step_fn))
        self._signatures = Signatures(step_fn if is_traced else None)

        self._devices: set[jax.Device] = set()
        self._open_pauses = 0
        self._caveats = _Caveats()
        self.count: FlopCount | None = None
        if available_flops is not None and self._is_density_assumed:
            self._caveats.add(DENSE_WARNING)
            self._caveats.warn()

    def __call__(self, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if self._open_pauses:
            return self._step_fn(*args, **kwargs)
        call = Call.of(args, kwargs)
        if call.is_traced:
            self._caveats.add(_UNDER_A_TRACE)
            return self._step_fn(*args, **kwargs)
        # Nothing after the step may refuse or warn: with donated arguments, its result is the only copy.
        samples = _amount("samples", self._samples, args, kwargs)
        lengths = _amount("lengths", self._lengths, args, kwargs)
        flops = _amount("flops", self._flops, args, kwargs)
        count = self._signatures.known(call)
        is_new = count is None
        self._stopwatch.before_step(is_new=is_new)
        try:
            count = self._signatures.count(call) if count is None else count
            result = self._step_fn(*args, **kwargs)
        except jax.errors.UnexpectedTracerError as error:
            if is_new and self._signatures.may_store:
                raise StoresResultsError from error
            raise
        self.count = count if isinstance(count, FlopCount) else None
        if flops is None:
            flops = self._model_flops(count)
        step = Step(samples, lengths, flops, self.count.matmul_by_type if self.count else {})
        compiled = self._stopwatch.after_step(step, result, is_new=is_new)
        if compiled:
            self._devices = _devices([call.leaves, result]) or self._devices
        return result

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """Lets a monitor decorate a method."""
        return self if instance is None else types.MethodType(self, instance)

    def compute(self) -> dict[str, float]:
        """Waits for the device, and returns the metrics of `Throughput`, from the first timed step on.

        The rates over all devices are always there. `time` sums the timed steps, and `untimed_batches` says
        how many of `batches` are not among them. `pause_time` sums the gaps that `pause_seconds` left out. A
        figure that cannot be known is absent, with one warning that says what to give.
        """
        self._stopwatch.catch_up()
        history = self._history
        world_size = self.world_size
        metrics = {
            "time": history.timed_seconds,
            "batches": history.batches,
            "untimed_batches": history.untimed_batches,
            "pause_time": self._stopwatch.pause_time,
        }
        if self._samples is not None:
            metrics["samples"] = history.samples / world_size
        if self._lengths is not None:
            metrics["lengths"] = history.lengths / world_size
        if history.keeps_compiling:
            self._caveats.add(_KEEPS_COMPILING)
        metrics |= rates(
            history.window(world_size),
            world_size=world_size,
            available_flops=self.available_flops,
            separator=self._separator,
            over_all_devices=True,
        )
        if drop_impossible_mfu(metrics, self._separator):
            self._caveats.add(ABOVE_PEAK_WARNING)
        self._caveats.warn()
        return metrics

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves out the block's time, and any calls made in it. It first waits for the steps so far."""
        with self._stopwatch.stopped():
            self._open_pauses += 1
            try:
                yield
            finally:
                self._open_pauses -= 1

    def reset(self) -> None:
        """Forgets all steps, and keeps the counts of FLOPs."""
        self._stopwatch.reset()
        self._history.clear()

    @property
    def world_size(self) -> int:
        """The number of devices that share the work."""
        return self._given_world_size or len(self._devices) or 1

    @property
    def available_flops(self) -> float | None:
        """The peak of one device that MFU rests on, or None while none is known."""
        peak = self._given_peak * self._sparse_scale if self._given_peak else self._published_peak()
        if peak is not None and self._is_density_assumed:
            self._caveats.add(DENSE_WARNING)
        return peak

    def _published_peak(self) -> float | None:
        mix: Mapping[str, int] = {self._dtype: 1} if self._dtype else self._history.flops_by_type()
        if not mix and self.count:
            mix = self.count.matmul_by_type
        kinds = sorted({device.device_kind for device in self._devices})
        if not self._history.has_timed_laps and not (mix and kinds):
            return None  # It is too early to say what is missing.
        if len(kinds) != 1:
            self._caveats.add(
                f"There is no MFU, since the step's arrays lie on {kinds}; give available_flops=."
            )
        elif not mix:
            self._caveats.add(
                "There is no MFU, since no product of the step is known; give flops= and dtype=."
            )
        else:
            try:
                return mixed_peak(kinds[0], mix, sparse_factor=self._sparse_scale)
            except InputError as error:
                self._caveats.add(f"There is no MFU. {error}")
        return None

    def _model_flops(self, count: FlopCount | Untraced) -> int | None:
        """None, with a caveat, unless the count is exact."""
        if isinstance(count, Untraced):
            self._caveats.add(
                f"The step's FLOPs are not known, since {count.reason}; put the Monitor round the jitted "
                "function itself, inside any wrapper or partial, or give flops=."
            )
        elif count.uncounted:
            self._caveats.add(
                f"There is no MFU, since the FLOPs of {', '.join(count.uncounted)} cannot be counted; give "
                f"flops=. The rest of the step has {count.matmul}."
            )
        elif count.branches_differ:
            self._caveats.add(
                "There is no MFU, since the step's FLOPs depend on the branch that a cond takes; give "
                f"flops=. With the dearest branches it has {count.matmul}."
            )
        else:
            return count.matmul
        return None


class _Caveats:
    """Messages that wait until it is safe to warn, and are then given once each."""

    def __init__(self) -> None:
        self._is_given: dict[str, bool] = {}

    def add(self, message: str) -> None:
        self._is_given.setdefault(message, False)

    def warn(self) -> None:
        for message in [message for message, is_given in self._is_given.items() if not is_given]:
            self._is_given[message] = True
            warnings.warn(message, stacklevel=3)


def _checked_amount(name: str, option: _PerStep) -> _PerStep:
    return option if option is None or callable(option) else finite_number(name, option)


def _amount(name: str, option: _PerStep, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Amount:
    """A scalar on a device is left there, since reading it would wait for the steps before it."""
    if not callable(option):
        return option
    amount = option(*args, **kwargs)
    if isinstance(amount, jax.Array) and amount.shape == ():
        return amount.copy()  # It may be an argument that the step donates.
    return finite_number(name, amount)


def _devices(tree: object) -> set[jax.Device]:
    """Where the arrays lie, on all hosts. Beside accelerators, a CPU only holds data."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    shardings = {array.sharding for array in arrays if not isinstance(array, jax.core.Tracer)}
    devices: set[jax.Device] = {device for sharding in shardings for device in sharding.device_set}
    return {device for device in devices if device.platform != "cpu"} or devices
