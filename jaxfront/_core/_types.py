"""Names for the two kinds of value that may truly be anything."""

from typing import Any

Json = Any
"""What `json.loads` returns."""

PyTree = Any
"""Leaves in any nest of containers that JAX knows."""
