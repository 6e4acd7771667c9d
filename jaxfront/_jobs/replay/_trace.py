"""Moved."""

from jaxfront._jobs.replay.trace._read import Trace, TraceFormat, read_trace  # noqa: F401
