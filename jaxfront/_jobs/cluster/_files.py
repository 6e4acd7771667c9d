"""The files that `cluster` adds to a workdir."""

CENTROIDS = "centroids.npy"
LABELS = "labels.npy"
KEYED_LABELS = "labels.csv"  # Only for the rows of an embedding table
TIMELINE = "timeline.jsonl"
