"""Plans a step on a cluster that is not there. `_planner` has the public function, which runs four stages:

1. `_lower` traces the function for the planned mesh, and lowers it for the planned device's platform.
2. `_partition` has XLA's SPMD partitioner turn that into one device's program, in a child process.
3. `hlo` reads that program for its kernels, its collectives and its memory.
4. `_estimate` times them at the prices of a `Cluster` (`_cluster`), and gives a `Plan` (`_result`).
"""

__all__: list[str] = []
