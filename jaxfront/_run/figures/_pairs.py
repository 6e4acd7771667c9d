"""Which runs the divergence figures compare."""

import itertools
from collections.abc import Iterator, Sequence

from jaxfront._run.figures._figure import Omissions, grouped
from jaxfront._run.figures._labels import differing
from jaxfront._run.figures._stored_run import StoredRun, counted


def pairs(
    runs: Sequence[StoredRun], omissions: Omissions, *, across_sweeps: bool
) -> Iterator[tuple[StoredRun, StoredRun]]:
    """Runs on one input that differ only in incidental flags are compared with the first of them.

    A run that has no such partner is compared with the earlier run whose other flags are the nearest. Among
    more than two runs that takes `across_sweeps`, since a sweep's runs may be meant to part at once.
    """
    for group in grouped(runs, lambda run: (run.command, run.input_sha256)):
        incidental = group[0].incidental_flags
        distances = {pair: len(differing(pair, incidental)) for pair in itertools.permutations(group, 2)}
        unpaired = [run for run in group if all(distances[run, other] for other in group if other is not run)]
        takes_nearest = across_sweeps or len(group) <= 2
        if unpaired and not takes_nearest:
            omissions.add(
                f"Did not compare {counted(len(unpaired), 'run')} of {group[0].command} with no partner of "
                f"the same --{', --'.join(differing(group, incidental))}. To compare two, give only those."
            )
        for index, run in enumerate(group[1:], 1):
            nearest = min(group[:index], key=lambda other: distances[other, run])
            if not distances[nearest, run] or (run in unpaired and takes_nearest):
                yield nearest, run
