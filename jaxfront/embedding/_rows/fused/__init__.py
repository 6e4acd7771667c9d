"""The optimizer's step as one loop that updates records in place, for the "cpu" implementation.

`_translation` turns the step's jaxpr into a program, and `_program` compiles that. They cover float32 state
with arithmetic, roots, comparisons and row sums, as in SGD, Adagrad, RMSProp, Adam, AdamW and Lion. Any other
optimizer runs through XLA on a copy of the batch's records, which is slower. The two round differently, so
"cpu" and "xla" agree closely and not bit for bit.
"""

__all__: list[str] = []
