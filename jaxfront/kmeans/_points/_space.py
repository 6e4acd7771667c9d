"""Moved."""

from jaxfront.kmeans._points._rows import unit_rows as unit_rows
