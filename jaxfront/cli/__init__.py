"""The `jaxfront` command. Nothing here is public."""

__all__: list[str] = []
