"""The jobs: each joins some libraries into a command. `_registry` lists them, and they import no other.

To add one, make a folder whose `_job.py` has a subclass of `Job` (see `_run/_job.py`), and add its line to
`_registry.py`. A small job needs no more. A larger one has the same parts as the others:

    _job.py        The `Job`. `jaxfront --help` imports it, so it imports what is slow only when it runs.
    _options.py    Its flags.
    _files.py      The names of the files that it adds to a workdir.
    _input.py      Reads its input.
    _work.py       Takes the steps, and gives the results.
    _summary.py    The results as a person reads them.
    figures/       Its figures.
"""

__all__: list[str] = []
