"""The benchmarks' sizes and data. They need only NumPy, so that PyTorch's part can share them."""

from typing import NamedTuple

import numpy as np

from experiments.gpu_check.benchmarks import COPY, MATRIX, UPLOAD, Benchmark
from jaxfront.pallas.cache._layout import WAYS

LEARNING_RATE = 0.1


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def clusters(rows: int, k: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows in overlapping clusters, and the clusters' centres."""
    centres = normal(k, columns, seed=1)
    return centres[np.arange(rows) % k] + 2 * normal(rows, columns), centres


class Ceilings(NamedTuple):
    nbytes: int
    side: int

    @property
    def copy(self) -> Benchmark:
        return Benchmark(COPY, COPY, 2 * self.nbytes)

    @property
    def matrix(self) -> Benchmark:
        return Benchmark(MATRIX, MATRIX, 2 * self.side**3)

    @property
    def upload(self) -> Benchmark:
        return Benchmark(UPLOAD, UPLOAD, self.nbytes)


class Cache(NamedTuple):
    """A full directory under LRU. Several keys share a bucket, so L2 serves some of their reads."""

    buckets: int
    keys: int

    @property
    def lookup(self) -> Benchmark:
        """A hit touches 640 bytes. The target is 2 G ids a second."""
        name = f"lookup of {self.keys:,} hits in {self.buckets * WAYS:,} slots"
        return Benchmark(name, COPY, 640 * self.keys, most_seconds=self.keys / 2e9)

    @property
    def eviction(self) -> Benchmark:
        """Three planes of each bucket are read. A key brings 4 words, stores 5, and returns 5."""
        name = f"eviction for {self.keys:,} misses in {self.buckets * WAYS:,} slots"
        return Benchmark(name, COPY, 4 * (3 * WAYS * self.buckets + 14 * self.keys))


class Assignment(NamedTuple):
    rows: int
    k: int
    columns: int
    dtype: str

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.k * self.columns

    @property
    def whole(self) -> Benchmark:
        name = f"assign of {self.rows:,} x {self.columns} {self.dtype}, k = {self.k:,}"
        return Benchmark(name, MATRIX, self.flops, least_share=0.6, least_speedup=2)

    @property
    def kernel(self) -> Benchmark:
        name = f"its kernel alone on {self.rows:,} x {self.columns} float16, k = {self.k:,}"
        return Benchmark(name, MATRIX, self.flops)

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        return clusters(self.rows, self.k, self.columns)


class Lloyd(NamedTuple):
    chunks: int
    chunk_rows: int
    k: int
    columns: int

    @property
    def rows(self) -> int:
        return self.chunks * self.chunk_rows

    @property
    def resident(self) -> Benchmark:
        name = f"Lloyd iteration on {self.rows:,} x {self.columns} on the device, k = {self.k:,}"
        return Benchmark(name, MATRIX, 2 * self.rows * self.k * self.columns)

    @property
    def streamed(self) -> Benchmark:
        name = f"Lloyd iteration on {self.rows:,} x {self.columns} on the host, k = {self.k:,}"
        return Benchmark(name, UPLOAD, 4 * self.rows * self.columns)

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """Rows and first centroids. Chunks differ only by a factor, since drawing them all takes seconds."""
        chunk, _ = clusters(self.chunk_rows, self.k, self.columns)
        factors = np.linspace(1, 1.1, self.chunks, dtype=np.float32)
        x = (factors[:, None, None] * chunk[None]).reshape(self.rows, self.columns)
        return x, x[np.random.default_rng(0).choice(self.chunk_rows, self.k, replace=False)]


class TableStep(NamedTuple):
    """SGD on the sum of the sines of some Zipf ids' rows."""

    ids: int
    dim: int
    steps: int

    @property
    def vocabulary(self) -> int:
        return 32 * self.ids

    @property
    def step(self) -> Benchmark:
        """Each id's vector is written, and its gradient read."""
        return Benchmark(
            f"table step of {self.ids:,} Zipf ids, dim {self.dim}", COPY, 8 * self.ids * self.dim
        )

    def data(self) -> np.ndarray:
        return np.random.default_rng(0).zipf(1.1, (self.steps, self.ids)) % self.vocabulary


class Decoder(NamedTuple):
    """The shapes of a language model's layer in bfloat16, and its logits in float32."""

    tokens: int
    heads: int
    head: int
    vocabulary: int

    @property
    def width(self) -> int:
        return self.heads * self.head

    @property
    def matmul(self) -> Benchmark:
        name = f"invariant matmul of {self.tokens:,} x {self.width:,} x {self.width:,}"
        return Benchmark(name, MATRIX, 2 * self.tokens * self.width**2)

    @property
    def attention(self) -> Benchmark:
        name = f"invariant causal attention of {self.tokens:,} tokens, {self.heads} heads of {self.head}"
        return Benchmark(name, MATRIX, 2 * self.tokens**2 * self.width)

    @property
    def fingerprint(self) -> Benchmark:
        name = f"fingerprint of {self.tokens:,} x {self.vocabulary:,} logits"
        return Benchmark(name, COPY, 4 * self.tokens * self.vocabulary)


class Workloads(NamedTuple):
    ceilings: Ceilings
    cache: Cache
    assignments: tuple[Assignment, ...]
    lloyd: Lloyd
    table: TableStep
    decoder: Decoder


FULL = Workloads(
    Ceilings(nbytes=2**30, side=8192),
    Cache(buckets=2**17, keys=2**20),
    (Assignment(131_072, 2560, 256, "float32"), Assignment(131_072, 2560, 768, "bfloat16")),
    Lloyd(chunks=8, chunk_rows=131_072, k=2560, columns=256),
    TableStep(ids=2**18, dim=64, steps=30),
    Decoder(tokens=512, heads=32, head=128, vocabulary=151_936),
)
TOY = Workloads(
    Ceilings(nbytes=2**16, side=64),
    Cache(buckets=2, keys=32),
    (Assignment(128, 128, 64, "float32"),),
    Lloyd(chunks=4, chunk_rows=256, k=8, columns=8),
    TableStep(ids=16, dim=4, steps=4),
    Decoder(tokens=8, heads=2, head=8, vocabulary=64),
)
