import numpy as np
import pytest

from jaxfront import InputError
from jaxfront.determinism import Agreement, Recorder, Span, diff_spans

ALICE, BOB = "a" * 32, "b" * 32


def train(path, losses):
    with Recorder(path) as log:
        for step, loss in losses.items():
            log.record(step, {"loss": loss})
    return path


@pytest.fixture
def decode(tmp_path, monkeypatch):
    def decode(name, rows, secret=ALICE):
        monkeypatch.setenv("JAXFRONT_LOG_SECRET", secret)
        with Recorder(tmp_path / name) as log:
            for position, row in enumerate(rows):
                log.record(position, {"logits": np.float32([row])}, requests=[7], positions=[position])
        return tmp_path / name

    return decode


def test_a_span_ends_where_the_state_changes_or_a_step_is_left_out(tmp_path):
    a = train(tmp_path / "a", {0: 4.0, 1: 3.0, 2: 2.0, 5: 1.0, 6: 0.0})
    b = train(tmp_path / "b", {0: 4.0, 1: 3.0, 2: 2.5, 5: 1.5})
    assert diff_spans(a, b) == [
        Span("loss", 0, 1, Agreement.SAME),
        Span("loss", 2, 2, Agreement.BITS_DIFFER),
        Span("loss", 5, 5, Agreement.BITS_DIFFER),
        Span("loss", 6, 6, Agreement.ONE_RUN),
    ]
    assert diff_spans(a, b, by="request") == []


def test_repeats_of_a_name_are_paired_in_order_when_one_log_is_ahead(tmp_path):
    for name, extra in {"a": 0, "b": 3}.items():
        with Recorder(tmp_path / name) as log:
            log.record(0, [0.0] * extra)
            for loss in 1.0, 2.0:
                log.record(0, {"loss": loss})
    assert Span("loss", 0, 0, Agreement.SAME) in diff_spans(tmp_path / "a", tmp_path / "b")


def test_a_changed_token_marks_the_rest_of_its_request_unless_the_secrets_differ(decode):
    a = decode("a", [[0, 1]] * 4)
    rows = [[0, 1], [0, 2], [3, 1], [0, 1]]
    assert diff_spans(a, decode("b", rows), by="request") == [
        Span(7, 0, 0, Agreement.SAME),
        Span(7, 1, 1, Agreement.BITS_DIFFER),
        Span(7, 2, 3, Agreement.TOKENS_DIFFER),
    ]
    states = [span.state for span in diff_spans(a, decode("c", rows, BOB), by="request")]
    assert states == [Agreement.SAME, Agreement.TOKENS_UNKNOWN, Agreement.SAME]


def test_only_the_log_that_is_allowed_to_may_be_unfinished_and_none_edited(tmp_path):
    a, b = (train(tmp_path / name, {0: 1.0}) for name in "ab")
    b.write_text("".join(b.read_text().splitlines(keepends=True)[:-1]))
    assert diff_spans(a, b, allow_unfinished=(False, True)) == [Span("loss", 0, 0, Agreement.SAME)]
    with pytest.raises(InputError, match="is unfinished"):
        diff_spans(a, b, allow_unfinished=(True, False))
    a.write_text(a.read_text().replace('"sum":1.0', '"sum":2.0'))
    with pytest.raises(InputError, match="was changed"):
        diff_spans(a, b, allow_unfinished=(True, True))


def test_bad_input_is_refused(tmp_path):
    a, theirs = train(tmp_path / "a", {0: 1.0}), tmp_path / "theirs"
    theirs.write_text('{"sum": 1, "argmax": 0, "max": 1, "batch": 1}\n')
    with pytest.raises(InputError, match="by is 'step'"):
        diff_spans(a, a, by="step")
    with pytest.raises(InputError, match="FastDeploy's"):
        diff_spans(a, theirs)
    with pytest.raises(InputError, match=str(2**61)):
        diff_spans(a, train(tmp_path / "late", {2**61: 1.0}))
