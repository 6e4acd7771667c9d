"""The benchmarks in eager PyTorch, with the usual shortcuts: none promises exact or repeatable bits."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from experiments.gpu_check import workloads
from experiments.gpu_check.benchmarks import PYTORCH, Benchmark, seconds_per_call
from experiments.gpu_check.report import Report, require
from jaxfront.pallas.cache._layout import KEY_WORDS, PLANES, SCORE, WAYS


def _nearest(x: torch.Tensor, centroids: torch.Tensor) -> torch.Tensor:
    return torch.addmm(centroids.square().sum(1), x, centroids.T, alpha=-2).argmin(1)


def _lloyd_step(chunks: Iterable[torch.Tensor], centroids: torch.Tensor) -> torch.Tensor:
    sums, sizes = torch.zeros_like(centroids), torch.zeros_like(centroids[:, 0])
    for chunk in chunks:
        x = chunk.to(centroids.device, non_blocking=True)
        labels = _nearest(x, centroids)
        sums.index_add_(0, labels, x)
        sizes.index_add_(0, labels, torch.ones_like(x[:, 0]))
    return sums / sizes.clamp(min=1)[:, None]


class Peer:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._sizes = report.size(workloads.FULL, toy=workloads.TOY)
        self._device = torch.device("cpu" if report.toy else "cuda")
        torch.manual_seed(0)
        torch.set_float32_matmul_precision("high")  # TF32, as in XLA.

    def _time(self, benchmark: Benchmark, call: Callable[[], Any]) -> None:
        module = torch.get_device_module(self._device)
        seconds = seconds_per_call(call, lambda _: module.synchronize(), toy=self._report.toy)
        self._report.timing(benchmark, PYTORCH, seconds)

    def _normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=self._device)

    def _put(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)

    def _pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self._report.toy else tensor.pin_memory()

    def ceilings(self) -> None:
        sizes = self._sizes.ceilings
        source = self._normal(sizes.nbytes // 4)
        destination, pinned = torch.empty_like(source), self._pinned(source.cpu())
        self._time(sizes.copy, lambda: destination.copy_(source))
        self._time(sizes.upload, lambda: destination.copy_(pinned, non_blocking=True))
        matrix = self._normal(sizes.side, sizes.side, dtype=torch.float16)
        other = matrix.clone()
        self._time(sizes.matrix, lambda: matrix @ other.T)

    def cache(self) -> None:
        """Under LRU. The keys' buckets are given, and for eviction so are their places in the queues."""
        sizes = self._sizes.cache
        shape = PLANES, sizes.buckets, WAYS
        directory = torch.randint(1, 2**30, shape, dtype=torch.int32, device=self._device)
        slots = torch.randperm(sizes.buckets * WAYS, device=self._device)[: sizes.keys]
        homes, places = slots // WAYS, slots % WAYS
        keys = directory[:KEY_WORDS, homes, places]
        arrivals = directory[:, homes, places]

        def lookup() -> torch.Tensor:
            way = (directory[:KEY_WORDS, homes] == keys[:, :, None]).all(0).byte().argmax(1)
            directory[SCORE:, homes, way] = arrivals[SCORE:]
            return homes * WAYS + way

        def evict() -> torch.Tensor:
            way = directory[SCORE].argsort(dim=1, stable=True)[homes, places]
            victims = directory[:, homes, way]
            directory[:, homes, way] = arrivals
            return victims

        require(torch.equal(lookup(), slots), "lookup finds the wrong slots")
        self._time(sizes.lookup, lookup)
        self._time(sizes.eviction, evict)

    def assign(self) -> None:
        for sizes in self._sizes.assignments:
            x, centroids = (self._put(array).to(getattr(torch, sizes.dtype)) for array in sizes.data())
            self._time(sizes.whole, lambda x=x, centroids=centroids: _nearest(x, centroids))

    def lloyd(self) -> None:
        """The rows on the host are pinned beforehand."""
        sizes = self._sizes.lloyd
        x, centroids = sizes.data()
        first = self._put(centroids)
        resident = self._put(x).split(sizes.chunk_rows)
        self._time(sizes.resident, lambda: _lloyd_step(resident, first))
        streamed = self._pinned(torch.from_numpy(x)).split(sizes.chunk_rows)
        self._time(sizes.streamed, lambda: _lloyd_step(streamed, first))

    def table(self) -> None:
        """The whole table is on the device, and the ids are its row numbers."""
        sizes = self._sizes.table
        rows = self._normal(sizes.vocabulary, sizes.dim).requires_grad_()
        batches = itertools.cycle(sizes.data())

        def step() -> None:
            loss = functional.embedding(self._put(next(batches)), rows, sparse=True).sin().sum()
            (grads,) = torch.autograd.grad(loss, rows)
            rows.detach().add_(grads, alpha=-workloads.LEARNING_RATE)

        self._time(sizes.step, step)

    def decoder(self) -> None:
        """The plain ops, and a fingerprint without its digest."""
        sizes = self._sizes.decoder
        x, w = (self._normal(rows, sizes.width, dtype=torch.bfloat16) for rows in (sizes.tokens, sizes.width))
        self._time(sizes.matmul, lambda: x @ w)
        operands = self._normal(3, 1, sizes.heads, sizes.tokens, sizes.head, dtype=torch.bfloat16).unbind()
        self._time(
            sizes.attention, lambda: functional.scaled_dot_product_attention(*operands, is_causal=True)
        )
        logits = self._normal(sizes.tokens, sizes.vocabulary)
        self._time(sizes.fingerprint, lambda: (logits.sum(1), logits.max(1)))
