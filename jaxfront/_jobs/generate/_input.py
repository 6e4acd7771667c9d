"""What `jaxfront generate` reads: the model, and the prompts as requests."""

import dataclasses
import datetime
import hashlib
import json
import os
import struct

import jax
import jax.numpy as jnp

from jaxfront._core._errors import InputError
from jaxfront._core._memory import require_memory
from jaxfront._core._types import Json
from jaxfront._jobs.generate._batcher import Request
from jaxfront._jobs.generate._options import GenerateOptions
from jaxfront._jobs.generate.model._config import DecoderConfig, decoder_config
from jaxfront._jobs.generate.model._generation_config import repetition_penalty
from jaxfront._jobs.generate.model._pretrained import CONFIG, Pretrained, Tensors, llm_package
from jaxfront._jobs.generate.model._weights import Weights, decoder_weights
from jaxfront._jobs.generate.prompts._fields import check_settings, settings_in
from jaxfront._jobs.generate.prompts._prompt import Prompt, PromptFormat, named_prompts
from jaxfront._jobs.generate.prompts._read import read_prompts
from jaxfront._jobs.generate.tokenizer._tokenizer import Tokenizer
from jaxfront._run._progress import say
from jaxfront._run.options._flags import Flags, storable_delimiter
from jaxfront._run.workdir._workdir import Workdir

BUILT_IN_PROMPTS = (
    "Why is the sky blue?",
    "Explain why adding floating-point numbers in another order can give another sum.",
    "Write a Python function that checks whether a number is prime.",
    "Tell me a short story about a lighthouse keeper who has never seen the sea.",
    "What are the main differences between a cat and a dog?",
    "Give me three tips for sleeping well.",
    "How does a hash table work, and what happens when two keys land in the same bucket?",
    "Describe the water cycle to a child.",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerateInput:
    """`options` are settled. `prompts` and `requests` are in the file's order."""

    options: GenerateOptions
    model: Pretrained
    config: DecoderConfig
    tokenizer: Tokenizer
    prompts: list[Prompt]
    requests: list[Request]
    source: str
    sha256: str

    def weights(self) -> Weights:
        paths = self.model.weight_files()
        with self.model.blame():
            return decoder_weights(self.config, Tensors(paths), jnp.dtype(self.options.dtype))

    def max_tokens(self, prompt: Prompt) -> int:
        """As asked for, though the context may end sooner."""
        return _settings(prompt, self.options).get("max_tokens", self.options.max_tokens)

    def has_ended(self, request: Request, new: list[int]) -> bool:
        """Whether the new tokens end with a stop token, or hold the text of --stop."""
        stop = self.options.stop_text
        return self._is_stop_token(new[-1]) or bool(
            stop and stop in self.tokenizer.continuation(request.prompt, new)
        )

    def text(self, request: Request, new: list[int]) -> str:
        """Without what ended it."""
        text = self.tokenizer.continuation(request.prompt, new[:-1] if self._is_stop_token(new[-1]) else new)
        return text.partition(stop)[0] if (stop := self.options.stop_text) else text

    def _is_stop_token(self, token: int) -> bool:
        return token in self.tokenizer.stop_tokens and not self.options.ignore_eos

    def ordered_requests(self) -> list[Request]:
        """In the order in which they start."""
        match self.options.order:
            case "reversed":
                return self.requests[::-1]
            case "shuffled":
                return sorted(self.requests, key=lambda each: _hashed(["order", self.options.seed, each.id]))
            case "longest":
                return sorted(self.requests, key=lambda each: -len(each.prompt))
        return self.requests


def read_input(options: GenerateOptions, workdir: Workdir | None = None) -> GenerateInput:
    """Checks the prompts and the configuration before it fetches any weights. `workdir` may hold the run."""
    for package in ("tokenizers", "safetensors"):
        llm_package(package)
    notes: list[str] = []
    began = workdir.description()["flags"] if workdir and workdir.environment.exists() else {}
    options, prompts = _read_prompts(options, began, notes)
    model = Pretrained(options.model, options.revision)
    model.require(CONFIG)
    stored = model.settings(CONFIG)
    with model.blame(CONFIG):
        config = decoder_config(stored)
    tokenizer = Tokenizer(model, settings=options.tokenizer_settings)
    origin = options.prompts or "the built-in prompts"
    options = _settled(options, began, model, tokenizer)
    requests = []
    for prompt in prompts:
        try:
            requests.append(_request(prompt, options, config, tokenizer))
        except InputError as error:
            raise InputError(f"{origin}, {prompt.place}: {error}") from None
    if not (workdir and workdir.results.exists()):  # A finished run's results need no weights.
        _require_room(requests, options, config)
    for note in notes:
        say(note)
    return GenerateInput(
        options=options,
        model=model,
        config=config,
        tokenizer=tokenizer,
        prompts=prompts,
        requests=requests,
        source=f"{model.source} and {options.prompts or origin}",
        sha256=_checksum(options, model, prompts),
    )


def _settled(
    options: GenerateOptions, began: Flags, model: Pretrained, tokenizer: Tokenizer
) -> GenerateOptions:
    """With the defaults that the model decides. `began` has the flags of the run's first start, if any."""
    penalty = 1.0
    if options.generation_config:
        penalty = repetition_penalty(model, is_greedy=not options.temperature)
    chat = _is_chat(options, tokenizer)
    return dataclasses.replace(
        options,
        model=model.source,
        revision=model.revision,
        prompts=options.prompts and os.path.abspath(options.prompts),
        chat=chat,
        date=_date(options, began, tokenizer) if chat else options.date,
        repetition_penalty=options.repetition_penalty or penalty,
    )


def _checksum(options: GenerateOptions, model: Pretrained, prompts: list[Prompt]) -> str:
    content: list[Json] = [
        model.checksum(added_tokens=options.tokenizer_settings),
        [(prompt.id, prompt.content, prompt.seed) for prompt in prompts],
    ]
    if any(settings := [_settings(prompt, options) for prompt in prompts]):
        content.append(settings)
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()


def _read_prompts(
    options: GenerateOptions, began: Flags, notes: list[str]
) -> tuple[GenerateOptions, list[Prompt]]:
    if options.prompts is None:
        return options, named_prompts(
            (f"line {n}", {"prompt": text}) for n, text in enumerate(BUILT_IN_PROMPTS, 1)
        )
    form = PromptFormat(*(getattr(options, name) for name in PromptFormat._fields))
    if began.get("table") and form.table is None and not form.jsonl:  # The run has settled the question.
        form = form._replace(table=True)
    prompts, is_table = read_prompts(options.prompts, form, notes)
    settled = dataclasses.replace(
        options,
        table=True if is_table else options.table,
        prompt_column=options.prompt_column and options.prompt_column.strip(),
        id_column=options.id_column and options.id_column.strip(),
        delimiter=storable_delimiter(options.delimiter),
    )
    return settled, prompts


def _is_chat(options: GenerateOptions, tokenizer: Tokenizer) -> bool:
    if (options.chat or options.system is not None) and not tokenizer.template:
        raise InputError(f"{options.model} has no chat template. Leave out --chat and --system.")
    if options.chat is False and options.system is not None:
        raise InputError("--system belongs to a chat, and --nochat says that there is none. Leave out one.")
    return bool(tokenizer.template) if options.chat is None else options.chat


def _date(options: GenerateOptions, began: Flags, tokenizer: Tokenizer) -> str | None:
    """A run keeps the day on which it began. It has no hour, so that two runs of one day agree."""
    if options.date or not (tokenizer.template and tokenizer.template.asks_for_date):
        return options.date
    return began.get("date") or datetime.date.today().isoformat()


def _request(
    prompt: Prompt, options: GenerateOptions, config: DecoderConfig, tokenizer: Tokenizer
) -> Request:
    content = prompt.content
    settings = _settings(prompt, options)
    check_settings(settings, vars(options) | {"stop": options.stop_text})
    system = settings.get("system", options.system)
    if "system" in settings and (not options.chat or _has_system_message(content)):
        cause = "it has a system message already" if options.chat else "no chat template is in use"
        raise InputError(f'"system" has no place, since {cause}; remove it, or give --noprompt_settings.')
    if options.chat:
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        if system is not None and not _has_system_message(content):
            messages = [{"role": "system", "content": system}, *messages]
        tokens = tokenizer.encode_chat(messages, options.now)
    elif isinstance(content, str):
        tokens = tokenizer.encode(content)
    else:
        raise InputError('"messages" need a chat template, and none is in use; give "prompt" instead.')
    if not 0 < len(tokens) < config.context:
        raise InputError(
            f"the prompt has {len(tokens):,} tokens; give 1 to {config.context - 1:,}, since the model's "
            f"context is {config.context:,}."
        )
    if max(tokens) >= config.vocab_size:
        raise InputError(
            f"the tokenizer gives token {max(tokens)}, and the model has {config.vocab_size}; give the model "
            "its own tokenizer."
        )
    seed = _hashed([options.seed, prompt.id] if prompt.seed is None else [prompt.seed])
    max_tokens = settings.get("max_tokens", options.max_tokens)
    return Request(prompt.id, tokens, seed, min(max_tokens, config.context - len(tokens)))


def _settings(prompt: Prompt, options: GenerateOptions) -> dict[str, Json]:
    return settings_in(prompt.settings) if options.prompt_settings else {}


def _has_system_message(content: str | list[dict[str, Json]]) -> bool:
    return not isinstance(content, str) and content[0]["role"] == "system"


def _require_room(requests: list[Request], options: GenerateOptions, config: DecoderConfig) -> None:
    """For the weights and the cache, on a CPU. A text that may end early counts only with its prompt."""
    if jax.default_backend() != "cpu":
        return
    item_nbytes = jnp.dtype(options.dtype).itemsize
    layers = len(config.windows)
    layer = 2 * (config.heads + config.kv_heads) * config.head_dim + 3 * config.mlp_size
    weights = config.hidden_size * (layers * layer + config.vocab_size)
    require_memory(weights * item_nbytes, "The model", "give a smaller one, or --dtype=bfloat16")
    is_endless = options.ignore_eos and options.stop is None
    slots = min(options.batch_size, len(requests))
    lengths = sorted(len(each.prompt) + each.max_tokens * is_endless for each in requests)
    # Every slot is as long as the longest, and any full batch has a request of at least this length.
    cache = 2 * layers * config.kv_heads * config.head_dim * slots * lengths[slots - 1]
    require_memory(
        (weights + cache) * item_nbytes,
        f"The model and a cache of {slots:,} x {lengths[slots - 1]:,} tokens",
        "give a smaller --batch_size or --max_tokens",
    )


def _hashed(facts: list[str | int]) -> tuple[int, int]:
    """As two 32-bit words."""
    return struct.unpack_from(">II", hashlib.sha256(json.dumps(facts).encode()).digest())
