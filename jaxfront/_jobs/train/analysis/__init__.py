"""What is worked out from a trained model: its quality, its items' clusters, a trace and its scaling."""

__all__: list[str] = []
