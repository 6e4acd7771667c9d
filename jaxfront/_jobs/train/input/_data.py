"""The main job's data, in the form that it keeps while it trains."""

import dataclasses

import pyarrow as pa

from jaxfront._jobs.train._memory import release_idle_memory
from jaxfront._jobs.train._options import TrainOptions
from jaxfront._jobs.train.input._interactions import Interactions, read_interactions
from jaxfront._jobs.train.input._pairs import Pairs
from jaxfront._jobs.train.input._stdlib import stdlib_interactions
from jaxfront._run._progress import progress, say

_UNANNOUNCED_SECONDS, _ANNOUNCED_ROWS = 2, 5_000_000


@dataclasses.dataclass(frozen=True)
class TrainInput:
    """The rows as they were read and the users' names are left out: they would take more than all the rest.

    Attributes:
        source: One line that says where the data came from.
        sha256: The interactions' checksum.
        rows: Their number, with repeats.
        pairs: The distinct ones, split as the options said.
        item_names: The items' ids, as the data spells them.
    """

    source: str
    sha256: str
    rows: int
    pairs: Pairs
    item_names: pa.Array


def read_data(options: TrainOptions) -> TrainInput:
    data = interactions_of(options)
    release_idle_memory()
    for note in data.notes:
        say(note)
    if len(data.users) >= _ANNOUNCED_ROWS:
        say(f"Sorting and splitting {len(data.users):,} interactions")
    pairs = Pairs.split(data, most_held_out=options.eval_pairs, seed=options.seed)
    return TrainInput(data.source, data.checksum(), len(data.users), pairs, data.item_names)


def interactions_of(options: TrainOptions) -> Interactions:
    if options.data is None:
        say("Reading the standard library")
        return stdlib_interactions()
    with progress("read", unit="row", unit_scale=True, delay=_UNANNOUNCED_SECONDS) as bar:
        return read_interactions(
            options.data,
            user_column=options.user_column,
            item_column=options.item_column,
            label_column=options.label_column,
            ids=options.ids,
            delimiter=options.delimiter,
            encoding=options.encoding,
            header=options.header,
            on_block=bar.update,
        )
