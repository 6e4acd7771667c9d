"""The results of `cluster`, as a person reads them."""

from jaxfront._run._outcome import Results


def _level(title: str, level: Results, metric: str) -> list[str]:
    origin = "from the given centroids"
    if level["iterations"] is not None:
        origin = (
            f"{'converged' if level['converged'] else 'stopped'} after {level['iterations']:,} iterations"
        )
    return [
        f"{title:<9} {level['k']:,} clusters ({metric}), {origin}",
        f"          {level['smallest']:,} to {level['largest']:,} rows each, median {level['median']:,.0f}",
    ]


def summary(results: Results, workdir: str) -> list[str]:
    rows = results["rows"]
    levels = results["levels"]
    lines = [
        f"Data      {results['data']}: {rows:,} rows of {results['columns']:,} {results['dtype']} values"
    ]
    for number, level in enumerate(levels):
        title = f"Level {number}" if len(levels) > 1 else "Result"
        lines += _level(title, level, "residual" if number else results["metric"])
    if len(levels) > 1:
        lines.append(f"Codes     {levels[-1]['distinct_codes']:,} distinct, for {rows:,} rows")
    lines.append(f"Inertia   {results['inertia']:.7g}")
    if results["kernel"]:
        lines.append(
            f"Time      computing {results['compute_seconds']:.2f} s ({results['implementation']}, "
            f"{results['kernel']}), waiting {results['wait_seconds']:.2f} s; meanwhile reading "
            f"{results['read_seconds']:.2f} s, copying {results['copy_seconds']:.2f} s"
        )
    lines.append(f"Digest    {results['digest']}, of the centroids and labels")
    return [*lines, f"Workdir   {workdir}, with {', '.join(results['files'])}"]
