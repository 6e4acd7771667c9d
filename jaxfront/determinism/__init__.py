"""Digests computed inside jit, a log of them, and a diff that finds where two runs part."""

from jaxfront.determinism import invariant
from jaxfront.determinism._checks._invariance import check_batch_invariance
from jaxfront.determinism._checks._repeatability import check_repeatability
from jaxfront.determinism._checks._self_check import DeviceCheck, check_device
from jaxfront.determinism._checks._verdict import Operation, Verdict
from jaxfront.determinism._diff._diff import Comparison, Difference, diff
from jaxfront.determinism._diff._pairing import RequestComparison
from jaxfront.determinism._diff._spans import Agreement, Span, diff_spans
from jaxfront.determinism._hash._digest import digest, digest_rows, hex_digest
from jaxfront.determinism._hash._fingerprint import Fingerprint, fingerprint
from jaxfront.determinism._hash._summary import Summary, summary
from jaxfront.determinism._log._environment import describe_environment
from jaxfront.determinism._log._paths import find_logs, log_name
from jaxfront.determinism._log._recorder import Recorder
from jaxfront.determinism._trace._tap import tap

__all__ = [
    "Agreement",
    "Comparison",
    "DeviceCheck",
    "Difference",
    "Fingerprint",
    "Operation",
    "Recorder",
    "RequestComparison",
    "Span",
    "Summary",
    "Verdict",
    "check_batch_invariance",
    "check_device",
    "check_repeatability",
    "describe_environment",
    "diff",
    "diff_spans",
    "digest",
    "digest_rows",
    "find_logs",
    "fingerprint",
    "hex_digest",
    "invariant",
    "log_name",
    "summary",
    "tap",
]
