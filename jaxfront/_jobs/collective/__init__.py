"""The `collective` job."""

__all__: list[str] = []
