"""The figures of KMeans: the timeline of a pass, and its speed beside the peers."""

__all__: list[str] = []
