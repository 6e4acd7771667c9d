"""The interactions that `train` learns from."""

__all__: list[str] = []
