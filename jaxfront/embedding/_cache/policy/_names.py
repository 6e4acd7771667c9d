"""The policies' names, and the codes by which kernels know them."""

from jaxfront._core._errors import InputError

POLICIES = ("lru", "lfu", "decay")
"""The names of the eviction policies."""

LRU, LFU, DECAY = range(len(POLICIES))


def policy_code(name: object) -> int:
    if not isinstance(name, str) or name not in POLICIES:
        raise InputError(f"policy is {name!r}. Give one of {', '.join(map(repr, POLICIES))}.")
    return POLICIES.index(name)
