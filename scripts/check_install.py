"""Builds the package, checks what the wheel holds, and runs the command from new environments.

Each run starts in an empty folder, with only the core dependencies and the package's folder read-only.
"""

import argparse
import contextlib
import email
import itertools
import json
import os
import random
import shlex
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
UV = [sys.executable, "-m", "uv", "--quiet"]
TINY_RUN = "--steps=20 --dim=8 --batch_size=64 --negatives=16 --clusters=4"
# NNX reaches into JAX's private modules, so it is the first thing that a mismatch of the two breaks.
NNX_PROGRAM = """
import jax.numpy as jnp
from flax import nnx
from jaxfront import determinism

output, layers = determinism.tap(nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0))))(jnp.ones((1, 2)))
assert output.shape == (1, 3) and layers
"""
# File modes bind root only once it has given up its capabilities.
UNPRIVILEGED = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
# These could lead Python to the source tree, or Numba and matplotlib to filled caches, or git astray.
UNSET = ("PYTHON", "VIRTUAL_ENV", "NUMBA_CACHE", "MPL", "GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")


def require(condition: object, complaint: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {complaint}")


def run(*command: object, cwd: Path, **variables: str) -> subprocess.CompletedProcess[str]:
    words = list(map(str, command))
    environment = {name: value for name, value in os.environ.items() if not name.startswith(UNSET)}
    done = subprocess.run(words, cwd=cwd, env=environment | variables, capture_output=True, text=True)
    require(not done.returncode, f"{shlex.join(words)}: status {done.returncode}\n{done.stdout}{done.stderr}")
    return done


def copy_source(folder: Path) -> Path:
    """The working tree as a repository of its own, free of what earlier builds have left."""
    git = ["git", "-c", "user.name=jaxfront", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    folder.mkdir()
    run(*git, "init", cwd=folder)
    run(*git, f"--git-dir={folder}/.git", f"--work-tree={ROOT}", "add", "--all", cwd=ROOT)
    run(*git, "checkout-index", "--all", cwd=folder)
    run(*git, "commit", "--no-verify", "--message=Source", cwd=folder)
    return folder


def package_files(parent: Path) -> dict[str, bytes]:
    paths = (path for path in (parent / "jaxfront").rglob("*") if path.is_file())
    return {str(path.relative_to(parent)): path.read_bytes() for path in paths}


def check_contents(wheel: Path, source: Path) -> list[str]:
    """Returns the core dependencies."""
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    info = "{}-{}.dist-info/".format(*wheel.name.split("-"))
    shipped = {name: content for name, content in files.items() if not name.startswith(info)}
    wrong = {name for name, _ in shipped.items() ^ package_files(source).items()}
    require(not wrong, f"the wheel and jaxfront/ differ in {sorted(wrong)}")
    require("jaxfront/py.typed" in shipped, "the wheel has no py.typed")
    licence = files.get(f"{info}licenses/LICENSE")
    require(licence == (source / "LICENSE").read_bytes(), "the wheel has no licence")
    metadata = email.message_from_bytes(files[f"{info}METADATA"])
    require(metadata["License-Expression"] == "Apache-2.0", "the wheel's metadata names no licence")
    return [line for line in metadata.get_all("Requires-Dist", []) if "extra ==" not in line]


def install(installer: str, python: Path, requirement: str, *options: str) -> None:
    """Replaces jaxfront, and keeps the dependencies that are there."""
    where = python.parent
    if installer == "uv":
        options = (f"--python={python}", "--reinstall-package=jaxfront", *options)
        run(*UV, "pip", "install", *options, requirement, cwd=where)
    else:
        run(python, "-m", "pip", "uninstall", "--yes", "jaxfront", cwd=where)
        run(python, "-m", "pip", "install", "--no-compile", *options, requirement, cwd=where)


@contextlib.contextmanager
def read_only(package: Path) -> Iterator[None]:
    folders = [package, *(path for path in package.rglob("*") if path.is_dir())]
    try:
        for folder in folders:
            folder.chmod(0o555)
        probe = subprocess.run([*UNPRIVILEGED, "touch", package / "probe"], capture_output=True, text=True)
        require(not (package / "probe").exists(), f"{package} can still be written. {probe.stderr}")
        yield
    finally:
        for folder in folders:
            folder.chmod(0o755)


def check_runs(environment: Path, source: Path, version: str, scratch: Path) -> str:
    """Returns the versions that ran."""
    (packages,) = environment.glob("lib/python*/site-packages")
    require(package_files(packages) == package_files(source), "the installed files are not the source's")
    empty, home = Path(tempfile.mkdtemp(dir=scratch)), scratch / "home"
    home.mkdir(exist_ok=True)
    variables = {"HOME": str(home), "XDG_CACHE_HOME": "", "JAX_PLATFORMS": "cpu", "OPENBLAS_NUM_THREADS": "1"}

    def output_of(program: str, arguments: str) -> str:
        done = run(*UNPRIVILEGED, environment / "bin" / program, *arguments.split(), cwd=empty, **variables)
        require("warning" not in done.stderr.lower(), f"{program} {arguments} warned:\n{done.stderr}")
        return done.stdout

    draw = random.Random(0).randrange
    rows = (f"{user},{user % 4}-{draw(20)}\n" for user in range(200) for _ in range(8))
    (empty / "clicks.csv").write_text("user,item\n" + "".join(rows), encoding="utf-8")
    (empty / "nnx_program.py").write_text(NNX_PROGRAM, encoding="utf-8")
    with read_only(packages / "jaxfront"):
        said = output_of("python", "-m jaxfront --version")
        require(said == f"jaxfront {version}\n", f"--version says {said!r}, and the wheel is {version}")
        output_of("python", "nnx_program.py")
        output_of("jaxfront", f"train --workdir=run --data=clicks.csv {TINY_RUN}")
        verdict = json.loads(output_of("jaxfront", "verify run --json"))
    require(verdict["identical"], "the run did not repeat")
    drawn = {path.suffix for path in empty.glob("run/figures/*")}
    require(drawn >= {".csv", ".pdf", ".png"}, "train drew no figures")
    require(any(home.glob(".cache/jaxfront-kernels-*/*")), "no compiled kernel was kept in the user's cache")
    facts = json.loads((empty / "run/environment.json").read_bytes())["environment"]
    return ", ".join(f"{name} {facts[name]}" for name in ("python", "jax", "flax", "numpy", "numba"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", nargs="+", default=[], help="versions, such as 3.11. Default: this one")
    parser.add_argument("--installer", nargs="+", default=["uv"], choices=["uv", "pip"])
    parser.add_argument("--source", nargs="+", default=["wheel"], choices=["wheel", "git"])
    parser.add_argument("--oldest", action="store_true", help="take setup.cfg's lower bounds, with uv")
    flags = parser.parse_args()
    if flags.oldest and (flags.installer, flags.source) != (["uv"], ["wheel"]):
        parser.error("--oldest goes with uv and the wheel")
    found = (
        run("sh", "scripts/find_python.sh", version, cwd=ROOT).stdout.strip() for version in flags.python
    )
    pythons = list(found) or [sys.executable]

    with tempfile.TemporaryDirectory(prefix="jaxfront-install-") as name:
        scratch = Path(name)
        source = copy_source(scratch / "source")
        run(*UV, "build", "--python", sys.executable, "--out-dir", scratch, cwd=source)  # By way of an sdist.
        (wheel,) = scratch.glob("*.whl")
        dependencies = check_contents(wheel, source)
        print(f"passed: the contents of {wheel.name}", flush=True)

        requirements = {"wheel": str(wheel), "git": f"git+{source.as_uri()}"}
        # uv takes the lowest versions only of what it is asked for directly.
        oldest = ["--resolution=lowest-direct", "--only-binary=:all:", *dependencies] * flags.oldest
        # At one path, so that the installs for one Python share their compiled kernels.
        environment = scratch / "environment"
        for python, installer in itertools.product(pythons, flags.installer):
            without_pip = ["--without-pip"] * (installer == "uv")
            run(python, "-m", "venv", "--clear", *without_pip, environment, cwd=scratch)
            for kind in flags.source:
                install(installer, environment / "bin/python", requirements[kind], *oldest)
                versions = check_runs(environment, source, wheel.name.split("-")[1], scratch)
                print(
                    f"passed: NNX, train and verify from {kind} with {installer}, on {versions}", flush=True
                )


if __name__ == "__main__":
    main()
