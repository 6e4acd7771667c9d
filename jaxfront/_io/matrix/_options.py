"""What a user may say about the files of a matrix."""

import dataclasses
from collections.abc import Sequence

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell

_FOR_TABLES = ("delimiter", "encoding", "header", "decimal", "footer")


@dataclasses.dataclass(frozen=True)
class Reading:
    """How to read a file. The fields are `open_matrix`'s keywords, and flags of the command."""

    select: str | Sequence[str] | None = None
    delimiter: str | None = None
    encoding: str | None = None
    header: bool | None = None
    decimal: str | None = None
    footer: int | None = None
    strict: bool = True

    def __post_init__(self) -> None:
        if self.footer is not None and (type(self.footer) is not int or self.footer < 0):
            raise InputError(f"{spell('footer', self.footer)} is no number of rows; give 0 or more.")

    def selected(self, names: Sequence[str]) -> list[str]:
        """The parts of `select`. One of `names` is not split at its commas."""
        if isinstance(self.select, str):
            return [self.select] if self.select in names else self.select.split(",")
        if not isinstance(self.select, Sequence) or not self.select:
            raise InputError(
                f"The value of {spell('select')} is {self.select!r}; give a name or a list of names."
            )
        return [str(part) for part in self.select]

    def refuse_all_but(self, *used: str, what: str) -> None:
        """Refuses the options that mean nothing for `what`."""
        for name in ("select", *_FOR_TABLES):
            if getattr(self, name) is not None and name not in used:
                raise InputError(f"{what}, so {spell(name)} means nothing; leave it out.")


class SharedReading(Reading):
    """Options that are given for several files at once, of which only some need be text."""

    def refuse_all_but(self, *used: str, what: str) -> None:
        super().refuse_all_but(*used, *_FOR_TABLES, what=what)
