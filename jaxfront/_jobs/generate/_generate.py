"""The job of `jaxfront generate`: answer prompts and fingerprint every token, in a workdir that resumes.

Requests run in rounds, each from an empty cache. A checkpoint therefore needs only what the finished rounds
wrote, and a resumed run forms the batches of an uninterrupted one.
"""

import collections
import hashlib
import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxfront import determinism
from jaxfront._io.store._atomic import atomic_write
from jaxfront._io.store._document import Format, read_document, write_document
from jaxfront._jobs.generate._batcher import Batcher, Request
from jaxfront._jobs.generate._input import GenerateInput
from jaxfront._jobs.generate._log import record_pass
from jaxfront._jobs.generate.model._decoder import Decoder
from jaxfront._jobs.generate.model._sampling import Sampling
from jaxfront._jobs.generate.prompts._read import Prompt
from jaxfront._run._metrics import metrics_file
from jaxfront._run._progress import progress, say
from jaxfront._run.workdir._workdir import Workdir
from jaxfront.determinism._log._environment import describe_environment

COMPLETIONS = "completions.jsonl"
_ROUND = Format("jaxfront.generate.round", 1)

# The `steps` so far, each request's id and new tokens as `outputs`, and `timed` tokens and seconds by stage.
_Round = dict[str, Any]


def generate(data: GenerateInput, workdir: Workdir) -> dict[str, Any]:
    """Runs or resumes the job, and returns its results."""
    options, environment = data.options, describe_environment()
    input, completions = {"source": data.source, "sha256": data.sha256}, workdir.path / COMPLETIONS
    with workdir.claim("generate", options, input, [completions]):
        results = workdir.stored_results()
        if results is not None and completions.exists():
            say(f"The run in {workdir.path} is finished. These are its stored results.")
            return results
        batcher = make_batcher(data)
        saved = itertools.takewhile(Path.exists, (_round_path(workdir, n) for n in itertools.count()))
        rounds = [read_document(path, _ROUND) for path in saved]
        workdir.begin("generate", options, input, environment, step=rounds[-1]["steps"] if rounds else 0)
        rounds += _run_rounds(data, batcher, workdir, rounds)

        outputs = {id: tokens for done in rounds for id, tokens in done["outputs"]}
        lines = [
            _completion(data, request, prompt, outputs[request.id])
            for prompt, request in zip(data.prompts, data.requests, strict=True)
        ]
        with atomic_write(completions) as file:
            file.writelines(json.dumps(line).encode() + b"\n" for line in lines)
        results = _results(data, lines, rounds)
        workdir.write_results(results)
        return results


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


def _run_rounds(data: GenerateInput, batcher: Batcher, workdir: Workdir, saved: list[_Round]) -> list[_Round]:
    """Runs and saves those after the `saved` ones."""
    options, requests = data.options, data.ordered_requests()
    size = options.checkpoint_every * options.batch_size or len(requests)
    step, rounds = saved[-1]["steps"] if saved else 0, []
    seen: set[tuple[int, ...]] = set()
    workdir.checkpoint.mkdir(exist_ok=True)
    with (
        determinism.Recorder(workdir.fingerprints, resume_at=step, clear_tokens=options.clear_tokens) as log,
        metrics_file(workdir.metrics, resume_at=step) as metrics,
        progress(
            "Generating",
            unit="token",
            total=sum(request.max_tokens for request in requests),
            initial=sum(request.max_tokens for request in requests[: size * len(saved)]),
        ) as bar,
    ):
        for start in range(size * len(saved), len(requests), size):
            outputs, timed = [], collections.defaultdict[str, float](float)
            for done, seconds in _timed(batcher.run(requests[start : start + size])):
                record_pass(log, step, done, options)
                tokens, is_first = sum(len(span.tokens) for span in done.fed), done.shapes not in seen
                metrics.append(
                    step=step,
                    stage=done.stage,
                    requests=len(done.fed),
                    tokens=tokens,
                    seconds=seconds,
                    new_shape=is_first,
                )
                if not is_first:
                    timed[f"{done.stage}_tokens"] += tokens
                    timed[f"{done.stage}_seconds"] += seconds
                seen.add(done.shapes)
                outputs += [(request.id, new) for request, new in done.finished]
                unneeded = sum(request.max_tokens - len(new) for request, new in done.finished)
                bar.update(int((done.ends.positions >= 0).sum()) + unneeded)
                step += 1
            log.flush()
            metrics.sync()
            rounds.append({"steps": step, "outputs": outputs, "timed": dict(timed)})
            write_document(_round_path(workdir, start // size), _ROUND, rounds[-1])
    return rounds


def _timed(passes: Iterator[Any]) -> Iterator[tuple[Any, float]]:
    start = time.perf_counter()
    for done in passes:
        yield done, time.perf_counter() - start
        start = time.perf_counter()


def _completion(data: GenerateInput, request: Request, prompt: Prompt, tokens: list[int]) -> dict[str, Any]:
    finish = "length" if len(tokens) == data.max_tokens(prompt) else "context"
    return {
        "request": request.id,
        "prompt": prompt.content,
        "text": data.text(request, tokens),
        "finish": "stop" if data.has_ended(request, tokens) else finish,
        "prompt_tokens": len(request.prompt),
        "tokens": tokens,
    }


def _results(data: GenerateInput, lines: list[dict[str, Any]], rounds: list[_Round]) -> dict[str, Any]:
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
