import shlex
import subprocess
import sys

import pytest

from jaxfront import __version__
from jaxfront.cli import _main

EVERY_HELP = """
import sys
before = set(sys.modules)
from jaxfront.cli._main import COMMANDS, main
for arguments in ["--version", "--help", *(f"{name} --help" for name in COMMANDS)]:
    assert main(arguments.split()) == 0
imported = {name.partition(".")[0] for name in sys.modules.keys() - before}
print(*sorted(imported - sys.stdlib_module_names), file=sys.stderr)
"""


def test_help_imports_nothing_heavy():
    outcome = subprocess.run([sys.executable, "-c", EVERY_HELP], capture_output=True, text=True)
    assert outcome.stderr.split() == ["absl", "jaxfront"]


@pytest.mark.parametrize("name", _main.COMMANDS)
def test_a_commands_help_has_an_example_that_the_command_accepts(name, jaxfront, monkeypatch, tmp_path):
    shown = jaxfront(*name.split(), "--help").out.partition("Example:\n")[2].partition("\n\n")[0]
    program, *arguments = shlex.split(shown)
    monkeypatch.chdir(tmp_path)
    for argument in arguments:
        if argument.startswith("--flagfile="):
            path = tmp_path / argument.partition("=")[2]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
    calls = []

    def run(*given):
        calls.append(given)
        raise KeyboardInterrupt

    monkeypatch.setitem(_main.COMMANDS, name, _main.COMMANDS[name]._replace(run=run))
    outcome = jaxfront(*arguments)
    assert (program, len(calls)) == ("jaxfront", 1), outcome.err


def test_the_help_of_sweep_names_its_commands_and_exit_statuses(jaxfront):
    text = " ".join(jaxfront("sweep", "--help").out.split())
    assert ("one of: train, cluster," in text, "mfu" in text, "exit status" in text) == (True, False, True)


def test_it_says_its_version(jaxfront):
    outcome = jaxfront("--version")
    assert (outcome.status, outcome.out) == (0, f"jaxfront {__version__}\n")
