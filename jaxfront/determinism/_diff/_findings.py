"""What `diff` keeps of the pairs as they go by: the earliest difference, and each request's state."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from jaxfront.determinism._diff._matching import same_argmax, same_digest
from jaxfront.determinism._diff._pairing import Pair
from jaxfront.determinism._diff._results import Basis, RequestComparison
from jaxfront.determinism._diff._rows import Row, value_of
from jaxfront.determinism._log._format import role
from jaxfront.determinism._log._secret import Key


class Rank(NamedTuple):
    """Orders differences. `number` is the record's in its log.

    A request that diverges often ends elsewhere, so its missing records are effects, not causes, and come
    last. So does the lack of FastDeploy's probabilities, which are optional.
    """

    is_effect: bool
    step: float
    number: int


class Finding(NamedTuple):
    """A record that differs from its `partner` in the second log, or that only one `log` (0 or 1) holds."""

    row: Row
    partner: Row | None
    log: int
    rank: Rank


class Findings:
    """Reads all `pairs`. As in a row, a request is its JSON, and "" stands for whole tensors.

    Attributes:
        first: the earliest difference.
        compared: the number of pairs whose digests were compared.
        uncompared: as in `Comparison`, as the keys of a dictionary.
        requests: in the order in which they were met. Their `inputs_differ` is left for the caller.
        first_differing_input: for each request whose tensors named `inputs` were compared,
            the lowest position, or else step, at which one differs. Infinite if none does.
        first_unknown_input: the same, for the lowest that could not be compared.
    """

    def __init__(self, pairs: Iterable[Pair], basis: Basis, key: Key | None) -> None:
        self.key = key
        self.first: Finding | None = None
        self.compared = 0
        self.uncompared: dict[str, None] = {}
        self.requests: dict[str, RequestComparison] = {}
        self.first_differing_input: dict[str, float] = {}
        self.first_unknown_input: dict[str, float] = {}
        self._basis = basis
        self._rank = Rank(True, math.inf, 0)
        self._has_logits = False
        for number, a, b in pairs:
            if a and b:
                self._add_pair(number, a, b)
            elif row := a or b:
                self._add_unpaired(number, row, log=0 if a else 1)

    def request(self, request: str) -> RequestComparison:
        if request not in self.requests:
            self.requests[request] = RequestComparison(value_of(request))
        return self.requests[request]

    def leave_out(self, what: str, request: str) -> None:
        """Notes something that the logs' secrets keep from being compared."""
        self.uncompared[what] = None
        if request:
            self.request(request).fully_compared = False

    def _add_unpaired(self, number: int, row: Row, log: int) -> None:
        is_optional = self._basis == "md5" and _kind_of(row.tensor) == "probs"
        rank = Rank(bool(row.request) or is_optional, int(row.step), number)
        if rank < self._rank:
            self._set_first(Finding(row, None, log, rank))
        if row.request:
            self.request(row.request).identical = False

    def _add_pair(self, number: int, a: Row, b: Row) -> None:
        # This runs for every record, so it reads each field once and calls out only where it must.
        step, _, tensor, _, request, position, digest, _, argmax, key_id = a
        kind = _kind_of(tensor)
        same = digest == b.digest or same_digest(a, b, self.key)
        if same is None:
            self.leave_out(value_of(tensor), request)
            if kind == "inputs":
                _lower(self.first_unknown_input, request, int(position or step))
            return
        self.compared += 1
        differs = not same or (self._basis == "figures" and self._argmax_differs(a, b))
        if differs and (rank := (False, int(step), number)) < self._rank:
            self._set_first(Finding(a, b, 0, Rank(*rank)))
        if kind == "inputs":
            _lower(self.first_differing_input, request, int(position or step) if differs else math.inf)
        if not request:
            return
        state = self.requests.get(request) or self.request(request)
        state.records += 1
        if differs:
            state.identical = False
        if not position:
            return
        if kind == "logits" and not self._has_logits:
            self._count_only_logits()
        index = int(position)
        if state.last_position is None or index > state.last_position:
            state.last_position = index
        if not differs:
            return
        if state.first_position is None or index < state.first_position:
            state.first_position = index
        if argmax == b.argmax and key_id == b.key:
            return
        if (kind == "logits" or not self._has_logits) and self._argmax_differs(a, b):
            known = state.first_argmax_position
            state.first_argmax_position = index if known is None else min(known, index)

    def _count_only_logits(self) -> None:
        """Until the logs showed logits, any tensor's argmax stood for the token."""
        self._has_logits = True
        for request in self.requests.values():
            request.first_argmax_position = None

    def _argmax_differs(self, a: Row, b: Row) -> bool:
        same = same_argmax(a, b, self.key)
        if same is None:
            self.leave_out("argmax", a.request)
        return same is False

    def _set_first(self, finding: Finding) -> None:
        self.first = finding
        self._rank = finding.rank


@functools.lru_cache(maxsize=4096)
def _kind_of(tensor: str) -> str:
    """By a tensor's name as JSON: "inputs", "logits", "probs" or "other"."""
    name = value_of(tensor)
    if name.partition("/")[0] == "inputs":
        return "inputs"
    return role(name) if role(name) in ("logits", "probs") else "other"


def _lower(lowest: dict[str, float], request: str, value: float) -> None:
    lowest[request] = min(lowest.get(request, math.inf), value)
