"""Makes anyone's text drawable, and fits it to a width. Lengths are in points."""

import bisect
import functools
import unicodedata

from jaxfront._figures._style import FONTS

_MOST_CHARACTERS = 1000


@functools.cache
def _drawable() -> frozenset[int]:
    from matplotlib import font_manager

    fonts = (font_manager.get_font(font_manager.findfont(family)) for family in FONTS)
    return frozenset(code for font in fonts for code in font.get_charmap())


def _escaped(text: str) -> str:
    """Escapes the characters that have no glyph, which would all be drawn as the same box."""
    return "".join(
        one if one.isprintable() and ord(one) in _drawable() else one.encode("unicode_escape").decode()
        for one in unicodedata.normalize("NFC", text)
    )


@functools.lru_cache(4096)
def width_of(text: str, size: float) -> float:
    from matplotlib.font_manager import FontProperties
    from matplotlib.textpath import text_to_path

    font = FontProperties(family=FONTS, size=size)
    return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]


def fitted(text: str, width: float, size: float, most_lines: int = 1) -> str:
    """Wraps `text`. What is still too long loses the middle of its last line, as names differ at the ends."""
    if len(text) > _MOST_CHARACTERS:
        text = f"{text[: _MOST_CHARACTERS // 2]}…{text[-_MOST_CHARACTERS // 2 :]}"
    rest = _escaped(text)
    lines: list[str] = []
    while width_of(rest, size) > width:
        if len(lines) == most_lines - 1:
            rest = _elided(rest, width, size)
            break
        stop = _line_end(rest, width, size)
        lines.append(rest[:stop])
        rest = rest[stop:].lstrip()
    return "\n".join([*lines, rest])


def _line_end(text: str, width: float, size: float) -> int:
    """The last space that fits, unless that leaves the line half empty. Then a word is broken."""
    stop = bisect.bisect(range(2, len(text)), width, key=lambda length: width_of(text[:length], size)) + 1
    space = text.rfind(" ", 0, stop + 1)
    return space if space > stop // 2 else stop


def _elided(text: str, width: float, size: float) -> str:
    def cut(kept: int) -> str:
        return f"{text[:kept]}…{text[len(text) - kept :]}"

    return cut(bisect.bisect(range(1, len(text) // 2), width, key=lambda kept: width_of(cut(kept), size)))
