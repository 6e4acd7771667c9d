"""The table against dense optax, and against itself at another cache size."""

from experiments.gpu_check.report import Report, require, require_close, require_same_bits
from experiments.gpu_check.training import ADAGRAD, MOMENTUM, Training


def main(report: Report) -> None:
    training = report.size(
        Training(keys=2**16, batch=2**14, dim=64, steps=12), toy=Training(keys=384, batch=128, dim=4, steps=4)
    )
    # The small cache cannot even hold a batch at full size, and the large one holds every key.
    small, large = report.size((2**13, 2**18), toy=(128, 1024))
    ids = training.ids

    def against_dense_momentum(implementation: str) -> None:
        with report.check(f"momentum on {implementation} gives dense optax's bits"):
            initial, table = training.on_a_table(MOMENTUM, small, implementation)
            require_same_bits("the rows", table.read(ids), training.dense(MOMENTUM, initial))
            require(table.stats.hits and table.stats.evictions, f"the cache was idle: {table.stats}")

    against_dense_momentum(report.implementation)
    with report.check("Adagrad agrees with dense optax"):
        initial, table = training.on_a_table(ADAGRAD, small, report.implementation)
        expected = training.dense(ADAGRAD, initial)
        report.note(adagrad_error=require_close("the rows", table.read(ids), expected, 1e-5))

    with report.check(f"caches of {small:,} and {large:,} rows give the same bits"):
        tables = [training.on_a_table(ADAGRAD, rows, report.implementation)[1] for rows in (small, large)]
        first, second = (table.export_arrays(ids) for table in tables)
        for name in ("values", "frequencies", "versions"):
            require_same_bits(f"the {name}", getattr(first, name), getattr(second, name))
        evictions = [table.stats.evictions for table in tables]
        require(evictions[0] > evictions[1], f"the two caches worked alike, with {evictions} evictions")
        report.note(evictions=evictions)

    if report.implementation != "xla":  # What users get if the kernels fail their self-check.
        against_dense_momentum("xla")
