"""What a column's name says that it holds.

A reader may take a column because it is the only one left. It must not if the name says that it holds
something else: in `item_id,rating`, the ratings are no users.
"""

import re

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._io.tabular._columns import Tabular

USER_WORDS = ("user", "customer", "member", "reviewer", "visitor")
ITEM_WORDS = ("item", "product", "movie", "book", "song", "track", "artist", "article", "video", "business")

_USERS = "|".join([*USER_WORDS, "viewer", "buyer", "client", "listener", "reader", "shopper"])
_ITEMS = "|".join([*ITEM_WORDS, "film", "album", "game", "title", "genre", "category"])
_ID_WORDS = "id|idx|uuid|key|code|hash|name|no|nr|number"
_NOUNS = {
    "users": f"uid|({_USERS})({_ID_WORDS})?",
    "items": f"iid|asin|isbn|sku|({_ITEMS})({_ID_WORDS})?",
    "times": "timestamp|(date|unix|play)?time|date|year|ts|epoch|at",
    "measurements": (
        "rating|star|score|grade|weight|(play|view|click)?count|cnt|quantity|qty|amount|price|cost|total|"
        "frequency|freq|duration|latency|second|size|n?byte|length|age|plays|views|clicks|reward|probability"
    ),
    "answers": (
        "answer|response|completion|output|solution|label|feedback|outcome|click|clicked|like|liked|"
        "purchased|bought|viewed|watched|played"
    ),
    "settings": "system|stop|temperature|temp|penalty",
    "values": "value",
}
# Spark calls the lines of any text file `value`, so ids and prompts may have that name.
_REFUSED_FOR = {
    "users": {"items", "times", "measurements", "answers", "values"},
    "items": {"users", "times", "measurements", "answers", "values"},
    "ids": {"times", "measurements"},
    "prompts": {"times", "measurements", "answers", "settings"},
}


def name_words(name: str) -> list[str]:
    """`account` and `no` for `AccountNo.`"""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def other_meaning(name: str, wanted: str) -> str | None:
    """What a column of this name holds, if that cannot be the `wanted` users, items, ids or prompts.

    The last word that has a meaning decides, so `user_rating` holds ratings and `rated_movie` items. The id
    of a measurement is no measurement.
    """
    is_id = False
    for word in reversed(name_words(name)):
        for meaning in ("users", "items") if is_id else _NOUNS:
            if re.fullmatch(f"({_NOUNS[meaning]})s?", word):
                return meaning if meaning in _REFUSED_FOR[wanted] else None
        is_id = is_id or bool(re.fullmatch(f"({_ID_WORDS})s?", word))
    return None


def refuse_other_meaning(table: Tabular, index: int, wanted: str, option: str) -> None:
    """For a column that neither `option` nor a usual name chose."""
    if table.names and (meaning := other_meaning(table.names[index], wanted)):
        raise InputError(
            f"{table.label(index)} is named like {meaning}, so it is not taken for the {wanted}; set "
            f"{spell(option)} to one of these: {table.listing()}."
        )
