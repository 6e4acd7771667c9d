"""One file of a user's, as bytes or as text.

`_stream` opens it and undoes its compression, `_signatures` tells its format, and `_text` decodes it. What
cannot be read from start to end is read by `_data_file`, if need be from a copy that `_scratch` holds.
"""

__all__: list[str] = []
