"""`jaxfront plan`: imports a user's sharded step, and hands it to `cost.plan`."""

__all__: list[str] = []
