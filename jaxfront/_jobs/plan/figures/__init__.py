"""The figure of `plan`: planned MFU against the number of devices."""

__all__: list[str] = []
