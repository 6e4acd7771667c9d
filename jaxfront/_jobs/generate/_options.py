"""The options of `jaxfront generate`."""

import dataclasses
import datetime
import math

from jaxfront._core._errors import InputError
from jaxfront._run.options._flags import Role, option
from jaxfront._run.options._shared import OutputFlags, workdir_option

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NO_DATE = "none"
_LEAST_TEMPERATURE = 1e-6
_MOST_PENALTY = 1000


# Those that shape the batches count as changing the result, even with --invariant: they are in the log, and
# a run with other batches is wanted in order to be compared.
@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerateOptions:
    model: str = option(
        DEFAULT_MODEL,
        Role.INPUT,
        "A Llama, Mistral or Qwen2 model: a folder, or a name on Hugging Face. HF_TOKEN, HF_HOME and "
        "HF_HUB_OFFLINE apply.",
    )
    revision: str | None = option(None, Role.INPUT, "A branch, tag or commit on Hugging Face. Default: main.")
    prompts: str | None = option(
        None,
        Role.INPUT,
        "A text file with a prompt on each line, JSON Lines, or a CSV, TSV or Parquet table. Default: eight "
        "built-in questions.",
        is_data=True,
    )
    jsonl: bool | None = option(
        None,
        Role.INPUT,
        'Whether each line is a JSON object, with "prompt" or "messages", and perhaps "id" and "seed". '
        "Default: detected.",
    )
    table: bool | None = option(
        None, Role.INPUT, "Whether the prompts are a column of a table. Default: if a header says so."
    )
    prompt_column: str | None = option(
        None, Role.INPUT, "A name, or a position from 1. Default: a usual name."
    )
    id_column: str | None = option(
        None, Role.INPUT, "The requests' ids, likewise. Default: id, if there is one."
    )
    delimiter: str | None = option(None, Role.INPUT, "Between a table's cells, or 'tab'. Default: detected.")
    header: bool | None = option(None, Role.INPUT, "Whether a row names the columns. Default: detected.")
    encoding: str | None = option(
        None, Role.INPUT, "The prompts' encoding. Default: UTF-8, or that of a byte-order mark."
    )
    prompt_settings: bool = option(
        True,
        Role.INPUT,
        'Whether fields beside a prompt count. Its "max_tokens" and "system" replace the flags, and others, '
        'such as "temperature", must agree with them.',
    )
    chat: bool | None = option(
        None,
        Role.RESULT,
        "Put each prompt in the model's chat template, as a user's message, or have the model continue it as "
        "it is. The template runs in Jinja's sandbox. Default: chat, if the model has a template.",
    )
    system: str | None = option(
        None,
        Role.RESULT,
        "One line, for each chat that has no system message. Put a longer one in the file's messages. "
        "Default: the template's.",
        is_text=True,
    )
    date: str | None = option(
        None,
        Role.RESULT,
        f"For a chat template that asks for it: 2025-01-31, 2025-01-31T09:30 or {NO_DATE}. Default: the day "
        "on which the run began.",
    )
    tokenizer_settings: bool = option(
        True, Role.RESULT, "Apply tokenizer_config.json and the files of added tokens to tokenizer.json."
    )

    max_tokens: int = option(64, Role.RESULT, "The most new tokens for a prompt.", lower_bound=1)
    stop: str | None = option(
        None,
        Role.RESULT,
        r"End a text just before this. \n is a line break. It cannot end with a space.",
        is_text=True,
    )
    ignore_eos: bool = option(False, Role.RESULT, "Go on after the model has ended its text.")
    temperature: float = option(0.0, Role.RESULT, "0 is greedy, and more samples.", lower_bound=0)
    top_k: int = option(0, Role.RESULT, "Sample from this many tokens, or from all with 0.", lower_bound=0)
    top_p: float = option(1.0, Role.RESULT, "Sample from the likeliest tokens that have this probability.")
    repetition_penalty: float | None = option(
        None, Role.RESULT, "Above 1, makes the tokens so far less likely. Default: the model's, or 1."
    )
    generation_config: bool = option(
        True,
        Role.RESULT,
        "Take the default of --repetition_penalty from the model's generation_config.json, and refuse its "
        "other settings that would change a token, such as suppress_tokens. Its stop tokens always count.",
    )
    seed: int = option(
        0,
        Role.RESULT,
        "With a request's id, makes that request's seed.",
        lower_bound=0,
        upper_bound=2**32 - 1,
    )

    invariant: bool = option(
        False, Role.RESULT, "Give each request the same bits at any batch size, order and prefill chunk."
    )
    dtype: str = option(
        "float32",
        Role.RESULT,
        "Of weights, activations and cache. Sums and logits are always float32.",
        enum_values=["float32", "bfloat16"],
    )
    batch_size: int = option(8, Role.RESULT, "Requests that run at a time.", lower_bound=1)
    prefill_chunk: int = option(256, Role.RESULT, "The most tokens of prompts in one pass.", lower_bound=1)
    order: str = option(
        "given",
        Role.RESULT,
        "In which requests start. Results keep the file's order.",
        enum_values=["given", "reversed", "shuffled", "longest"],
    )
    checkpoint_every: int = option(
        16,
        Role.RESULT,
        "Batches' worth of requests between checkpoints, or 0 for only the last.",
        lower_bound=0,
    )

    tap_layers: bool = option(False, Role.RESULT, "Also log every layer's output, for every token.")
    clear_tokens: bool = option(False, Role.RESULT, "Log the tokens in the clear, and key nothing.")
    md5: bool = option(False, Role.RESULT, "Also log MD5s of logits and probabilities, as FastDeploy does.")

    @property
    def stop_text(self) -> str | None:
        return self.stop and self.stop.replace(r"\n", "\n")

    @property
    def now(self) -> datetime.datetime | None:
        """What a chat template is told."""
        return None if self.date in (None, NO_DATE) else datetime.datetime.fromisoformat(str(self.date))

    def __post_init__(self) -> None:
        if self.temperature and not _LEAST_TEMPERATURE <= self.temperature < math.inf:
            raise InputError(
                f"--temperature is {self.temperature}. Give 0, or a finite number from {_LEAST_TEMPERATURE}."
            )
        if not 0 < self.top_p <= 1:
            raise InputError(f"--top_p is {self.top_p}. Give more than 0 and at most 1.")
        if not self.temperature and (self.top_k or self.top_p < 1):
            raise InputError(
                "--top_k and --top_p limit sampling, and decoding is greedy. Give a --temperature."
            )
        penalty = self.repetition_penalty
        if penalty is not None and not 1 / _MOST_PENALTY <= penalty <= _MOST_PENALTY:
            raise InputError(
                f"--repetition_penalty is {penalty}. Give {1 / _MOST_PENALTY} to {_MOST_PENALTY}; 1 is none."
            )
        try:
            _ = self.now
        except ValueError:
            raise InputError(f"--date is {self.date!r}. Give one such as 2025-01-31, or {NO_DATE}.") from None
        for name in ("model", "revision", "prompts", "stop"):
            if getattr(self, name) == "":
                raise InputError(f"--{name} is empty. Give one, or leave the flag out for its default.")
        for name in ("jsonl", "table", "prompt_column", "id_column", "delimiter", "header", "encoding"):
            if self.prompts is None and getattr(self, name) is not None:
                raise InputError(f"--{name} describes a file, and there is none. Give --prompts too.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerateFlags(OutputFlags, GenerateOptions):
    """With those that belong to one call, and not to the run."""

    workdir: str = workdir_option("runs/generate")
