"""`jaxfront replay`: runs a trace of ids, which `trace/` reads, through the table's cache."""

__all__: list[str] = []
