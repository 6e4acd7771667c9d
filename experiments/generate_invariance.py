"""Answers the same prompts in other batches, with and without `--invariant`, and has `jaxfront diff` compare.

    python -m experiments.generate_invariance --out=runs/invariance [-- MORE_FLAGS_OF_GENERATE]

The workdirs stay in `--out`, and a second run reuses them. Exits with status 1 if invariant runs differ.

The eight built-in prompts are answered in one batch, alone, and reversed in batches of 3 with prefill chunks
of 13.
"""

import contextlib
import io
import json
import sys
from pathlib import Path
from typing import Any

from absl import app, flags

from jaxfront.cli._main import main as jaxfront

_OUT = flags.DEFINE_string("out", "runs/invariance", "The folder of the workdirs.")
_DTYPES = flags.DEFINE_list("dtypes", ["float32", "bfloat16"], "The types to try.")

_BATCHINGS = {
    "batch-8": ["--batch_size=8"],
    "alone": ["--batch_size=1"],
    "reversed": ["--batch_size=3", "--order=reversed", "--prefill_chunk=13"],
}


def _run(*arguments: str) -> dict[str, Any]:
    with contextlib.redirect_stdout(io.StringIO()) as out:
        status = jaxfront([*arguments, "--json"])
    if status > 1:
        sys.exit(status)
    return json.loads(out.getvalue())


def main(arguments: list[str]) -> int:
    rows, is_invariant = [], True
    for dtype in _DTYPES.value:
        for path in ("noinvariant", "invariant"):
            common = [f"--dtype={dtype}", f"--{path}", *arguments[1:]]
            first, *others = (
                _run(
                    "generate", f"--workdir={Path(_OUT.value, f'{dtype}-{path}-{name}')}", *common, *batching
                )
                for name, batching in _BATCHINGS.items()
            )
            for name, other in zip(list(_BATCHINGS)[1:], others, strict=True):
                comparison = _run("diff", first["workdir"], other["workdir"])
                changed = sum(a != b for a, b in zip(first["texts"], other["texts"], strict=True))
                verdict = comparison["first"] and comparison["first"]["reason"]
                verdict = verdict or f"identical, in {comparison['records']:,} records"
                rows.append(
                    f"| {dtype} | `--{path}` | {name} | {changed} of {len(first['texts'])} | {verdict} |"
                )
                is_invariant &= comparison["identical"] or path == "noinvariant"
    print("| Type | Path | Batch 8 against | Texts that differ | `jaxfront diff` |\n|---|---|---|---|---|")
    print("\n".join(rows))
    return 0 if is_invariant else 1


if __name__ == "__main__":
    app.run(main)
