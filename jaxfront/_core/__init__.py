"""What every part shares: errors, the choice of an implementation, meshes and memory."""

__all__: list[str] = []
