"""The figure of `collective fit` and `collective measure`: time against payload."""

__all__: list[str] = []
