import shutil
from pathlib import Path

import pytest

from tests import tiny_model
from tests.commands import run


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    """The stored runs name their input by paths within the folder, which lacks only the models' weights."""
    folder = shutil.copytree(Path(__file__).with_name("e336510"), tmp_path / "stored")
    for model in folder.glob("inputs/model*"):
        tiny_model.save_file(tiny_model.random_tensors(tiny_model.CONFIG), model / "model.safetensors")
    monkeypatch.chdir(folder)


@pytest.fixture
def jaxfront():
    return run
