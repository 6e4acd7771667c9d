"""The files of a model in Hugging Face's layout, from a folder or from the hub."""

import contextlib
import hashlib
import importlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import ml_dtypes  # noqa: F401  Teaches NumPy the name bfloat16, which safetensors asks it for.
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._types import Json

if TYPE_CHECKING:
    import safetensors

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
SPECIAL_TOKENS, ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"
CHAT_TEMPLATE = "chat_template.jinja"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ADAPTER = "adapter_config.json"
_SMALL_FILES = (CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE, _INDEX)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


def llm_package(name: str) -> ModuleType:
    """Imports a package of the `llm` extra."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            f"Language models need the package {name.partition('.')[0]}, which cannot be imported ({error}). "
            "Install the llm extra: pip install 'jaxfront[llm]', or pip install '.[llm]' in a clone."
        ) from error


class Pretrained:
    """Fetches a hub model's small files at once, and its weights only when they are asked for.

    Attributes:
        source: The folder's absolute path, or the name on the hub.
        revision: The commit on the hub, or None for a folder.
    """

    def __init__(self, model: str, revision: str | None = None) -> None:
        self.source = model
        self.revision = revision
        path = Path(os.path.expanduser(model))
        if path.is_dir():
            if revision is not None:
                raise InputError(
                    f"--revision picks a commit on the hub, and {model} is a folder. Leave it out."
                )
            self.source = os.path.abspath(path)
            self.folder = path
        elif path.exists():
            raise InputError(
                f"--model={model} is a file. Give the folder that holds {CONFIG} and the weights."
            )
        elif not _HUB_NAME.fullmatch(model):
            raise InputError(
                f"--model={model!r} is neither a folder nor a Hugging Face name, as in owner/model."
            )
        else:
            self.folder = self._fetch([*_SMALL_FILES, ADDED_TOKENS])
            self.revision = self.folder.name

    def require(self, name: str) -> Path:
        if not (self.folder / name).is_file():
            raise InputError(
                f"{self.source} has no {name}. Give a model as transformers' save_pretrained writes it, with "
                "safetensors weights and a fast tokenizer."
            )
        return self.folder / name

    @contextlib.contextmanager
    def blame(self, name: str = "") -> Iterator[None]:
        """Puts the model's name, and a file's, before the message of an `InputError`."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{os.path.join(self.source, name) if name else self.source}: {error}") from None

    def settings(self, name: str) -> dict[str, Json]:
        """A JSON file's object, which is empty if there is no such file."""
        if not (self.folder / name).is_file():
            return {}
        with self.blame(name):
            try:
                content = json.loads((self.folder / name).read_bytes())
            except (ValueError, RecursionError) as error:
                raise InputError(f"this is not valid JSON ({error}); copy it again.") from None
            if not isinstance(content, dict):
                raise InputError("this is not a JSON object; copy it again.")
        return content

    def weight_files(self) -> list[Path]:
        if self.revision is None and (self.folder / _ADAPTER).is_file():
            raise InputError(
                f"{self.source} has {_ADAPTER}, and adapters are not applied. Merge it into the weights, as "
                "PEFT's merge_and_unload does, or move that file away to run the model without it."
            )
        names = [_WEIGHTS]
        if not (self.folder / _WEIGHTS).is_file() and (self.folder / _INDEX).is_file():
            shards = self.settings(_INDEX).get("weight_map")
            if not isinstance(shards, dict) or not all(
                isinstance(name, str) and Path(name).name == name for name in shards.values()
            ):
                raise InputError(
                    f"{self.source}/{_INDEX} has no weight_map to files beside it. Copy it again."
                )
            names = sorted(set(shards.values()))
        if self.revision is not None and not all((self.folder / name).is_file() for name in names):
            self._fetch(names)
        return [self.require(name) for name in names]

    def checksum(self, *, added_tokens: bool = True) -> str:
        """Covers every file that is read, wherever the folder lies. That of `added_tokens` may not be."""
        names = (*_SMALL_FILES, ADDED_TOKENS) if added_tokens else _SMALL_FILES
        digests = {}
        for path in [*(self.folder / name for name in names), *self.weight_files()]:
            if path.is_file():
                with path.open("rb") as file:
                    digests[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
        return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()

    def _fetch(self, names: list[str]) -> Path:
        hub = llm_package("huggingface_hub")
        try:
            return Path(hub.snapshot_download(self.source, revision=self.revision, allow_patterns=names))
        except Exception as error:  # The client raises its HTTP library's errors as well as its own.
            cause = " ".join(str(error).split())
            raise InputError(
                f"--model={self.source} is not a folder, and Hugging Face did not give it ({cause:.300}). "
                "Check the name and the network. A gated model needs HF_TOKEN."
            ) from error


class Tensors(Mapping[str, np.ndarray]):
    """The tensors of some safetensors files, each read when it is asked for."""

    def __init__(self, paths: list[Path]) -> None:
        self._safetensors = llm_package("safetensors")
        self._paths: dict[str, Path] = {}
        for path in paths:
            with self._open(path) as file:
                for name in file.keys():  # noqa: SIM118
                    if self._paths.setdefault(name, path) != path:
                        raise InputError(
                            f"{name} is in both {self._paths[name].name} and {path.name}; save it again."
                        )

    def __getitem__(self, name: str) -> np.ndarray:
        # Opened anew each time, since an open file keeps all that was read of it in memory.
        with self._open(self._paths[name]) as file:
            if (dtype := file.get_slice(name).get_dtype()) not in _FLOAT_TYPES:
                raise InputError(f"{name} has type {dtype}; give weights in {' or '.join(_FLOAT_TYPES)}.")
            return file.get_tensor(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def _open(self, path: Path) -> "safetensors.safe_open":
        try:
            return self._safetensors.safe_open(path, framework="numpy")
        except self._safetensors.SafetensorError as error:
            with path.open("rb") as file:
                if file.read(64).startswith(b"version https://git-lfs"):
                    raise InputError(f"{path.name} is a Git LFS pointer; run `git lfs pull`.") from None
            raise InputError(f"{path.name} is cut short or damaged ({error}); copy it again.") from None
