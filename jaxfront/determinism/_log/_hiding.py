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
from typing import TypeAlias

from jaxfront.determinism._log._format import Line, figure_json, is_record, role, to_json
from jaxfront.determinism._log._secret import Key

# A record's digest, sum, maximum and argmax.
Values: TypeAlias = tuple[str, float, float, int]

POINT_MASS_FIGURES = '"figures":""'
_FIGURES = struct.Struct(">2f")


class Exposure(enum.Enum):
    """What becomes of a record's digest. Its sum and maximum are encrypted unless the digest is open."""

    OPEN = enum.auto()
    # An embedding depends on its token alone, so equal digests would show equal tokens. Hashed with its place
    # but no key, it stays comparable for everybody.
    SALTED = enum.auto()
    # Integers can be found by trying them.
    KEYED = enum.auto()
    # Keyed too. Its figures are known, and their absence tells it from a salted record.
    POINT_MASS = enum.auto()


def exposure_of(name: str, dtype: str, shape: tuple[int, ...], *, has_request: bool) -> Exposure:
    """That of a tensor's records, unless one is a point mass."""
    if role(name) in ("logits", "probs"):
        return Exposure.OPEN
    if is_integer(dtype):
        return Exposure.KEYED
    is_one_row = len(shape) > 1 and math.prod(shape[:-1]) == 1
    return Exposure.SALTED if has_request or is_one_row else Exposure.OPEN


def is_point_mass(values: Values) -> bool:
    """As the probabilities of greedy decoding are. The digest of such a row is found by trying each token.

    The last bits of a sum depend on the batch, so they do not count.
    """
    _, total, peak, _ = values
    return peak == 1 and abs(total - 1) < 1e-3


def is_integer(dtype: object) -> bool:
    return str(dtype).startswith(("int", "uint", "bool"))


def place_of(step: int | str, stage: str, tensor: str, request: str, position: int | str) -> str:
    """Takes a record's fields as JSON, each "" if absent. A request's step and stage depend on its batch."""
    return f"{request} {position} {tensor}" if request else f"@{step} {stage} {tensor}"


def salted_digest(place: str, turn: int, digest: str) -> str:
    return hashlib.blake2b(f"{place} {turn} {digest}".encode(), digest_size=8).hexdigest()


def keyed_digest(key: Key, place: str, turn: int, digest: str) -> str:
    return key.tag(f"digest {place} {turn} {digest}")


def keyed_argmax(key: Key, place: str, turn: int, argmax: int) -> str:
    return key.tag(f"argmax {place} {turn} {argmax}")


def keyed_range(key: Key, request: str, start: int, tokens: Iterable[int]) -> str:
    """A sum over the tokens, lane by lane, so that those of adjacent ranges add up to that of their union."""
    first = second = 0
    for position, token in enumerate(tokens, start):
        term = int(key.tag(f"token {request} {position} {token}"), 16)
        first += term >> 32
        second += term
    return f"{first % 2**32:08x}{second % 2**32:08x}"


def decrypted_figures(key: Key, digest: str, figures: str) -> tuple[float, float]:
    """The sum and the maximum of a record whose `digest` is not open."""
    return _FIGURES.unpack(key.mask(digest, int(figures, 16)).to_bytes(8))


def clear_fields(digest: str, total: float, peak: float, argmax: int | str) -> str:
    return f'"digest":"{digest}","sum":{figure_json(total)},"max":{figure_json(peak)},"argmax":{argmax}'


class Hider:
    """Hides the records of one log, in the order in which they are written.

    Records without a position may share a place: a request's, and a whole tensor's within a step. Their
    turn, which counts them, tells them apart.
    """

    def __init__(self, key: Key) -> None:
        self.key = key
        self._request_turns: collections.Counter[str] = collections.Counter()
        self._step_turns: dict[str, int] = {}
        self._step = -1

    def replay(self, line: Line) -> None:
        """Counts a line that a resumed log keeps."""
        if is_record(line) and line.get("request") is not None and line.get("position") is None:
            self.request_turn(place_of("", "", to_json(line["tensor"]), to_json(line["request"]), ""))

    def request_turn(self, place: str) -> int:
        self._request_turns[place] += 1
        return self._request_turns[place] - 1

    def step_turn(self, step: int, place: str) -> int:
        if step != self._step:
            self._step = step
            self._step_turns.clear()
        turn = self._step_turns[place] = self._step_turns.get(place, -1) + 1
        return turn

    def fields(self, exposure: Exposure, place: str, turn: int, values: Values) -> str:
        """As `clear_fields(*values)`, hidden."""
        digest, total, peak, argmax = values
        key = self.key
        key_id = f"{key.id}/{turn}" if turn else key.id
        ending = f'"{keyed_argmax(key, place, turn, argmax)}","key":"{key_id}"'
        if exposure is Exposure.OPEN:
            return clear_fields(digest, total, peak, ending)
        if exposure is Exposure.SALTED:
            digest = salted_digest(place, turn, digest)
        else:
            digest = keyed_digest(key, place, turn, digest)
        if exposure is Exposure.POINT_MASS:
            return f'"digest":"{digest}",{POINT_MASS_FIGURES},"argmax":{ending}'
        figures = key.mask(digest, int.from_bytes(_FIGURES.pack(total, peak)))
        return f'"digest":"{digest}","figures":"{figures:016x}","argmax":{ending}'
