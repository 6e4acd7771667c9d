"""`jaxfront collective measure`, `fit` and `predict`: makes profiles of collectives, and asks them."""

__all__: list[str] = []
