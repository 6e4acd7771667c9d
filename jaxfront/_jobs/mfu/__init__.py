"""`jaxfront mfu`: a run's model FLOPs utilisation, from figures that the user gives. It has no workdir."""

__all__: list[str] = []
