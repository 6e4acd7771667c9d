"""The options of `jaxfront cluster`."""

import dataclasses
import math
import os
import re
from typing import TYPE_CHECKING, Self

from jaxfront._core._errors import InputError
from jaxfront._run.launch._options import DEVICES_HELP, ProcessFlags
from jaxfront._run.options._flags import Role, option, storable_delimiter
from jaxfront._run.options._shared import OutputFlags, workdir_option

if TYPE_CHECKING:
    from jaxfront._io.matrix._options import Reading

_SEEDINGS = ("k-means++", "random")
_FOR_FITTING = ("k", "init", "n_init", "max_iter", "tol", "seed", "sample_rows")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClusterOptions:
    data: str | None = option(
        None,
        Role.INPUT,
        "The rows: a .npy, .fvecs, .bvecs, .fbin, .u8bin, safetensors, Parquet or CSV file, a folder of such "
        "shards, a pattern with *, or a saved embedding table. Required.",
    )
    select: str | None = option(
        None,
        Role.INPUT,
        "A tensor's name, a table's features, or columns by name, by position from 1 or as FIRST:LAST, "
        "joined by commas. Default: the only matrix, every feature, or the numbers that are not keys.",
    )
    delimiter: str | None = option(None, Role.INPUT, "Between cells, or 'tab' or 'space'. Default: detected.")
    encoding: str | None = option(None, Role.INPUT, "The text's encoding. Default: UTF-8.")
    header: bool | None = option(None, Role.INPUT, "Whether a row names the columns. Default: detected.")
    decimal: str | None = option(None, Role.INPUT, "The decimal mark, '.' or ','. Default: detected.")
    footer: int | None = option(
        None, Role.INPUT, "Rows at a table's end that are no data. Default: refuse totals.", lower_bound=0
    )
    strict: bool = option(
        True,
        Role.INPUT,
        "Refuse doubtful input: ids as a dimension, a shard that is missing or there twice, an unfinished "
        "run, centroids of other columns or another metric. Off, all is read as it stands, by position.",
    )
    weights: str | None = option(None, Role.INPUT, "A file with a weight for each row. Default: 1 each.")
    weights_select: str | None = option(None, Role.INPUT, "The column of --weights, if it has several.")
    centroids: str | None = option(
        None, Role.INPUT, "Fit nothing, and label the rows with the centroids in this file or workdir."
    )

    k: str | None = option(
        None, Role.LENGTH, "The number of clusters, or one for each residual level, such as 256,256,256."
    )
    init: str = option("k-means++", Role.INPUT, "'k-means++', 'random', or a file or workdir of centroids.")
    n_init: int = option(1, Role.LENGTH, "Starts, of which the one with least inertia wins.", lower_bound=1)
    max_iter: int = option(100, Role.LENGTH, "The most centroid updates of a start.", lower_bound=0)
    tol: float = option(
        1e-4,
        Role.RESULT,
        "Stop once the squared moves are this share of a cluster's variance.",
        lower_bound=0,
    )
    seed: int = option(0, Role.RESULT, "Decides all that is random.", lower_bound=0, upper_bound=2**64 - 1)
    metric: str | None = option(
        None,
        Role.RESULT,
        "The distance. Default: euclidean, or that of the run which wrote --centroids or --init.",
        enum_values=["euclidean", "cosine"],
    )
    sample_rows: int | None = option(
        None, Role.RESULT, "Fit on this many rows, and then label all. Default: fit on all.", lower_bound=1
    )
    implementation: str | None = option(None, Role.RESULT, "'cpu', 'xla' or 'pallas'. Default: the fastest.")
    names: bool = option(
        True, Role.RESULT, "For a workdir of train, name users and items in labels.csv. Off, number them."
    )

    memory_mib: int | None = option(
        None,
        Role.TUNING,
        "Memory for the chunks in flight and those that stay between passes.",
        lower_bound=1,
    )
    chunk_rows: int | None = option(
        None, Role.TUNING, "Rows read at a time. Default: from --memory_mib.", lower_bound=1
    )
    overlap: bool = option(
        True, Role.TUNING, "Read and copy the next chunks while one is computed. Off, to measure the gain."
    )
    devices: int | None = option(None, Role.TUNING, DEVICES_HELP, lower_bound=1)

    @property
    def ks(self) -> tuple[int, ...]:
        """Each level's number of clusters, if --k is given."""
        return tuple(map(int, self.k.split(","))) if self.k else ()

    @property
    def reading(self) -> "Reading":
        """How to read --data. The flags for text may be meant for another of the files."""
        from jaxfront._io.matrix._options import Reading, SharedReading

        kind = SharedReading if self.centroids or self.init_path or self.weights else Reading
        return kind(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Reading)})

    @property
    def init_path(self) -> str | None:
        return None if self.init in _SEEDINGS else self.init

    def checked(self) -> Self:
        """Refuses flags that do not go together, and spells the rest as a flagfile needs them."""
        for name, value in vars(self).items():
            if value == "":
                raise InputError(f"--{name} is empty. Give a value, or leave the flag out.")
        if self.data is None:
            raise InputError("--data is missing. Give the file or the folder whose rows to cluster.")
        if not math.isfinite(self.tol):
            raise InputError(f"--tol is {self.tol}. Give a finite number.")
        if self.k is not None and not re.fullmatch(r"( *0*[1-9][0-9]{0,9} *(,(?!\Z)|\Z))+", self.k):
            raise InputError(f"--k is {self.k!r}. Give a whole number from 1, or several joined by commas.")
        self._check_purpose()
        if self.weights_select is not None and self.weights is None:
            raise InputError("--weights_select describes a file, and there is none. Give --weights too.")
        data = os.path.abspath(self.data)
        weights = self.weights and os.path.abspath(self.weights)
        if weights == data and None in (self.select, self.weights_select):
            raise InputError(
                "--weights is --data. Tell their columns apart with --select and --weights_select."
            )
        return dataclasses.replace(
            self,
            data=data,
            weights=weights,
            centroids=self.centroids and os.path.abspath(self.centroids),
            init=os.path.abspath(self.init) if self.init_path else self.init,
            k=self.k and ",".join(map(str, self.ks)),
            select=self.select and self.select.strip(),
            weights_select=self.weights_select and self.weights_select.strip(),
            delimiter=storable_delimiter(self.delimiter),
        )

    def _check_purpose(self) -> None:
        if self.centroids is not None:
            if given := [
                name for name in _FOR_FITTING if getattr(self, name) != getattr(ClusterOptions, name)
            ]:
                raise InputError(
                    f"--{given[0]} is for fitting, and --centroids only labels. Leave it out, or start a fit "
                    "from those centroids with --init."
                )
        elif self.init_path is None:
            if self.k is None:
                raise InputError("--k is missing. Give the number of clusters, or label with --centroids.")
        elif not os.path.exists(self.init):
            raise InputError(f"--init is {self.init!r}. Give k-means++, random, or a file of centroids.")
        elif len(self.ks) > 1:
            raise InputError(
                "--init gives one level's centroids, and --k has several. Give one or the other."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClusterFlags(OutputFlags, ProcessFlags, ClusterOptions):
    """With those that belong to one call, and not to the run."""

    workdir: str = workdir_option("runs/cluster")
