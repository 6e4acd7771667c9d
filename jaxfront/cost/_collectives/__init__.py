"""How long a collective takes, from a cluster's measured timings or from its links.

Timings come from files (`readers`) or from the devices at hand (`_measure`), as a list of `Measurement`. A
`Profile` holds one fitted curve (`fit`) for each `Group` of devices that was measured. A `Network` is the
analytical model, for groups that were not. Both answer with a `Prediction`.
"""

__all__: list[str] = []
