"""The work of `generate`: answer the prompts, and fingerprint every token.

Requests run in rounds, each from an empty cache. A checkpoint therefore needs no KV cache, but only what the
finished rounds wrote, and a resumed run forms the batches of an uninterrupted one.
"""

import collections
import hashlib
import itertools
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypedDict, cast

from jaxfront._io.store._atomic import atomic_write
from jaxfront._io.store._document import Format, read_document, write_document
from jaxfront._jobs.generate._batcher import Batcher, Pass, Request
from jaxfront._jobs.generate._files import COMPLETIONS
from jaxfront._jobs.generate._input import GenerateInput
from jaxfront._jobs.generate._log import record_pass
from jaxfront._jobs.generate._options import GenerateFlags
from jaxfront._jobs.generate.model._decoder import Decoder
from jaxfront._jobs.generate.model._sampling import Sampling
from jaxfront._jobs.generate.prompts._prompt import Prompt
from jaxfront._run._outcome import Results
from jaxfront._run._progress import progress
from jaxfront._run._runner import Run
from jaxfront._run._steps import StepLog
from jaxfront._run.workdir._workdir import Workdir

GenerateRun = Run[GenerateFlags, GenerateInput]

_ROUND = Format("jaxfront.generate.round", 1)


class _Round(TypedDict):
    """The `steps` so far, each request's id and new tokens, and the `timed` tokens and seconds by stage."""

    steps: int
    outputs: list[tuple[str | int, list[int]]]
    timed: dict[str, float]


def generate(run: GenerateRun) -> Results:
    """Runs or resumes the job."""
    data = run.data
    batcher = make_batcher(data)
    paths = itertools.takewhile(Path.exists, (_round_path(run.workdir, n) for n in itertools.count()))
    rounds = [cast(_Round, read_document(path, _ROUND)) for path in paths]
    first = rounds[-1]["steps"] if rounds else 0
    with run.steps(first, clear_tokens=run.options.clear_tokens) as log:
        rounds += _run_rounds(run, batcher, log, len(rounds), first)

    outputs = {id: tokens for done in rounds for id, tokens in done["outputs"]}
    lines = [
        _completion(data, request, prompt, outputs[request.id])
        for prompt, request in zip(data.prompts, data.requests, strict=True)
    ]
    with atomic_write(run.output(COMPLETIONS)) as file:
        file.writelines(json.dumps(line).encode() + b"\n" for line in lines)
    return _results(data, lines, rounds)


def make_batcher(data: GenerateInput) -> Batcher:
    """Loads the weights."""
    options = data.options
    return Batcher(
        decoder=Decoder(data.config, data.weights(), invariant=options.invariant),
        sampling=Sampling(
            repetition_penalty=options.repetition_penalty or 1.0,
            temperature=options.temperature,
            top_k=options.top_k,
            top_p=options.top_p,
        ),
        has_ended=data.has_ended,
        batch_size=options.batch_size,
        prefill_chunk=options.prefill_chunk,
        every_layer=options.tap_layers,
    )


def _round_path(workdir: Workdir, number: int) -> Path:
    return workdir.checkpoint / f"round-{number:06}.json"


def _run_rounds(run: GenerateRun, batcher: Batcher, log: StepLog, saved: int, step: int) -> list[_Round]:
    """Runs and saves those after the first `saved`, which ended at `step`."""
    options = run.options
    requests = run.data.ordered_requests()
    size = options.checkpoint_every * options.batch_size or len(requests)
    rounds: list[_Round] = []
    compiled: set[tuple[int, ...]] = set()
    run.workdir.checkpoint.mkdir(exist_ok=True)
    total = _most_tokens(requests)
    initial = _most_tokens(requests[: size * saved])
    with progress("Generating", unit="token", total=total, initial=initial) as bar:
        for start in range(size * saved, len(requests), size):
            outputs = []
            timed: dict[str, float] = collections.defaultdict(float)
            for done, seconds in _timed(batcher.run(requests[start : start + size])):
                record_pass(log.fingerprints, step, done, options)
                tokens = sum(len(span.tokens) for span in done.fed)
                is_new_shape = done.shapes not in compiled
                compiled.add(done.shapes)
                log.metrics.append(
                    step=step,
                    stage=done.stage,
                    requests=len(done.fed),
                    tokens=tokens,
                    seconds=seconds,
                    new_shape=is_new_shape,
                )
                if not is_new_shape:
                    timed[f"{done.stage}_tokens"] += tokens
                    timed[f"{done.stage}_seconds"] += seconds
                outputs += [(request.id, new) for request, new in done.finished]
                unneeded = sum(request.max_tokens - len(new) for request, new in done.finished)
                bar.update(int((done.logit_rows.positions >= 0).sum()) + unneeded)
                step += 1
            log.sync()
            rounds.append({"steps": step, "outputs": outputs, "timed": dict(timed)})
            write_document(_round_path(run.workdir, start // size), _ROUND, rounds[-1])
    return rounds


def _most_tokens(requests: Sequence[Request]) -> int:
    return sum(request.max_tokens for request in requests)


def _timed(passes: Iterator[Pass]) -> Iterator[tuple[Pass, float]]:
    start = time.perf_counter()
    for done in passes:
        yield done, time.perf_counter() - start
        start = time.perf_counter()


def _completion(data: GenerateInput, request: Request, prompt: Prompt, tokens: list[int]) -> Results:
    finish = "length" if len(tokens) == data.max_tokens(prompt) else "context"
    return {
        "request": request.id,
        "prompt": prompt.content,
        "text": data.text(request, tokens),
        "finish": "stop" if data.has_ended(request, tokens) else finish,
        "prompt_tokens": len(request.prompt),
        "tokens": tokens,
    }


def _results(data: GenerateInput, lines: list[Results], rounds: list[_Round]) -> Results:
    def rate(stage: str) -> float | None:
        tokens, seconds = (
            sum(done["timed"].get(f"{stage}_{unit}", 0) for done in rounds) for unit in ("tokens", "seconds")
        )
        return tokens / seconds if seconds else None

    by_request = sorted(json.dumps([line["request"], line["tokens"]]) for line in lines)
    return {
        **{name: getattr(data.options, name) for name in ("model", "revision", "dtype", "invariant", "chat")},
        "requests": [line["request"] for line in lines],
        "texts": [line["text"] for line in lines],
        "finishes": [line["finish"] for line in lines],
        "prompt_tokens": sum(line["prompt_tokens"] for line in lines),
        "new_tokens": sum(len(line["tokens"]) for line in lines),
        "steps": rounds[-1]["steps"],
        "prefill_tokens_per_second": rate("prefill"),
        "decode_tokens_per_second": rate("decode"),
        "digest": hashlib.sha256("\n".join(by_request).encode()).hexdigest()[:16],
    }
