"""`jaxfront train`, the main job: a recommender on a tiered table, which uses all four libraries.

`input/` turns interactions into pairs and draws each step's example. `_model` and `_step` are the pure core,
`_sharding` lays a step out on a mesh, and `_trainer` is the loop with its checkpoints and clock. `analysis/`
works on the trained model, and `_work` runs these stages in order.
"""

__all__: list[str] = []
