"""A name can neither steer the terminal nor start a line."""

import sys
import unicodedata
import warnings

import numpy as np
import pytest

from jaxfront import determinism
from jaxfront._core._errors import InputError
from jaxfront._core._printable import printable
from jaxfront._jobs.generate import _summary
from jaxfront._run._outcome import Outcome
from jaxfront._run._progress import progress, say
from jaxfront._run.options._shared import OutputFlags
from jaxfront.cli import _main
from jaxfront.cli._command import Command

NAME = "é\x1b]0;x\x07\x7f\x9b2J\u202e\rForged\nForged\u2028Forged"
SPELT = r"é\x1b]0;x\x07\x7f\x9b2J\u202e\rForged\nForged\u2028Forged"


def is_safe(text):
    lines = text.split("\n")
    return all(line.isprintable() and not line.startswith("Forged") for line in lines)


def test_every_control_and_override_is_spelt_out_and_no_letter_is():
    for character in map(chr, range(0x3000)):
        steers = unicodedata.bidirectional(character) in [
            "LRE",
            "RLE",
            "LRO",
            "RLO",
            "PDF",
            "LRI",
            "RLI",
            "FSI",
            "PDI",
        ]
        if steers or unicodedata.category(character) in ("Cc", "Zl", "Zp"):
            assert printable(character) == character.encode("unicode_escape").decode()
    text = "שלום 你好 👩\u200d🔬 a\\b\u00a0"
    assert printable(text) == text


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("act", "status"),
    [
        (lambda: say(NAME), 0),
        (lambda: warnings.warn(NAME, stacklevel=1), 0),
        (lambda: fail(InputError(NAME)), 2),
        (lambda: fail(OSError(NAME)), 3),
        (lambda: fail(RuntimeError(NAME)), 3),
    ],
    ids=["note", "warning", "refusal", "system error", "traceback"],
)
@pytest.mark.filterwarnings("always")
def test_what_a_command_says_is_safe(jaxfront, monkeypatch, act, status):
    command = Command("doctor", (), "", "", OutputFlags, lambda flags: act() or Outcome({}, ["a", NAME]))
    monkeypatch.setitem(_main.COMMANDS, "doctor", command)
    outcome = jaxfront("doctor")
    assert (outcome.status, outcome.out) == (status, "" if status else f"a\n{SPELT}\n")
    assert SPELT[:25] in outcome.err
    assert is_safe(outcome.err)


def test_a_progress_bar_s_name_is_safe(capsys):
    with progress(NAME, total=1):
        pass
    sys.stderr.flush()
    assert SPELT in capsys.readouterr().err


def test_a_diff_spells_names_out_and_its_json_keeps_them(jaxfront, tmp_path):
    for value, path in enumerate("ab"):
        with determinism.Recorder(tmp_path / path) as log:
            log.record(0, {NAME: np.float32([value])}, requests=[NAME])
    assert is_safe(jaxfront("diff", tmp_path / "a", tmp_path / "b").out)
    outcome = jaxfront("diff", tmp_path / "a", tmp_path / "b", "--json")
    assert (outcome.results["first"]["request"], is_safe(outcome.out)) == (NAME, True)
    refused = jaxfront("diff", tmp_path / "a", tmp_path / NAME)
    assert (SPELT in refused.err, refused.err.count("\n")) == (True, 1)


def test_generated_text_keeps_its_lines_under_an_indent():
    assert _summary._exchange(7, "Hi", "one\nDigest\ttwo") == ["[7] Hi", "    one", "    Digest  two", ""]
