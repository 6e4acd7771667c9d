"""Keeps the CPU kernels' machine code between processes.

Numba's own cache notices only edits to a kernel's own file, so an upgrade that changes a callee or a constant
elsewhere would run the old code. It also loads from folders that other users can write, and raises on a full
disk or a cut file.

Here each compiled kernel is one file: a SHA-256, and then Numba's pickle. The hash covers the pickle and all
that the code was compiled from, so a stale file and a damaged one are both compiled again and replaced.

A file is named `module.function-VARIANT-INSTALLATION`. Each installation writes only its own, so two versions
never evict each other. It reads any whose hash holds, so a copy of the same sources compiles nothing.
"""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import os
import sys
import uuid
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import llvmlite
import numba
import numpy as np

_PACKAGE_CACHE = Path(__file__).with_name("__pycache__")
_HASH_NBYTES = hashlib.sha256().digest_size


class KernelCache:
    """The `CodeStore` of one function."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._module = function.__module__
        self._name = function.__name__
        file = function.__code__.co_filename
        self._installation = _short_hash(file)
        try:  # Now, since by the first call an upgrade may have replaced the files that were imported.
            self._sources: bytes | None = _hash_of_sources(self._module, file)
        except (OSError, IndexError):  # It came from a zip file, from bytecode alone, or from a prompt.
            self._sources = None

    def load(self, variant: str) -> bytes | None:
        prefix = self._prefix(variant)
        for folder in _folders():
            for stored in _read_all(folder, prefix):
                code = stored[_HASH_NBYTES:]
                if stored[:_HASH_NBYTES] == self._hash(prefix, code):
                    return code
        return None

    def save(self, variant: str, code: bytes) -> None:
        if self._sources is None:
            _warn_once("the package's source files cannot be read. Install it from a wheel")
            return
        prefix = self._prefix(variant)
        causes = []
        for folder in _folders():
            try:
                return _write(folder, prefix + self._installation, self._hash(prefix, code) + code)
            except OSError as error:
                causes.append(f"{folder} ({error.strerror})")
        _warn_once(f"they cannot be kept in {' or '.join(causes)}. Set NUMBA_CACHE_DIR to a folder of yours")

    def _prefix(self, variant: str) -> str:
        """The file's name up to the installation."""
        settings = numba.config.OPT, numba.config.BOUNDSCHECK, sys.hexversion
        key = _short_hash((self._module, variant, settings))
        return f"{self._module.rpartition('.')[2]}.{self._name}-{key}-"

    def _hash(self, prefix: str, code: bytes) -> bytes:
        origin = prefix, self._sources, numba.__version__, llvmlite.__version__, np.__version__
        return hashlib.sha256(ascii(origin).encode() + code).digest()


def _short_hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]


@functools.cache
def _hash_of_sources(module: str, file: str) -> bytes:
    """Covers the module and every module of its package that it imports, directly or not."""
    root = Path(file).parents[module.count(".")]
    hashes: dict[Path, bytes] = {}
    waiting = [Path(file)]
    while waiting:
        path = waiting.pop()
        if path not in hashes:
            hashes[path], imported = _read_module(root, path)
            waiting += imported
    named = sorted((path.relative_to(root).as_posix(), digest) for path, digest in hashes.items())
    return hashlib.sha256(ascii(named).encode()).digest()


@functools.cache
def _read_module(root: Path, path: Path) -> tuple[bytes, list[Path]]:
    """The hash of a module's source, and the files of its own top package that it imports from."""
    source = path.read_bytes()
    package = path.relative_to(root).parts[:-1]
    files = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            files += [_file_of(root, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), ".".join(package))
            files += [_file_of(root, f"{base}.{alias.name}") or _file_of(root, base) for alias in node.names]
    ours = [file for file in files if file and file.relative_to(root).parts[:1] == package[:1]]
    return hashlib.sha256(source).digest(), ours


def _file_of(root: Path, module: str) -> Path | None:
    stem = root.joinpath(*module.split("."))
    return next((file for file in (stem / "__init__.py", stem.with_suffix(".py")) if file.is_file()), None)


def _folders() -> list[Path]:
    """Where kernels are kept, best first."""
    home = os.path.expanduser("~")
    chosen = os.environ.get("XDG_CACHE_HOME", "")
    if numba.config.CACHE_DIR:
        parents = [Path(numba.config.CACHE_DIR)]
    elif os.path.isabs(chosen):
        parents = [_PACKAGE_CACHE, Path(chosen)]
    elif os.path.isabs(home) and os.path.isdir(home):
        parents = [_PACKAGE_CACHE, Path(home, ".cache")]
    else:
        parents = [_PACKAGE_CACHE]
    return [parent / f"jaxfront-kernels-{os.geteuid()}" for parent in parents]


@contextlib.contextmanager
def _private(folder: Path) -> Iterator[int]:
    """A descriptor of `folder`, if it is this user's alone. What is loaded from it runs as this user.

    Files are opened through the descriptor, so it does not matter who can rename the folders above.
    """
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        status = os.fstat(descriptor)
        if status.st_uid != os.geteuid() or status.st_mode & 0o077:
            raise PermissionError(0, "Other users have access to it")
        yield descriptor
    finally:
        os.close(descriptor)


def _read_all(folder: Path, prefix: str) -> Iterator[bytes]:
    """The contents of those files in `folder` that start with `prefix` and can be read."""
    with contextlib.suppress(OSError), _private(folder) as inside:
        for name in sorted(name for name in os.listdir(inside) if name.startswith(prefix)):
            with contextlib.suppress(OSError), open(os.open(name, os.O_RDONLY, dir_fd=inside), "rb") as file:
                yield file.read()


def _write(folder: Path, name: str, content: bytes) -> None:
    """Is atomic, also where several processes compile the same kernel."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    partial = f"{name}.{uuid.uuid4().hex}"
    with _private(folder) as inside:
        try:
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT, 0o600, dir_fd=inside), "wb") as file:
                file.write(content)
            os.replace(partial, name, src_dir_fd=inside, dst_dir_fd=inside)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(partial, dir_fd=inside)


@functools.cache
def _warn_once(cause: str) -> None:
    warnings.warn(f"Each process compiles jaxfront's CPU kernels anew, since {cause}.", stacklevel=1)
