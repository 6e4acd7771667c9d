"""The command line: it parses flags, hands them down with the list of jobs, and prints what comes back.

Every job is a command. The modules here are the commands that work on any job's runs, and `doctor`.
`--help` imports them all, so each imports what is slow only when it runs.
"""

__all__: list[str] = []
