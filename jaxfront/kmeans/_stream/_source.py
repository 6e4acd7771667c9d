"""Moved."""

from jaxfront.kmeans._points._source import Source as Source
from jaxfront.kmeans._points._source import read_only as read_only
