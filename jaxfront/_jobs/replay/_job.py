"""`jaxfront replay`."""

from __future__ import annotations

import dataclasses
import hashlib
from typing import TYPE_CHECKING

from jaxfront._jobs.replay._options import ReplayOptions
from jaxfront._jobs.replay._summary import summary
from jaxfront._run._job import Context, Figures, Input, Job
from jaxfront._run._outcome import Results, without
from jaxfront._run._progress import progress, say

if TYPE_CHECKING:
    from jaxfront._jobs.replay.trace._read import Trace
    from jaxfront._run._runner import Run


class Replay(Job[ReplayOptions, "Trace"]):
    """Run a trace of ids through the table's cache, and give the hit rate by size and policy."""

    name = "replay"
    options = ReplayOptions
    example = "--trace=ids.csv --cache_rows=8192,65536 --policy=decay,lru --batch_size=4096"
    headline = ("cache_rows", "policy", "hit_rate", "optimal_hit_rate")

    def check(self, options: ReplayOptions) -> None:
        options.refuse_ambiguous_sizes()
        options.checked()

    def read(self, options: ReplayOptions, context: Context) -> Input[ReplayOptions, Trace]:
        from jaxfront._jobs.replay.trace._read import TraceFormat, read_trace

        stored = options.checked()
        form = TraceFormat(**{name: getattr(options, name) for name in TraceFormat._fields})
        trace = read_trace(str(options.trace), form, options.max_requests)
        for note in trace.notes:
            say(note)
        return Input(stored, trace, trace.source, lambda: _checksum(trace))

    def run(self, run: Run[ReplayOptions, Trace]) -> Results:
        from jaxfront import embedding

        options = run.options
        trace = run.data
        batches = -(-len(trace.requests) // options.batch_size)
        with progress("Replaying", total=batches, unit=" batches", delay=2) as bar:
            found = embedding.replay(
                trace.requests,
                vocabulary=trace.ids,
                cache_rows=options.sizes,
                policy=options.policies,
                batch_size=options.batch_size,
                progress=bar.update,
            )
        rows = [
            {**dataclasses.asdict(one), "hit_rate": one.hit_rate, "optimal_hit_rate": one.optimal_hit_rate}
            for one in found
        ]
        return {
            "trace": trace.source,
            "requests": len(trace.requests),
            "ids": len(trace.ids),
            "batch_size": options.batch_size,
            "unlimited_hit_rate": 1 - len(trace.ids) / (found[0].hits + found[0].misses),
            **rows[0],
            "results": rows,
        }

    def comparable(self, results: Results) -> Results:
        return without(results, "trace")

    def summary(self, run: Run[ReplayOptions, Trace], results: Results) -> list[str]:
        return summary(results)

    def figures(self) -> Figures:
        from jaxfront._jobs.replay.figures import _hit_rate

        return (_hit_rate.FIGURE,)


def _checksum(trace: Trace) -> str:
    digest = hashlib.sha256(len(trace.ids).to_bytes(8, "little"))
    digest.update(trace.ids.astype("<i8", order="C", copy=False).data)
    digest.update(trace.requests.astype("<i4", order="C", copy=False).data)
    return digest.hexdigest()
