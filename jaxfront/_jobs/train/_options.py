"""The main job's options."""

import dataclasses
import math
import os
from typing import Self, TypedDict

from jaxfront._core._errors import InputError
from jaxfront._run.launch._options import DEVICES_HELP, ProcessFlags
from jaxfront._run.options._collectives import NetworkFlags
from jaxfront._run.options._flags import Role, option, storable_delimiter, with_role
from jaxfront._run.options._shared import BUCKET_ROWS, POLICIES, ids_option, workdir_option

CACHE_FLAGS = ("cache_rows", "policy")
_DEFAULT_EPOCHS = 12
_FEWEST_STEPS, _MOST_STEPS = 3000, 30_000


class DiskTier(TypedDict, total=False):
    host_rows: int
    disk: os.PathLike[str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainOptions:
    data: str | None = option(
        None,
        Role.INPUT,
        "A CSV, TSV or Parquet file with a row for each (user, item) interaction, or a folder of such "
        "shards. Default: which function of Python's standard library uses which identifier.",
    )
    user_column: str | None = option(None, Role.INPUT, "A name, or a position from 1. Default: a usual name.")
    item_column: str | None = option(None, Role.INPUT, "A name, or a position from 1. Default: a usual name.")
    label_column: str | None = option(
        None,
        Role.INPUT,
        "Keep only the rows where this column is true or above 0, or 'none' to take every row. Default: "
        "a column such as 'click' that says no is refused.",
    )
    ids: str | None = ids_option()
    delimiter: str | None = option(None, Role.INPUT, "What separates columns, or 'tab'. Default: detected.")
    encoding: str | None = option(None, Role.INPUT, "Of a text with no byte-order mark. Default: UTF-8.")
    header: bool | None = option(None, Role.INPUT, "Whether a row names the columns. Default: detected.")

    steps: int | None = option(
        None,
        Role.LENGTH,
        f"Training steps. Default: {_DEFAULT_EPOCHS} passes over the data, within {_FEWEST_STEPS} to "
        f"{_MOST_STEPS} steps, but one pass at least.",
        lower_bound=1,
    )
    seed: int = option(0, Role.RESULT, "Decides all that is random.", lower_bound=0, upper_bound=2**32 - 1)
    dim: int = option(64, Role.RESULT, "The length of an embedding.", lower_bound=1)
    batch_size: int = option(512, Role.RESULT, "Pairs a step, over all devices.", lower_bound=1)
    negatives: int = option(
        256,
        Role.RESULT,
        "Sampled items that a step's pairs share: half by popularity, and half uniformly.",
        lower_bound=1,
    )
    learning_rate: float = option(
        0.1, Role.RESULT, "Adagrad's, for the embeddings. The dense model gets a tenth.", lower_bound=0
    )
    l2: float = option(
        0.06, Role.RESULT, "Multiplies the squared norms of each pair's two vectors.", lower_bound=0
    )
    eval_pairs: int = option(
        20_000,
        Role.RESULT,
        "A tenth of the pairs is held out, but at most this many. One whose user or item would then never "
        "be trained on goes back.",
        lower_bound=0,
    )
    clusters: int | None = option(
        None,
        Role.RESULT,
        "Clusters of items. Default: 64, but at most a quarter of the items.",
        lower_bound=1,
    )
    implementation: str | None = option(
        None, Role.RESULT, "'cpu', 'xla' or 'pallas', for the cache and KMeans. Default: the fastest."
    )
    # It decides the order in which gradients are added.
    devices: int | None = option(None, Role.RESULT, DEVICES_HELP, lower_bound=1)

    cache_rows: int | None = option(
        None, Role.TUNING, "Rows in the cache. Default: a quarter of the ids, rounded down.", lower_bound=1
    )
    host_rows: int | None = option(
        None,
        Role.TUNING,
        "Rows in memory besides the cache's; the others go to a scratch file in the workdir. Default: all.",
        lower_bound=0,
    )
    policy: str = option("decay", Role.TUNING, "The cache's eviction policy.", enum_values=list(POLICIES))
    chunk_rows: int = option(4096, Role.TUNING, "Items that KMeans reads at a time.", lower_bound=1)
    checkpoint_every: int = option(
        1000, Role.TUNING, "Steps between checkpoints, or 0 for only the last.", lower_bound=0
    )

    def __post_init__(self) -> None:
        for name in ("learning_rate", "l2"):
            if not math.isfinite(getattr(self, name)):
                raise InputError(f"--{name} is {getattr(self, name)}. Give a finite number.")
        if self.data == "":
            raise InputError("--data is empty. Give a file, or leave the flag out for the built-in data.")
        if self.data is None:
            for name in with_role(self, Role.INPUT):
                if getattr(self, name) is not None:
                    raise InputError(f"--{name} describes a file, and there is none. Give --data too.")

    def disk_tier(self, folder: os.PathLike[str]) -> DiskTier:
        """The table's options for the rows beyond `host_rows`, which go to a scratch file in `folder`."""
        return {} if self.host_rows is None else {"host_rows": self.host_rows, "disk": folder}

    def settled(self, *, users: int, items: int, train_pairs: int) -> Self:
        """Fills in the defaults that depend on the data, and spells the rest as a flagfile needs them."""
        if self.clusters is not None and self.clusters > items:
            raise InputError(f"--clusters is {self.clusters}, but there are only {items} items. Give fewer.")
        steps = math.ceil(_DEFAULT_EPOCHS * train_pairs / self.batch_size)
        one_pass = math.ceil(train_pairs / self.batch_size)  # Fewer would leave some ids' rows random.
        return dataclasses.replace(
            self,
            data=self.data and os.path.abspath(self.data),
            user_column=self.user_column and self.user_column.strip(),
            item_column=self.item_column and self.item_column.strip(),
            label_column=self.label_column and self.label_column.strip(),
            delimiter=storable_delimiter(self.delimiter),
            steps=self.steps or max(min(steps, _MOST_STEPS), _FEWEST_STEPS, one_pass),
            clusters=self.clusters or min(max(items // 4, 1), 64),
            cache_rows=self.cache_rows or max((users + items) // 4 // BUCKET_ROWS, 1) * BUCKET_ROWS,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _PredictionFlags(NetworkFlags):
    collectives: str | None = option(
        None,
        Role.INVOCATION,
        "A profile or a table of measured collectives, with which to predict the step on larger meshes. It "
        "needs all_to_all, all_gather and all_reduce, best from the run's kind of device.",
    )
    predict_devices: str | None = option(
        None,
        Role.INVOCATION,
        "Their sizes, joined by commas. Default: the measured groups and, given links, six doublings.",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainFlags(_PredictionFlags, ProcessFlags, TrainOptions):
    """With those that belong to one call, and not to the run."""

    workdir: str = workdir_option("runs/train")
    profile: bool = option(
        False,
        Role.INVOCATION,
        "Write a trace for Perfetto in the workdir, of 20 further steps and a checkpoint, after 30 to warm "
        "up. None is kept, but the disk needs room for that checkpoint. A finished run is not repeated.",
    )
    figures: bool = option(
        True,
        Role.INVOCATION,
        "Draw the finished run's figures into its workdir, from which a resume removes them. If that fails, "
        "the results are still printed, and the exit status is 2 or 3.",
    )
