"""Whether two partners agree, where either may be redacted. None means that it cannot be told.

Values under one key compare as they are. A clear value compares with a redacted one once it is redacted
alike, which takes the secret unless the other is only salted. Throughout, `key` is the user's own, if there
is one.
"""

import contextlib
import dataclasses
from typing import TypeGuard

from jaxfront.determinism._diff._rows import Row, record_of
from jaxfront.determinism._log import _redaction
from jaxfront.determinism._log._format import Record, statistic
from jaxfront.determinism._log._secret import Key

_REDACTED = '"figures":'
_ONE_HOT = '"figures":""'


def same_digest(a: Row, b: Row, key: Key | None) -> bool | None:
    if a.digest == b.digest:
        return True
    a_is_redacted = _REDACTED in a.statistics
    b_is_redacted = _REDACTED in b.statistics
    if not (a_is_redacted or b_is_redacted) or a.layout != b.layout:
        return False
    if a_is_redacted != b_is_redacted:
        return _matches_redacted(b, a, key) if a_is_redacted else _matches_redacted(a, b, key)
    is_keyed = _has_keyed_digest(a)
    if is_keyed != _has_keyed_digest(b):
        return False
    is_redacted_alike = a.key == b.key if is_keyed else _turn(a) == _turn(b)
    return False if is_redacted_alike else None


def same_argmax(a: Row, b: Row, key: Key | None) -> bool | None:
    if a.argmax.isdecimal():
        return has_argmax(b, int(a.argmax), key)
    if b.argmax.isdecimal():
        return has_argmax(a, int(b.argmax), key)
    return a.argmax == b.argmax if a.key == b.key else None


def has_argmax(row: Row, argmax: int, key: Key | None) -> bool | None:
    if row.argmax.isdecimal():
        return int(row.argmax) == argmax
    if not _opens(key, row):
        return None
    return _redaction.keyed_argmax(key, _place(row), _turn(row), argmax) == row.argmax.strip('"')


def decrypted_record(row: Row, key: Key | None) -> Record:
    """With its sum and maximum, if they are clear or under `key`."""
    record = record_of(row)
    if row.statistics == _ONE_HOT:
        return dataclasses.replace(record, sum=1.0, max=1.0)
    if record.figures and _opens(key, row):
        with contextlib.suppress(ValueError, OverflowError):  # The checksum reports such damage.
            total, peak = _redaction.decrypt_figures(key, record.digest, record.figures)
            return dataclasses.replace(record, sum=statistic(total), max=statistic(peak))
    return record


def printable_record(row: Row, key: Key | None) -> Record:
    """What a diff may print, since its output is passed on too: no token that the log hides."""
    record = decrypted_record(row, None if _has_integers(row) else key)
    return dataclasses.replace(record, argmax=None) if row.key else record


def _matches_redacted(clear: Row, redacted: Row, key: Key | None) -> bool | None:
    digest = clear.digest.strip('"')
    if not _has_keyed_digest(redacted):
        expected = _redaction.salted_digest(_place(redacted), _turn(redacted), digest)
    elif _opens(key, redacted):
        expected = _redaction.keyed_digest(key, _place(redacted), _turn(redacted), digest)
    else:
        return None
    return expected == redacted.digest.strip('"')


def _has_integers(row: Row) -> bool:
    return _redaction.is_integer(row.layout.removeprefix('"dtype":"'))


def _has_keyed_digest(redacted: Row) -> bool:
    """Or else it is only salted."""
    return _has_integers(redacted) or redacted.statistics == _ONE_HOT


def _opens(key: Key | None, row: Row) -> TypeGuard[Key]:
    return key is not None and key.id == row.key.partition("/")[0]


def _place(row: Row) -> str:
    return _redaction.place_of(row.step, row.stage, row.tensor, row.request, row.position)


def _turn(row: Row) -> int:
    return int(row.key.partition("/")[2] or 0)
