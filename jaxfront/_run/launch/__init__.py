"""Where a job runs: on one device, on a mesh, or in several processes that `jax.distributed` joins."""

__all__: list[str] = []
