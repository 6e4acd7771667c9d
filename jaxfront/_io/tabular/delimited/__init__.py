"""TODO: what this part does."""

__all__: list[str] = []
