"""The files that `train` adds to a workdir."""

CLUSTERS = "clusters.csv"
TRACE = "trace.json.gz"
# These last only while the command runs.
ITEM_ROWS = ".items.npy"
TRACE_SCRATCH = ".trace-scratch"
