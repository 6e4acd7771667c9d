"""The results of `generate`, as a person reads them."""

import collections

from jaxfront._core._types import Json
from jaxfront._jobs.generate._files import COMPLETIONS
from jaxfront._jobs.generate._options import GenerateFlags
from jaxfront._run._outcome import Results

_MOST_SHOWN = 32
_FINISHES = {
    "stop": "came to an end",
    "length": "cut at --max_tokens",
    "context": "cut at the end of the model's context",
}


def _exchange(request: str | int, prompt: str | list[Json], text: str) -> list[str]:
    asked = " ".join((prompt if isinstance(prompt, str) else prompt[-1]["content"]).split())
    asked = asked if len(asked) <= 90 else asked[:87] + "..."
    answer = [f"    {line}".rstrip(" ") for line in text.expandtabs().split("\n")]
    return [f"[{request}] {asked}", *answer, ""]


def summary(results: Results, prompts: list[str | list[Json]], flags: GenerateFlags) -> list[str]:
    exchanges = list(zip(results["requests"], prompts, results["texts"], strict=True))
    lines = [line for exchange in exchanges[:_MOST_SHOWN] for line in _exchange(*exchange)]
    if len(exchanges) > _MOST_SHOWN:
        lines += [f"... and {len(exchanges) - _MOST_SHOWN:,} more", ""]
    finishes: collections.Counter[str] = collections.Counter(results["finishes"])
    rates = {stage: results[f"{stage}_tokens_per_second"] for stage in ("prefill", "decode")}
    speeds = ", ".join(f"{stage} {rate:,.0f} tokens/s" for stage, rate in rates.items() if rate)
    return [
        *lines,
        f"Model     {results['model']} in {results['dtype']}, "
        + ("through its chat template" if results["chat"] else "with no chat template"),
        f"Requests  {len(exchanges):,}: "
        + ", ".join(f"{finishes[name]:,} {words}" for name, words in _FINISHES.items() if finishes[name]),
        f"Tokens    {results['prompt_tokens']:,} given and {results['new_tokens']:,} new, in "
        f"{results['steps']:,} passes",
        f"Batches   of up to {flags.batch_size:,}, which "
        + ("change no bit" if results["invariant"] else "may change the text; --invariant stops that"),
        f"Speed     {f'{speeds}, without compiling' if speeds else 'not measured: every pass compiled'}",
        f"Digest    {results['digest']}, of every request's tokens",
        f"Workdir   {flags.workdir}, with every text in {COMPLETIONS}",
    ]
