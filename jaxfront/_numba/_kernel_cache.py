"""Keeps the CPU kernels' machine code between processes.

Numba's own cache notices only edits to a kernel's own file, so an upgrade that changes a callee or a constant
elsewhere would run the old code. It also loads from folders that other users can write, and raises on a full
disk or a cut file.

Here each compiled kernel is one file: a SHA-256, and then Numba's pickle. The hash covers the pickle and all
that the code was compiled from, so a stale file and a damaged one are both compiled again and replaced.
"""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import os
import pickle
import sys
import uuid
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

_PACKAGE_CACHE = Path(__file__).with_name("__pycache__")
_HASH_NBYTES = hashlib.sha256().digest_size


class KernelCache(NullCache):
    """What Numba asks for `function` before it compiles, and tells afterwards."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        try:  # Now, since by the first call an upgrade may have replaced the files that were imported.
            self._sources: bytes | None = _hash_of_sources(function.__module__, function.__code__.co_filename)
        except (OSError, IndexError):  # It came from a zip file, from bytecode alone, or from a prompt.
            self._sources = None

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        name = self._file_name(signature, context.codegen())
        for folder in _folders():
            try:
                stored = _read(folder, name)
            except OSError:
                continue
            pickled = stored[_HASH_NBYTES:]
            if stored[:_HASH_NBYTES] == self._hash(name, pickled):
                return CompileResult._rebuild(context, *pickle.loads(pickled))
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if self._sources is None:
            _warn_once("the package's source files cannot be read. Install it from a wheel")
            return
        if compiled.library.has_dynamic_globals:  # It holds addresses in this process.
            return
        name, pickled = self._file_name(signature, compiled.codegen), dumps(compiled._reduce())
        causes = []
        for folder in _folders():
            try:
                return _write(folder, name, self._hash(name, pickled) + pickled)
            except OSError as error:
                causes.append(f"{folder} ({error.strerror})")
        _warn_once(f"they cannot be kept in {' or '.join(causes)}. Set NUMBA_CACHE_DIR to a folder of yours")

    def _file_name(self, signature: Any, codegen: Any) -> str:
        """Differs between the variants that are kept side by side, such as those of two installations."""
        function, config = self._function, numba.config
        variant = signature, codegen.magic_tuple(), config.OPT, config.BOUNDSCHECK, sys.hexversion
        key = hashlib.sha256(ascii((variant, function.__code__.co_filename)).encode()).hexdigest()
        return f"{function.__module__.rpartition('.')[2]}.{function.__name__}-{key[:24]}"

    def _hash(self, name: str, pickled: bytes) -> bytes:
        origin = name, self._sources, numba.__version__, llvmlite.__version__, np.__version__
        return hashlib.sha256(ascii(origin).encode() + pickled).digest()


@functools.cache
def _hash_of_sources(module: str, file: str) -> bytes:
    """Covers the module and every module of its package that it imports, directly or not."""
    root = Path(file).parents[module.count(".")]
    hashes: dict[str, bytes] = {}
    waiting = [(module, Path(file))]
    while waiting:
        name, path = waiting.pop()
        if name not in hashes:
            hashes[name], imported = _read_module(name, path)
            paths = ((other, root.joinpath(*other.split(".")).with_suffix(".py")) for other in imported)
            waiting += [(other, path) for other, path in paths if path.is_file()]
    return hashlib.sha256(ascii(sorted(hashes.items())).encode()).digest()


@functools.cache
def _read_module(module: str, path: Path) -> tuple[bytes, set[str]]:
    """The hash of a module's source, and the names within its package that it imports."""
    source = path.read_bytes()
    names: set[str] = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name(
                "." * node.level + (node.module or ""), module.rpartition(".")[0]
            )
            names.update([base, *(f"{base}.{alias.name}" for alias in node.names)])
    prefix = f"{module.partition('.')[0]}."
    return hashlib.sha256(source).digest(), {name for name in names if name.startswith(prefix)}


def _folders() -> list[Path]:
    """Where kernels are kept, best first."""
    home, chosen = os.path.expanduser("~"), os.environ.get("XDG_CACHE_HOME", "")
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


def _read(folder: Path, name: str) -> bytes:
    with _private(folder) as inside, open(os.open(name, os.O_RDONLY, dir_fd=inside), "rb") as file:
        return file.read()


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
