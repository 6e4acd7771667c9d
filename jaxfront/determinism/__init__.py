"""Shows that two runs computed the same bits, finds where they did not, and removes the cause.

`digest`, `fingerprint` and `summary` hash arrays inside jit. A `Recorder` logs them without making the step
wait, and `diff` compares two logs. `tap` narrows a difference down to a layer, and `check_batch_invariance`
and `check_repeatability` to an operation. The ops of `invariant` give a row the same bits in any batch.
"""

from jaxfront.determinism import invariant
from jaxfront.determinism._checks._invariance import check_batch_invariance
from jaxfront.determinism._checks._repeatability import check_repeatability
from jaxfront.determinism._checks._self_check import DeviceCheck, check_device
from jaxfront.determinism._checks._verdict import Operation, Verdict
from jaxfront.determinism._diff._compare import diff
from jaxfront.determinism._diff._results import Comparison, Difference, RequestComparison
from jaxfront.determinism._diff._spans import Agreement, Span, diff_spans
from jaxfront.determinism._hash._digest import digest, digest_rows, hex_digest
from jaxfront.determinism._hash._fingerprint import Fingerprint, fingerprint
from jaxfront.determinism._hash._summary import Summary, summary
from jaxfront.determinism._log._environment import describe_environment
from jaxfront.determinism._log._file import find_logs, log_name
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
