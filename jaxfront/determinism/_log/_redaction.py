"""What a default log writes in place of the values that would spell its text. docs/formats.md defines it.

Every hash covers the record's place, which it shares with its partner in another log and with no record at
another position. So partners can be compared, and equal tokens at two positions look unrelated.
"""

import collections
import enum
import hashlib
import math
import struct
from collections.abc import Iterable

from jaxfront.determinism._log._format import Record, role, to_json
from jaxfront.determinism._log._secret import Key

_SUM_AND_MAX = struct.Struct(">2f")


class Protection(enum.Enum):
    """What becomes of a record's digest. Its sum and maximum are encrypted unless the digest is open."""

    OPEN = enum.auto()
    # An embedding depends on its token alone, so equal digests would show equal tokens. Hashed with its place
    # but no key, it stays comparable for everybody.
    SALTED = enum.auto()
    # Integers can be found by trying them.
    KEYED = enum.auto()
    # Keyed too. Its sum and maximum are known, and their absence tells it from a salted record.
    ONE_HOT = enum.auto()


def protection_of(name: str, dtype: str, shape: tuple[int, ...], *, has_request: bool) -> Protection:
    """What a tensor's records get, unless one turns out to be one-hot."""
    if role(name) in ("logits", "probs"):
        return Protection.OPEN
    if is_integer(dtype):
        return Protection.KEYED
    is_one_row = len(shape) > 1 and math.prod(shape[:-1]) == 1
    return Protection.SALTED if has_request or is_one_row else Protection.OPEN


def is_one_hot(total: float, peak: float) -> bool:
    """As the probabilities of greedy decoding are. The digest of such a row is found by trying each token.

    The last bits of a sum depend on the batch, so they do not count.
    """
    return peak == 1 and abs(total - 1) < 1e-3


def is_integer(dtype: str | None) -> bool:
    return dtype is not None and dtype.startswith(("int", "uint", "bool"))


def place_of(step: int | str, stage: str, tensor: str, request: str, position: int | str) -> str:
    """Takes a record's fields as JSON, each "" if absent. A request's step and stage depend on its batch."""
    return f"{request} {position} {tensor}" if request else f"@{step} {stage} {tensor}"


def salted_digest(place: str, turn: int, digest: str) -> str:
    return hashlib.blake2b(f"{place} {turn} {digest}".encode(), digest_size=8).hexdigest()


def keyed_digest(key: Key, place: str, turn: int, digest: str) -> str:
    return key.mac(f"digest {place} {turn} {digest}")


def keyed_argmax(key: Key, place: str, turn: int, argmax: int) -> str:
    return key.mac(f"argmax {place} {turn} {argmax}")


def keyed_range(key: Key, request: str, start: int, tokens: Iterable[int]) -> str:
    """A sum over the tokens, lane by lane, so that those of adjacent ranges add up to that of their union.

    `request` is JSON.
    """
    first = second = 0
    for position, token in enumerate(tokens, start):
        term = int(key.mac(f"token {request} {position} {token}"), 16)
        first += term >> 32
        second += term
    return f"{first % 2**32:08x}{second % 2**32:08x}"


def encrypt_figures(key: Key, digest: str, total: float, peak: float) -> str:
    """The `figures` of a record whose `digest`, as written, is not open."""
    return f"{key.mask(digest, int.from_bytes(_SUM_AND_MAX.pack(total, peak))):016x}"


def decrypt_figures(key: Key, digest: str, figures: str) -> tuple[float, float]:
    """The sum and the maximum."""
    return _SUM_AND_MAX.unpack(key.mask(digest, int(figures, 16)).to_bytes(8))


class Redactor:
    """The key of one log, and the turns of its records, which must be taken in the order of writing.

    Records without a position may share a place: a request's, and a whole tensor's within a step. Their
    turn, which counts them, tells them apart.
    """

    def __init__(self, key: Key) -> None:
        self.key = key
        self._request_turns: collections.Counter[str] = collections.Counter()
        self._step_turns: dict[str, int] = {}
        self._step = -1

    def replay(self, record: Record) -> None:
        """Counts a request's record that a resumed log keeps."""
        if record.position is None:
            self.take_request_turn(place_of("", "", to_json(record.tensor), to_json(record.request), ""))

    def take_request_turn(self, place: str) -> int:
        self._request_turns[place] += 1
        return self._request_turns[place] - 1

    def take_step_turn(self, step: int, place: str) -> int:
        if step != self._step:
            self._step = step
            self._step_turns.clear()
        turn = self._step_turns[place] = self._step_turns.get(place, -1) + 1
        return turn
