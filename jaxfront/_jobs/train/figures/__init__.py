"""The figures of `train`: loss and throughput by step, and the roofline."""

__all__: list[str] = []
