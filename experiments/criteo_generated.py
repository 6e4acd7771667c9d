"""Writes a generated click log in Criteo's layout, with a planted signal. It holds no real data.

    python -m experiments.criteo_generated --out=generated.tsv.gz --rows=1000000

A click's log-odds add up an effect of the first number, an effect of each id, and the products of three
pairs of columns' hidden factors. Ids follow Zipf's law, and each column lacks up to 30% of its values.
"""

import gzip

import numpy as np
from absl import app, flags

from experiments.criteo import CATEGORICAL, DENSE
from experiments.dlrm_metrics import auc, log_loss

_BLOCK_ROWS = 1 << 14
_VOCABULARIES = np.geomspace(4, 1_000_000, len(CATEGORICAL)).astype(int)
_PAIRS = ((0, 5), (2, 7), (4, 6))


def write(path: str, rows: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Writes the log, gzipped if the name ends in `.gz`. Returns the labels and their true log-odds."""
    random = np.random.default_rng(seed)
    shares = [np.cumsum(np.arange(1.0, size + 1) ** -1.1) for size in _VOCABULARIES]
    effects = [random.normal(0, 0.3, size) for size in _VOCABULARIES]
    factors = {column: random.normal(size=_VOCABULARIES[column]) for pair in _PAIRS for column in pair}
    missing_shares = random.uniform(0, 0.3, len(DENSE) + len(CATEGORICAL))
    all_labels, all_logits = [], []
    with gzip.open(path, "wt", 1) if path.endswith(".gz") else open(path, "w") as file:
        for start in range(0, rows, _BLOCK_ROWS):
            count = min(_BLOCK_ROWS, rows - start)
            numbers = random.lognormal(2, 1.5, (len(DENSE), count)).astype(np.int64) - 1
            ranks = np.stack([np.searchsorted(s, s[-1] * random.random(count)) for s in shares])
            is_present = random.random((len(missing_shares), count)) >= missing_shares[:, None]
            has_id = is_present[len(DENSE) :]
            logits = 0.3 * np.log1p(numbers[0].clip(0)) * is_present[0] - 2
            for column, effect in enumerate(effects):
                logits += effect[ranks[column]] * has_id[column]
            for a, b in _PAIRS:
                logits += 0.7 * factors[a][ranks[a]] * factors[b][ranks[b]] * has_id[a] * has_id[b]
            labels = (random.logistic(size=count) < logits).astype(np.int64)

            hashes = ((ranks + 1) * 0x9E3779B1 % 2**32).astype(">u4")
            ids = np.frombuffer(hashes.tobytes().hex().encode(), "S8").reshape(ranks.shape)
            cells = np.where(is_present, np.concatenate([numbers.astype("S8"), ids]), b"")
            lines = np.concatenate([labels.astype("S8")[None], cells]).T.tolist()
            file.write(b"".join(b"\t".join(line) + b"\n" for line in lines).decode())
            all_labels.append(labels)
            all_logits.append(logits)
    return np.concatenate(all_labels), np.concatenate(all_logits)


def main(_: list[str]) -> None:
    labels, logits = write(flags.FLAGS.out, flags.FLAGS.rows, flags.FLAGS.seed)
    print(f"Wrote {len(labels):,} generated rows to {flags.FLAGS.out}; {labels.mean():.1%} are clicks.")
    print(f"The planted model has AUC {auc(labels, logits):.4f} and log loss {log_loss(labels, logits):.4f}.")


if __name__ == "__main__":
    flags.DEFINE_string("out", None, "The file to write, gzipped if its name ends in .gz.", required=True)
    flags.DEFINE_integer("rows", 1_000_000, "Lines to write.", lower_bound=1)
    flags.DEFINE_integer("seed", 0, "Decides the planted model and the rows.", lower_bound=0)
    app.run(main)
