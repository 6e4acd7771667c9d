"""The fingerprint log, which docs/formats.md defines: writing it without making a step wait, and reading it.

A call of the `Recorder` checks its arguments, starts the device's work and the transfers to the host
(`_transfer`), and queues an entry (`_entries`, `_token_entry`). `_slots` says which request and position each
part of a batch belongs to. Later calls turn the entries that are ready into lines (`_encoding`), in bursts,
and append them to the file (`_file`). Unless the log is clear, `_redaction` first replaces what would spell
the user's text, with the key from `_secret`.

`_format` has a type for each kind of line, and `_reader` parses a file into those, for `diff` and for
resuming.
"""

__all__: list[str] = []
