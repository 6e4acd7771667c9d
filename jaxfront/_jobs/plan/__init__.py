"""The `plan` job."""

__all__: list[str] = []
