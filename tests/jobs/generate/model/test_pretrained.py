import shutil
import sys

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest

from jaxfront._core._errors import InputError
from jaxfront._jobs.generate.model._pretrained import Pretrained, Tensors
from jaxfront._jobs.generate.tokenizer._tokenizer import Tokenizer
from tests.tiny_model import CONFIG, random_tensors, save


def tensors_of(folder):
    return dict(Tensors(Pretrained(str(folder)).weight_files()))


@pytest.mark.parametrize(("shards", "dtype"), [(1, np.float16), (3, ml_dtypes.bfloat16)])
def test_single_and_sharded_weights_come_back_as_saved(tmp_path, shards, dtype):
    saved = {name: tensor.astype(dtype) for name, tensor in random_tensors(CONFIG).items()}
    found = tensors_of(save(tmp_path, tensors=saved, shards=shards))
    assert {name: (t.dtype, t.tobytes()) for name, t in found.items()} == {
        name: (t.dtype, t.tobytes()) for name, t in saved.items()
    }


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda path: path.unlink(), "has no model-1.safetensors"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "model-1.safetensors is cut short"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (lambda path: shutil.copy(path.with_stem("model-0"), path), "is in both"),
        (lambda path: path.with_name("model.safetensors.index.json").write_text("{"), "not valid JSON"),
    ],
)
def test_damaged_weights_are_refused(tmp_path, harm, words):
    harm(save(tmp_path, shards=2) / "model-1.safetensors")
    with pytest.raises(InputError, match=words):
        tensors_of(tmp_path)


def test_quantised_weights_are_refused(tmp_path):
    with pytest.raises(InputError, match="w has type I8"):
        tensors_of(save(tmp_path, tensors={"w": np.zeros(3, np.int8)}))


def test_a_name_fetches_one_commit_and_only_the_files_that_are_read(tmp_path, monkeypatch):
    remote, local, revisions = save(tmp_path / "remote", shards=2), tmp_path / "c0ffee", []
    (remote / "consolidated.safetensors").touch()

    def download(name, *, revision, allow_patterns):
        if name != "owner/model":
            raise OSError("404")
        revisions.append(revision)
        local.mkdir(exist_ok=True)
        for path in remote.iterdir():
            if path.name in allow_patterns:
                shutil.copy(path, local)
        return str(local)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    model = Pretrained("owner/model")
    assert not list(local.glob("*.safetensors"))
    assert model.checksum() == Pretrained(str(remote)).checksum()
    assert revisions == [None, "c0ffee"]
    assert not (local / "consolidated.safetensors").exists()
    with pytest.raises(InputError, match=r"owner/typo is not a folder.*404"):
        Pretrained("owner/typo")
    with pytest.raises(InputError, match="neither a folder nor"):
        Pretrained("./owner/model")


def test_a_missing_package_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(InputError, match=r"need the package tokenizers.*jaxfront\[llm\]"):
        Tokenizer(Pretrained(str(save(tmp_path))))


def test_an_adapter_beside_the_weights_is_not_passed_over(tmp_path):
    (adapter := save(tmp_path) / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match=r"adapter_config.json.*move that file away"):
        tensors_of(tmp_path)
    adapter.unlink()
    assert tensors_of(tmp_path).keys() == random_tensors(CONFIG).keys()


def test_the_checksum_covers_added_tokens(tmp_path):
    before = (model := Pretrained(str(save(tmp_path)))).checksum()
    (tmp_path / "added_tokens.json").write_text('{"ab": 258}')
    assert model.checksum() != before == model.checksum(added_tokens=False)
