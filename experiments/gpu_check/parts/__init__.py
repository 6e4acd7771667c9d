"""The parts of the check, which run under the commands' XLA flags.

To add one, write a module here with a function `main(report)`, list it in `STAGES`, and give it a toy size
through `report.size`. A toy run interprets the kernels in their own parts, and uses XLA in the others.

What each must show:

- `device`: JAX computes on an NVIDIA GPU. It records the card and the versions.
- `cache_kernels`: lookup and eviction give XLA's bits under every policy, in batches that overflow the cache.
- `wgmma`, `mma`: the assignment kernel's own bounds are XLA's, and its rounding is within the assumed limit.
  Other GPUs than Hopper skip `wgmma`. Only Ampere and Ada can run `mma` with `cp.async`, not with TMA.
- `table`: momentum gives dense optax's bits, on the kernels and on XLA. Adagrad is within 1e-5 of it, and has
  the same bits at two cache sizes.
- `large_table`: a cache and a directory of 20 GiB each lose nothing. It is skipped under 32 GiB.
- `kmeans`: each step's labels, centroids and inertia are those of float64, and neither the chunks nor the
  implementation change the labels or the centroids.
- `invariant`: each op is close to float64 and has the same bits in any batch. Prefill equals decode, a
  scatter repeats, and digests are the host's.
- `train`: `jaxfront train` learns planted groups, and `jaxfront verify` finds the rerun identical.

The benchmarks need only run. Their times leave out compiling. To time one with its ceiling and its peer, give
for example `--only=cache_speed,ceilings,pytorch`.

- `ceilings`: a copy and a pinned upload of 1 GiB, and a float16 product of side 8,192. The faster of JAX and
  PyTorch counts.
- `cache_speed`: 2^20 hits, and 2^20 misses, on a full cache of 2^24 slots. Beside the copy, XLA, and PyTorch,
  which is given the buckets.
- `assign_speed`: `kmeans.assign` and its kernel alone, on 131,072 rows with k = 2,560, and d = 256 in float32
  and 768 in bfloat16. Beside the product, XLA, and an inexact product and argmin in XLA and PyTorch.
- `kmeans_speed`: the median of 3 Lloyd iterations on 1 GiB of rows, on the device and on the host. Beside the
  product, the upload, `overlap=False`, and an inexact iteration in PyTorch from pinned rows.
- `table_speed`: the median of 14 SGD steps of 2^18 Zipf ids on a cache of 2^19 rows. Beside the copy, no
  `prefetch`, and PyTorch with the whole table on the device.
- `determinism_speed`: invariant `matmul` and `attention` on 512 tokens of width 4,096, and `fingerprint` of
  their logits. Beside larger tiles, the plain ops in XLA and PyTorch, and PyTorch's sum and maximum.
- `pytorch`: those peers. It is skipped without a CUDA build of PyTorch, as in CI.
"""

from typing import NamedTuple


class Part(NamedTuple):
    """A module, and its share of the time.

    Attributes:
        seconds: What it can count on, starting and compiling included. The stages' shares fit in 9 minutes.
        may_skip: Whether some machines lack what it needs. Any other part fails by skipping.
    """

    name: str
    seconds: float
    may_skip: bool = False
    package: str = __name__


Stage = list[Part]
"""Parts that run at the same time. The stage's share is the largest of theirs."""

# The most telling come first. The very first always runs, and nothing else does unless it passes.
STAGES: list[Stage] = [
    [Part("device", 80)],  # A new machine reads the CUDA libraries for the first time.
    # These spend their time compiling, on a core each, and would not fit one after another.
    [
        Part("cache_kernels", 100),
        Part("wgmma", 100, may_skip=True),
        Part("mma", 100),
        Part("table", 150),
        Part("large_table", 100, may_skip=True),
        Part("kmeans", 150),
        Part("invariant", 100),
        Part("train", 150),
    ],
    # A benchmark needs the GPU to itself.
    [Part("ceilings", 20)],
    [Part("cache_speed", 40)],
    [Part("assign_speed", 70)],
    [Part("kmeans_speed", 50)],
    [Part("table_speed", 45)],
    [Part("determinism_speed", 30)],
    [Part("pytorch", 45, may_skip=True)],
]
