"""KMeans as `jaxfront._dispatch` knows it."""

from jaxfront._dispatch import Op

ASSIGNMENT = Op("KMeans")
