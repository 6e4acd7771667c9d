"""The cache as `jaxfront._dispatch` knows it."""

from jaxfront._dispatch import Op

CACHE = Op("The embedding cache")
