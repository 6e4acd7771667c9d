"""Reads users' files, and writes ours.

    files/    one file as bytes or text: compression, encodings, signatures, temporary copies
    shards/   the files behind a folder or a pattern
    tabular/  Parquet and delimited text as named columns, and their cells as numbers or ids
    matrix/   any file of vectors as rows of numbers
    store/    what we write: atomic writes, locks, documents and checkpoints

Each of the first four builds on those above it. A reader of a new kind of data lives with the job or library
that needs it: it calls `tabular`, and only picks its columns. A new format of vectors is a line in
`matrix/_formats.py`.

Libraries do the parsing: `webencodings` decodes text, Arrow parses Parquet and regular rows of text, and the
`csv` module the other rows. Our code decides which column is which, and when a file is ambiguous. Every
reader keeps three rules:

- What could mean two things raises an `InputError` that names the option which settles it.
- What is skipped or inferred gets a sentence in `notes`, a list that the caller shows to the user.
- An option is named through `_core._spelling.spell`, which gives a keyword in Python and a flag under the
  command.
"""

__all__: list[str] = []
