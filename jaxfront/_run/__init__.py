"""The `Job` protocol, and all that is written once against it. Nothing here names a job or a job's files.

    _job.py       The protocol. Start here.
    _runner.py    Runs a job, resumes it, or gives its stored results. `Run` is what the job is handed.
    _steps.py     What a job with steps logs, and a checkpoint for a small state.
    _diff.py      Compares two runs.
    _verify.py    Runs a finished run again, and compares.
    options/      Dataclasses as flags and flagfiles, and the options that several jobs have.
    workdir/      A run's folder: its files, who may start or resume in it, and earlier releases' folders.
    launch/       Devices and processes.
    sweep/        One run for each combination of some flags.
    figures/      Finds runs, and draws the figures that their jobs declare.

`cli` hands down the list of jobs. Modules that `jaxfront --help` imports (`_job`, `_outcome`, `_progress`,
`options/`, `launch/_options` and `sweep/_points`) import neither JAX nor NumPy.
"""

__all__: list[str] = []
