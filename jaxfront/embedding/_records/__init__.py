"""Records in host memory, for the host tier and the CPU's cache alike.

A record is a row followed by its optimizer state, as 32-bit words. It moves between the tiers as one. A slot
is a record's number within its tier, and a slot of -1 is none.
"""

__all__: list[str] = []
