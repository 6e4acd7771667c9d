"""To be deleted once the replay job calls `embedding.replay`."""

from typing import Any

from jaxfront.embedding._cache.replay import _compare

default_sizes = _compare.default_sizes


def replay(trace: Any, sizes: Any, policies: Any, batch_size: int) -> list[_compare.ReplayResult]:
    return _compare.replay(
        trace.requests, vocabulary=trace.ids, cache_rows=sizes, policy=policies, batch_size=batch_size
    )
