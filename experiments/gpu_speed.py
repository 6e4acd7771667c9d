"""Times the GPU kernels beside XLA, PyTorch and the device's own ceilings, and says which targets they meet.

    python -m experiments.gpu_speed               # On a GPU.
    python -m experiments.gpu_speed --interpret   # Anywhere, at a tiny size, to test this script.

The exit status is 1 if a part failed or an answer was wrong. A missed target does not change it.
"""

import argparse
import dataclasses
import faulthandler
import functools
import importlib.util
import itertools
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from experiments.gpu_timing import seconds_per_call
from jaxfront import _dispatch, embedding, kmeans
from jaxfront._cache_layout import FEATURE, KEY_WORDS, LRU, PLANES, WAYS, Tick
from jaxfront._errors import InputError
from jaxfront.embedding import _reference as reference
from jaxfront.embedding._op import CACHE
from jaxfront.kmeans._op import ASSIGNMENT

# No part starts after this, which leaves the last one a minute and a half of the eight.
LAST_START_SECONDS, LIMIT_SECONDS = 390, 475
TIMES_XLA, SHARE_OF_CEILING, IDS_PER_SECOND = 2, 0.6, 2e9


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The directory has `buckets` of 128 slots, and at full size is far larger than any GPU's L2 cache."""

    budget_seconds: float = 1.0
    copy_nbytes: int = 2**30
    matrix: int = 8192
    rows: int = 131_072
    k: int = 2560
    columns: tuple[int, ...] = (256, 768)
    dtypes: tuple[str, ...] = ("float32", "bfloat16", "float16")
    buckets: int = 2**17
    keys: int = 2**20
    calls: int = 32
    chunks: int = 16
    ids: int = 2**18
    steps: int = 20


TINY = Sizes(0, 2**16, 64, 128, 8, (64,), ("float32",), buckets=2, keys=16, calls=1, chunks=2, ids=8, steps=2)


class Benchmark:
    def __init__(self, interpret: bool) -> None:
        self.interpret, self.sizes = interpret, TINY if interpret else Sizes()
        self.kernels = "pallas_interpreter" if interpret else "pallas"
        self.random = np.random.default_rng(0)
        self.verdicts = []
        self.torch = None
        if importlib.util.find_spec("torch"):
            from experiments import gpu_torch

            self.torch = gpu_torch if interpret or gpu_torch.DEVICE == "cuda" else None

    def seconds(self, call: Callable[..., Any], *arguments: Any) -> float:
        return seconds_per_call(lambda: call(*arguments), jax.block_until_ready, self.sizes.budget_seconds)

    def target(self, name: str, value: float, least: float) -> None:
        verdict = "not judged" if self.interpret else "met" if value >= least else "MISSED"
        self.verdicts.append(f"  {verdict:<10} {name}: {value:.3g}, and the target is {least:.3g}")

    def ceilings(self) -> None:
        nbytes, side = self.sizes.copy_nbytes, self.sizes.matrix
        words = jnp.arange(nbytes // 4, dtype=jnp.uint32)
        self.copy_rate = 2 * nbytes / self.seconds(jax.jit(jnp.invert), words)
        show("device copy, read and write", f"{self.copy_rate / 1e9:,.0f} GB/s")

        matrix = jax.random.normal(jax.random.key(0), (side, side), jnp.float16)
        self.matrix_rate = 2 * side**3 / self.seconds(jax.jit(lambda a, b: a @ b.T), matrix, matrix + 1)
        show("float16 matrix product", f"{self.matrix_rate / 1e12:,.0f} TFLOP/s")

        on_device = words.sharding
        pinned = jax.device_put(words, on_device.with_memory_kind("pinned_host"))
        upload = self.seconds(lambda: jax.device_put(pinned, on_device).block_until_ready())
        self.upload_rate = nbytes / upload
        show("pinned host to device", f"{self.upload_rate / 1e9:,.1f} GB/s")

    def _points(self, n: int, d: int) -> tuple[np.ndarray, np.ndarray]:
        """Overlapping clusters, and centroids near their centres."""
        centres = self.random.standard_normal((self.sizes.k, d), np.float32)
        noise = self.random.standard_normal((n, d), np.float32)
        return centres[self.random.integers(0, len(centres), n)] + 2 * noise, centres

    def _show_rate(self, name: str, seconds: float, flops: int, remark: str = "") -> None:
        share = flops / seconds / self.matrix_rate
        show(name, f"{seconds * 1e3:9.3f} ms {share:6.1%} of the matrix ceiling{remark}")

    def assignment(self, d: int, dtype: str) -> None:
        n, k = self.sizes.rows, self.sizes.k
        host = self._points(n, d)
        x, centroids = (jnp.asarray(array).astype(dtype) for array in host)

        def plain(x: jax.Array, centroids: jax.Array) -> tuple[jax.Array, jax.Array]:
            products = jnp.dot(x, centroids.T, preferred_element_type=jnp.float32)
            distances = jnp.square(centroids.astype(jnp.float32)).sum(1)[None] - 2 * products
            return distances.argmin(1), distances.min(1)

        def exact(implementation: str) -> Callable[..., Any]:
            return functools.partial(kmeans.assign, implementation=implementation)

        results = {}
        for name, function in {
            "Pallas": exact(self.kernels),
            "XLA": exact("xla"),
            "plain XLA": plain,
        }.items():
            function = jax.jit(function)
            results[name] = self.seconds(function, x, centroids), np.asarray(function(x, centroids)[0])
        if self.torch:
            results["PyTorch"] = self.torch.assign(*host, dtype, self.sizes.budget_seconds)
        for name, (seconds, labels) in results.items():
            wrong = np.count_nonzero(labels != results["XLA"][1])
            self._show_rate(name, seconds, 2 * n * k * d, f", {wrong} labels differ")
        np.testing.assert_array_equal(results["Pallas"][1], results["XLA"][1])
        name, seconds = f"assignment, d = {d}, {dtype}", results["Pallas"][0]
        for peer in ("XLA", "plain XLA"):
            self.target(f"{name}, times {peer}", results[peer][0] / seconds, TIMES_XLA)
        self.target(f"{name}, share of ceiling", 2 * n * k * d / seconds / self.matrix_rate, SHARE_OF_CEILING)

    def screening_kernel(self) -> None:
        from jaxfront.kmeans._pallas import target_of
        from jaxfront.pallas._assign import TILE, shortlist

        n, k = self.sizes.rows, -(-self.sizes.k // TILE) * TILE
        kernel = jax.jit(functools.partial(shortlist, target=target_of(self.kernels)))
        for d in self.sizes.columns:
            x, factors = (jax.random.normal(jax.random.key(m + d), (m, d), jnp.float16) for m in (n, k))
            seconds = self.seconds(kernel, x, jnp.ones(n), factors, jnp.ones(k), jnp.ones(k))
            self._show_rate(f"d = {d}", seconds, 2 * n * k * d)

    def _fresh_keys(self) -> Callable[[np.uint32], jax.Array]:
        """Returns a function from a batch's number to keys that no other batch has."""
        count = self.sizes.keys
        return jax.jit(
            lambda number: jnp.stack(
                [jnp.arange(count, dtype=jnp.uint32), jnp.full(count, number), jnp.ones(count, jnp.uint32)], 1
            )
        )

    def cache(self) -> None:
        from jaxfront.pallas import _cache_evict, _cache_lookup

        def tick(number: np.uint32) -> Tick:
            return Tick(np.uint32(number), np.uint32(number))

        lookup = functools.partial(_cache_lookup.lookup, interpret=self.interpret)
        evict = functools.partial(_cache_evict.evict, interpret=self.interpret)
        in_place = functools.partial(jax.jit, donate_argnums=0)
        lookups = {"XLA": reference.lookup, "Pallas": lookup}
        lookups = {name: in_place(functools.partial(op, policy=LRU)) for name, op in lookups.items()}
        evictions = {"XLA": in_place(reference.evict), "Pallas": in_place(evict)}

        buckets, count, batch = self.sizes.buckets, self.sizes.keys, self._fresh_keys()
        ones = jnp.ones(count, jnp.uint32)
        full = jnp.zeros((PLANES, buckets, WAYS), jnp.uint32)
        filling = 2 * buckets * WAYS // count
        for number in np.arange(1, filling + 1, dtype=np.uint32):
            full, *_ = evictions["XLA"](full, batch(number), ones * number, tick(number))
        planes = np.asarray(full.copy()).reshape(PLANES, -1)
        slots = self.random.choice(np.flatnonzero(planes[FEATURE]), count, replace=False)
        present = np.ascontiguousarray(planes[:KEY_WORDS, slots].T)

        # Arguments are on the device beforehand.
        numbers = np.arange(filling + 1, filling + 1 + self.sizes.calls, dtype=np.uint32)
        hits = [jax.device_put((present, ones, tick(numbers[0])))] * len(numbers)
        misses = [jax.device_put((batch(number), ones * number, tick(number))) for number in numbers]
        seconds = self._time_cache_op("lookup", lookups, full, hits)
        self._time_cache_op("eviction", evictions, full, misses)
        if self.torch:
            directory, homes = planes.reshape(full.shape), (slots // WAYS).astype(np.int32)
            theirs, found = self.torch.lookup(directory, present, homes, self.sizes.budget_seconds)
            np.testing.assert_array_equal(found, slots)
            show("lookup, PyTorch", f"{theirs * 1e3:9.3f} ms {count / theirs / 1e9:6.3f} G ids/s")
        share = count * WAYS * 4 / seconds / self.copy_rate
        show("lookup's key plane", f"read at {share:.1%} of the copy ceiling")
        self.target("lookup, G ids/s (set for an H100)", count / seconds / 1e9, IDS_PER_SECOND / 1e9)

    def _time_cache_op(self, op: str, functions: dict[str, Any], directory: jax.Array, batches: Any) -> float:
        """Returns the kernel's seconds a call. Each round starts from a copy of `directory`."""
        answers, seconds = {}, {}
        for name, function in functions.items():
            answers[name] = jax.device_get(function(directory.copy(), *batches[0]))
            rounds = []
            for _ in range(5 if self.sizes.budget_seconds else 1):
                state = jax.block_until_ready(directory.copy())
                start = time.perf_counter()
                for arguments in batches:
                    state, *_ = function(state, *arguments)
                state.block_until_ready()
                rounds.append((time.perf_counter() - start) / len(batches))
            seconds[name] = statistics.median(rounds)
            rate, gain = self.sizes.keys / seconds[name] / 1e9, seconds["XLA"] / seconds[name]
            show(f"{op}, {name}", f"{seconds[name] * 1e3:9.3f} ms {rate:6.3f} G ids/s, {gain:.1f} x XLA")
        jax.tree.map(np.testing.assert_array_equal, answers["Pallas"], answers["XLA"])
        return seconds["Pallas"]

    def streaming(self) -> None:
        """A Lloyd iteration whose rows all cross the bus, beside each of its two halves alone."""
        rows = self.sizes.rows
        x, centroids = self._points(rows * self.sizes.chunks, self.sizes.columns[0])

        def iteration_seconds(memory_nbytes: int) -> tuple[float, kmeans.Timings]:
            clock = []
            result = kmeans.fit(
                x,
                len(centroids),
                init=x[: len(centroids)],
                max_iter=2 if self.interpret else 6,
                tol=0,
                chunk_rows=rows,
                memory_nbytes=memory_nbytes,
                implementation=self.kernels,
                callback=lambda _: clock.append(time.perf_counter()),
            )
            return np.diff(clock)[-3:].min(), result.timings

        resident, _ = iteration_seconds(max(8 * x.nbytes, 2**24))
        streamed, timings = iteration_seconds(3 * x.nbytes // self.sizes.chunks)
        last_sweep = max(event.sweep for event in timings.events)
        copied = {e.chunk for e in timings.events if e.stage == "copy" and e.sweep == last_sweep}
        chunks = {e.chunk for e in timings.events if e.stage == "compute" and e.sweep == last_sweep} - {-1}
        nbytes = x.nbytes * len(copied) / len(chunks)
        copy = nbytes / self.upload_rate
        show("rows on the device", f"{resident * 1e3:9.1f} ms")
        show("copy alone, at the ceiling", f"{copy * 1e3:9.1f} ms for {nbytes / 1e9:.2f} GB")
        show("rows on the host", f"{streamed * 1e3:9.1f} ms, {nbytes / streamed / 1e9:.1f} GB/s")
        show("overlap", f"{max(resident, copy) / streamed:.0%} of the speed of a perfect one")

    def prefetch(self) -> None:
        """Training steps on a table whose cache misses, with and without reading ahead."""
        count, steps = self.sizes.ids, self.sizes.steps
        ids = self.random.zipf(1.1, (3 * steps, count)) % (32 * count)
        gradient = jax.jit(lambda batch: jax.grad(lambda rows: jnp.sin(batch.gather(rows)).sum())(batch.rows))
        for name in ("lookup", "prefetch"):
            table = embedding.Table(
                dim=64, cache_rows=2 * count, optimizer=optax.sgd(0.1), implementation=self.kernels
            )
            batches = table.prefetch(ids) if name == "prefetch" else map(table.lookup, ids)
            clock = []
            for batch in batches:
                table.update(batch, gradient(batch))
                clock.append(time.perf_counter())
            seconds = np.median(np.diff(clock)[-steps:])
            show(f"with {name}", f"{seconds * 1e3:9.2f} ms a step, hit rate {table.stats.hit_rate:.2f}")

    def parts(self) -> Iterator[tuple[str, Callable[[], None]]]:
        """Those with targets come first, in case time runs out."""
        sizes = self.sizes
        yield "Ceilings", self.ceilings
        yield f"Cache of {sizes.buckets * WAYS:,} full slots, {sizes.keys:,} keys a call", self.cache
        for dtype, d in itertools.product(sizes.dtypes, sizes.columns):
            title = f"Assignment of {sizes.rows:,} x {d} {dtype}, k = {sizes.k}"
            yield title, functools.partial(self.assignment, d, dtype)
        yield "Assignment's screening kernel alone", self.screening_kernel
        yield f"Lloyd iteration on {sizes.rows * sizes.chunks:,} x {sizes.columns[0]} float32", self.streaming
        yield f"Training step of {sizes.ids:,} Zipf ids", self.prefetch


def show(name: str, figure: str) -> None:
    print(f"  {name:<30} {figure}", flush=True)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--interpret", action="store_true", help="run a tiny size in the interpreter")
    interpret, start = parser.parse_args(arguments).interpret, time.perf_counter()
    benchmark, device = Benchmark(interpret), _dispatch.default_device()
    if not interpret and device.platform != "gpu":
        parser.error(f"JAX's default device is {device.device_kind}, not a GPU. --interpret needs none.")
    print(f"jax {jax.__version__} on {device.device_kind}, {'with' if benchmark.torch else 'no'} PyTorch")
    for op in (CACHE, ASSIGNMENT):
        try:
            _dispatch.choose(op, benchmark.kernels)
        except InputError as error:  # The other op is still worth timing.
            print(error)

    failed = []
    if not interpret:  # It ends a part that hangs, and says where.
        faulthandler.dump_traceback_later(LIMIT_SECONDS - (time.perf_counter() - start), exit=True)
    for title, part in benchmark.parts():
        print(title, flush=True)
        try:
            if time.perf_counter() - start > LAST_START_SECONDS:
                raise TimeoutError("no time is left for this part")
            part()
        except Exception:
            traceback.print_exc()
            failed.append(title)
    print("Targets", *benchmark.verdicts, *(f"  FAILED     {title}" for title in failed), sep="\n")
    print(f"Took {time.perf_counter() - start:.0f} s.")
    if interpret:
        print("The kernels ran in the interpreter, so these times mean nothing.")
    return 1 if failed else 0


if __name__ == "__main__":
    # JAX would otherwise take the memory that PyTorch needs.
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.6")
    sys.exit(main())
