"""What each job reads from its user."""

__all__: list[str] = []
