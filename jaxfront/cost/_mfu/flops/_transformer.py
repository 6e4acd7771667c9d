"""The usual formula for a transformer's FLOPs."""

import math

from jaxfront._core._errors import InputError, positive_number, whole_number


def transformer_flops(
    parameters: float,
    *,
    layers: int | None = None,
    attention_dim: int | None = None,
    sequence_length: int | None = None,
) -> float:
    """Returns the FLOPs that training a transformer takes for each token: 6 N + 12 L H Q T, as in PaLM.

    Args:
        parameters: N. For a mixture of experts, those that one token uses.
        layers: L. Without it and the next two, attention scores are left out.
        attention_dim: H Q, the number of query heads times the size of one.
        sequence_length: T.

    Example:
        >>> from jaxfront import cost
        >>> cost.transformer_flops(1000, layers=2, attention_dim=8, sequence_length=10)
        7920
    """
    dense = 6 * positive_number("parameters", parameters)
    sizes = {"layers": layers, "attention_dim": attention_dim, "sequence_length": sequence_length}
    missing = [name for name, size in sizes.items() if size is None]
    if len(missing) == len(sizes):
        return dense
    if missing:
        raise InputError(
            f"Attention's FLOPs also need {' and '.join(missing)}; give all three sizes or none."
        )
    return dense + 12 * math.prod(whole_number(name, size, minimum=1) for name, size in sizes.items())
