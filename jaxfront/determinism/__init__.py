"""Digests computed inside jit, a log of them, and a diff that finds where two runs part."""

from jaxfront.determinism import invariant
from jaxfront.determinism._checks._invariance import check_batch_invariance
from jaxfront.determinism._checks._repeatability import check_repeatability
from jaxfront.determinism._diff._diff import diff
from jaxfront.determinism._hash._digest import digest
from jaxfront.determinism._hash._fingerprint import Fingerprint, fingerprint
from jaxfront.determinism._hash._summary import Summary, summary
from jaxfront.determinism._log._recorder import Recorder
from jaxfront.determinism._trace._tap import tap

__all__ = [
    "Fingerprint",
    "Recorder",
    "Summary",
    "check_batch_invariance",
    "check_repeatability",
    "diff",
    "digest",
    "fingerprint",
    "invariant",
    "summary",
    "tap",
]
