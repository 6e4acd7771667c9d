import numpy as np
import pytest

from jaxfront.determinism import Recorder
from jaxfront.determinism._diff._rows import range_row_of, record_of, row_of
from jaxfront.determinism._diff._scanner import Scanner
from jaxfront.determinism._log._format import parse_lines


@pytest.mark.parametrize("clear_tokens", [False, True])
def test_the_patterns_take_what_a_recorder_writes_and_agree_with_the_parser(tmp_path, clear_tokens):
    tensors = {
        "embed": np.float32([[1e-9, 2], [np.nan, 0]]),
        "logits": np.float32([[-np.inf, 2], [3, 1e30]]),
        "loss": 0.5,
        "probs": np.eye(2, dtype=np.float32),
        "token": np.int32([3, 4]),
    }
    slots = {"requests": ["é", -7], "positions": [0, 12], "stage": "decode"}
    with Recorder(tmp_path / "log", clear_tokens=clear_tokens) as log:
        log.record_batch(0, [5, 6], **slots)
        log.record(0, tensors, **slots)
        log.record(0, tensors)
        log.record(0, tensors)
    lines = (tmp_path / "log").read_bytes().splitlines(keepends=True)[1:-1]
    batch, *records = parse_lines(lines)
    block, line_count = Scanner().scan(b"".join(lines))
    assert line_count == len(lines) == 20
    assert block.ranges == list(map(range_row_of, batch.inputs))
    assert block.rows == list(map(row_of, records))
    assert list(map(record_of, block.rows)) == records
