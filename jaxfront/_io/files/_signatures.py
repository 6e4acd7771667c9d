"""Tells formats by their first bytes."""

import re

from jaxfront._core._errors import InputError

# The control byte tells Parquet from text whose first cell happens to start the same way.
_PARQUET = re.compile(rb"PAR1(\Z|[^\n]*[\x00-\x08\x15])")
_NEVER_READ = (
    (rb"PK\x03\x04", "an Excel workbook or a zip archive; save the sheet as CSV, or unpack the archive"),
    (rb"\xd0\xcf\x11\xe0", "an Excel workbook; save the sheet as CSV"),
    (rb"(?s).{257}ustar(\0|  \0)", "a tar archive; unpack it first"),
    (rb"%%MatrixMarket", "a Matrix Market file; save it as .npy, or give scipy.io.mmread's result"),
    (rb"version https://git-lfs", "a Git LFS pointer; fetch the data with `git lfs pull`"),
)
_MARKUP = (
    (rb'[\s\[]*\{\s*"|\s*\[\s*\[', "JSON; save it as CSV or Parquet"),
    (rb"(?i)\s*<(\?xml|!doctype|html)", "a web page or XML; save the data as CSV or Parquet"),
)


def is_parquet(head: bytes) -> bool:
    return _PARQUET.match(head) is not None


def refuse_other_formats(head: bytes, *, any_text: bool = False) -> None:
    """Names a format that nothing here reads. With `any_text`, JSON and markup are not among those."""
    for signature, problem in _NEVER_READ if any_text else _NEVER_READ + _MARKUP:
        if re.match(signature, head):
            raise InputError(f"this is {problem}.")
