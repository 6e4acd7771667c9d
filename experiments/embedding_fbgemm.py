"""FBGEMM's side of `experiments.embedding_speed`, which runs it in an environment that has PyTorch.

Each line of standard input holds the number of steps to take next, and is answered with their seconds.
"""

import json
import sys
import time

import numpy as np
import torch
from fbgemm_gpu import __version__ as version
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)

from experiments.embedding_workload import BATCH_IDS, DIM, LEARNING_RATE


def main(path: str) -> None:
    given = np.load(path)
    universe = int(given["universe"])
    row_of_rank = torch.from_numpy(np.random.default_rng(0).permutation(universe))
    batches, watched = (row_of_rank[torch.from_numpy(given[name])] for name in ("ranks", "watched"))
    table = SplitTableBatchedEmbeddingBagsCodegen(
        [(universe, DIM, EmbeddingLocation.HOST, ComputeDevice.CPU)],
        optimizer=EmbOptimType.EXACT_ADAGRAD,
        learning_rate=LEARNING_RATE,
        eps=1e-12,
    )
    (weights,) = table.split_embedding_weights()
    weights[watched] = torch.from_numpy(given["rows"])
    offsets, upcoming = torch.arange(BATCH_IDS + 1), iter(batches)
    for line in sys.stdin:
        seconds = []
        for _ in range(int(line)):
            ids, start = next(upcoming), time.perf_counter()
            vectors = table(ids, offsets)
            vectors.backward(vectors.detach())  # The gradient of half the sum of squares, at no cost
            seconds.append(time.perf_counter() - start)
        print(
            json.dumps({"name": f"FBGEMM {version}", "seconds": seconds, "rows": weights[watched].tolist()}),
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1])
