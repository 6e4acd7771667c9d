"""What `train` reads, and how it draws from it.

`_interactions` and `_labels` read a user's file, and `_stdlib` makes the built-in data. `_pairs` splits the
interactions and draws each step's example, `_data` joins the two stages, and `_names` gives a finished run's
ids their names back.
"""

__all__: list[str] = []
