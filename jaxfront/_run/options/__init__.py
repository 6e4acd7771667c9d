"""Options are frozen dataclasses, and flags, flagfiles and `--help` are made from them.

Each field has a `Role`, which tells workdirs, sweeps and `verify` what a change of it means.
"""

__all__: list[str] = []
