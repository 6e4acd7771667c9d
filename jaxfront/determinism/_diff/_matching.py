"""Whether two partners agree, where either may be hidden. None means that it cannot be told.

Values under one key compare as they are. A clear value compares with a hidden one once it is hidden alike,
which takes the secret unless the other is only salted.
"""

import contextlib

from jaxfront.determinism._diff._rows import (
    ARGMAX,
    DIGEST,
    FIGURES,
    KEY,
    LAYOUT,
    POSITION,
    REQUEST,
    STAGE,
    STEP,
    TENSOR,
    Record,
    Row,
    record_of,
    value_of,
)
from jaxfront.determinism._log import _hiding
from jaxfront.determinism._log._format import figure
from jaxfront.determinism._log._secret import Key

_HIDDEN_FIGURES = '"figures":'


def same_digest(a: Row, b: Row, key: Key | None) -> bool | None:
    """`key` is the user's own."""
    if a[DIGEST] == b[DIGEST]:
        return True
    if not _is_hidden(b):
        a, b = b, a
    if not _is_hidden(b) or a[LAYOUT] != b[LAYOUT]:
        return False
    is_keyed = _is_keyed(b)
    if _is_hidden(a):
        if _is_keyed(a) != is_keyed:
            return False
        is_alike = a[KEY] == b[KEY] if is_keyed else _turn(a) == _turn(b)
        return False if is_alike else None
    clear = _place(b), _turn(b), value_of(a[DIGEST])
    if not is_keyed:
        return _hiding.salted_digest(*clear) == value_of(b[DIGEST])
    if key is None or key.id != _key_id(b):
        return None
    return _hiding.keyed_digest(key, *clear) == value_of(b[DIGEST])


def same_argmax(a: Row, b: Row, key: Key | None) -> bool | None:
    if a[ARGMAX].isdecimal():
        return has_argmax(b, int(a[ARGMAX]), key)
    if b[ARGMAX].isdecimal():
        return has_argmax(a, int(b[ARGMAX]), key)
    return a[ARGMAX] == b[ARGMAX] if a[KEY] == b[KEY] else None


def has_argmax(row: Row, argmax: int, key: Key | None) -> bool | None:
    if row[ARGMAX].isdecimal():
        return int(row[ARGMAX]) == argmax
    if key is None or key.id != _key_id(row):
        return None
    return _hiding.keyed_argmax(key, _place(row), _turn(row), argmax) == value_of(row[ARGMAX])


def decrypted_record(row: Row, key: Key | None) -> Record:
    """With its sum and maximum if they are clear or under `key`."""
    record = record_of(row)
    if row[FIGURES] == _hiding.POINT_MASS_FIGURES:
        return record._replace(sum=1.0, max=1.0)
    if _is_hidden(row) and key and key.id == _key_id(row):
        figures = row[FIGURES].removeprefix(_HIDDEN_FIGURES).strip('"')
        with contextlib.suppress(ValueError, OverflowError):  # The checksum reports such damage.
            total, peak = map(figure, _hiding.decrypted_figures(key, record.digest, figures))
            record = record._replace(sum=total, max=peak)
    return record


def shown_record(row: Row, key: Key | None) -> Record:
    """What a diff may print, since its output is passed on too: no token that the log hides."""
    record = decrypted_record(row, None if _has_integers(row) else key)
    return record._replace(argmax=None) if row[KEY] else record


def _has_integers(row: Row) -> bool:
    return _hiding.is_integer(row[LAYOUT].removeprefix('"dtype":"'))


def _is_keyed(row: Row) -> bool:
    """Of a hidden record, whether its digest is keyed and not just salted."""
    return _has_integers(row) or row[FIGURES] == _hiding.POINT_MASS_FIGURES


def _is_hidden(row: Row) -> bool:
    return row[FIGURES].startswith(_HIDDEN_FIGURES)


def _place(row: Row) -> str:
    return _hiding.place_of(row[STEP], row[STAGE], row[TENSOR], row[REQUEST], row[POSITION])


def _key_id(row: Row) -> str:
    return row[KEY].partition("/")[0]


def _turn(row: Row) -> int:
    return int(row[KEY].partition("/")[2] or 0)
