"""Moved."""

from jaxfront.kmeans._engines._interface import HOST_SPARE_NBYTES as HOST_SPARE_NBYTES
from jaxfront.kmeans._engines._interface import Hints as Hints
from jaxfront.kmeans._engines._interface import Moves as Moves
