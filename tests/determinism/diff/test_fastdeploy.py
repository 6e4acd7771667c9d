import hashlib
import json

import jax.numpy as jnp
import numpy as np
import pytest

from jaxfront._core._errors import InputError
from jaxfront.determinism import Recorder, diff, fingerprint

pytestmark = pytest.mark.usefixtures("unoptimised")

LOGITS = np.random.default_rng(0).normal(size=(3, 2, 300)).astype(np.float32)
FILES = pytest.mark.parametrize("basis", ["md5", "figures"])


def md5(x):
    return hashlib.md5(np.asarray(x, np.float32).tobytes()).hexdigest()


def theirs(path, basis, batches=LOGITS, probs=np.exp):
    """The sum covers the batch, and the maximum its first row."""
    with path.open("w") as file:
        for x in batches:
            if basis == "md5":
                line = {"tag": "raw", "logits_md5": md5(x), "probs_md5": md5(probs(x)) if probs else ""}
            else:
                line = {"sum": x.sum().item(), "argmax": x[0].argmax().item(), "max": x[0].max().item()}
                line["batch"] = len(x)
            print(json.dumps(line), file=file)
    return path


def ours(path, batches=LOGITS, **options):
    with Recorder(path) as log:
        for step, x in enumerate(batches, 10):
            log.record(step, {"logits": x, "probs": np.exp(x)}, **{"md5": True} | options)
    return path


@pytest.mark.parametrize("place", [np.array, jnp.array])
def test_md5s_are_of_the_float32_bytes_of_each_request_and_of_the_live_batch(tmp_path, place):
    x = LOGITS[:, 0].astype(jnp.bfloat16)
    with Recorder(tmp_path / "log") as log:
        array = place(x)
        log.record(0, {"logits": array}, requests=["a", None, "c"], md5=True)
        array.fill(0) if place is np.array else array.delete()
        log.record(1, [np.asfortranarray(LOGITS), 2.5, np.zeros((0, 2))], md5=True)
    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()[1:-1]]
    expected = [x[0], x[2], x[::2], LOGITS, LOGITS, 2.5, 2.5, [], []]
    assert [line["md5"] for line in lines] == list(map(md5, expected))


@pytest.mark.parametrize(
    ("x", "message"), [(lambda: fingerprint(LOGITS), "array itself"), (complex, "no float32")]
)
def test_md5_needs_real_numbers(tmp_path, x, message):
    with Recorder(tmp_path / "log") as log, pytest.raises(InputError, match=message):
        log.record(0, x(), md5=True)


def test_md5s_change_nothing_between_our_own_logs(tmp_path):
    assert diff(ours(tmp_path / "a"), ours(tmp_path / "b", md5=False)).identical


@FILES
def test_their_files_compare_with_each_other_and_with_ours(tmp_path, basis):
    a = theirs(tmp_path / "a", basis)
    changed = LOGITS.copy()
    changed[1:, 0, 0] = 9
    for number, write in enumerate(
        [lambda p, x: theirs(p, basis, x), ours, lambda p, x: ours(p, x, requests=[4, 5], positions=[0, 0])]
    ):
        same = diff(write(tmp_path / f"same{number}", LOGITS), a)
        assert (same.identical, same.basis, same.records) == (True, basis, 6 if basis == "md5" else 3)
        first = diff(a, write(tmp_path / f"changed{number}", changed)).first
        assert (first.step, first.tensor, first.size) == (1, "logits", None if basis == "md5" else "argmax")


def test_probabilities_are_compared_and_their_lack_comes_last(tmp_path):
    a = theirs(tmp_path / "a", "md5")
    first = diff(a, theirs(tmp_path / "b", "md5", probs=np.abs)).first
    assert (first.step, first.stage, first.tensor) == (0, "raw", "probs")
    assert "missing" in diff(a, theirs(tmp_path / "b", "md5", probs=None)).first.reason
    first = diff(a, theirs(tmp_path / "b", "md5", [*LOGITS[:2], -LOGITS[2]], probs=None)).first
    assert (first.step, first.tensor) == (2, "logits")


def test_their_nans_agree_and_a_new_one_is_named(tmp_path):
    nan = theirs(tmp_path / "nan", "figures", LOGITS * np.nan)
    assert diff(nan, nan).identical
    first = diff(nan, theirs(tmp_path / "a", "figures")).first
    assert (first.size, first.max[0]) == ("nonfinite", "NaN")


@FILES
@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: b"\xef\xbb\xbf\r\n" + data.replace(b"\n", b"\r\n\r\n").rstrip(), None),
        (lambda data: data.replace(b'"batch": 2', b'"batch": 2.0'), None),
        (lambda data: data.replace(b"\n{", b"\n?", 1), "step 1 is missing"),
        (lambda data: b"", "is empty"),
        (lambda data: data[:15], "torn"),
        (lambda data: data[:-9], "last line, 3, is torn"),
        (lambda data: data[: data.index(b"\n") + 1], "shorter"),
        (lambda data: data + b'{"tag": "raw"}\n', "line 4 cannot be read"),
    ],
)
def test_only_a_whole_file_is_identical(tmp_path, basis, spoil, words):
    a, b = theirs(tmp_path / "a", basis), tmp_path / "b"
    b.write_bytes(spoil(a.read_bytes()))
    for result in diff(a, b), diff(b, a):
        assert result.identical if words is None else words in result.first.reason


def test_files_with_nothing_in_common_are_bad_input(tmp_path):
    a = theirs(tmp_path / "a", "md5")
    with pytest.raises(InputError, match="two of a kind"):
        diff(a, theirs(tmp_path / "b", "figures"))
    with pytest.raises(InputError, match="md5=True"):
        diff(a, ours(tmp_path / "c", md5=False))
