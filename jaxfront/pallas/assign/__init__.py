"""KMeans's assignment kernel."""

__all__: list[str] = []
