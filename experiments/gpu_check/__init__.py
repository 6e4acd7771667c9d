"""Checks and times jaxfront on a GPU, in at most 9 minutes. See docs/kernels.md#the-gpu-check."""
