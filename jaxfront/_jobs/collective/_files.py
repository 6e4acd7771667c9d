"""The files that `collective measure` and `collective fit` write."""

PROFILE = "profile.json"  # In a workdir
DEFAULT_OUT = "collectives.json"  # Without one
