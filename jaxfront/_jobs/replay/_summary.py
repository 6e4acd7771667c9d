"""The results of `replay`, as a person reads them."""

from jaxfront._run._outcome import Results


def summary(results: Results) -> list[str]:
    rates: dict[int, dict[str, float]] = {}
    for row in results["results"]:
        rates.setdefault(row["cache_rows"], {})[row["policy"]] = row["hit_rate"]
    for row in results["results"]:
        rates[row["cache_rows"]]["optimum"] = row["optimal_hit_rate"]
    return [
        f"Trace     {results['trace']}",
        f"          {results['requests']:,} requests for {results['ids']:,} distinct ids, "
        f"in batches of {results['batch_size']:,}",
        f"Hit rate  of each batch's distinct ids, from a cold start; "
        f"{results['unlimited_hit_rate']:.4f} with room for every id",
        "",
        f"{'cache rows':>13}" + "".join(f"{name:>9}" for name in rates[results["cache_rows"]]),
        *(f"{size:>13,}" + "".join(f"{r:9.4f}" for r in row.values()) for size, row in rates.items()),
    ]
