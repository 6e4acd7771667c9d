"""What we store: atomic writes, locks, documents and checkpoints."""

__all__: list[str] = []
