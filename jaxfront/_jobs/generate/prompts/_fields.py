"""The fields beside a prompt that would change its answer, by the names that other programs give them."""

from jaxfront._core._errors import InputError, whole_number
from jaxfront._core._spelling import spell
from jaxfront._core._types import Json
from jaxfront._io.tabular._columns import name_key

_OTHER_NAMES = {
    "max_tokens": ("max_new_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"),
    "system": ("system_prompt", "system_message", "instructions"),
    "stop": ("stop_sequences", "stop_strings"),
    "temperature": ("temp",),
    "top_k": (),
    "top_p": (),
    "repetition_penalty": ("repeat_penalty",),
    "ignore_eos": (),
}
_NEUTRAL: dict[str, Json] = {
    **dict.fromkeys(("n", "best_of", "num_beams", "num_return_sequences"), 1),
    **dict.fromkeys(("length_penalty", "typical_p"), 1),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "no_repeat_ngram_size", "min_p"), 0),
    **dict.fromkeys(("min_tokens", "min_new_tokens", "min_length"), 0),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens"), True),
    **dict.fromkeys(("do_sample", "echo", "continue_final_message"), False),
    # More of the prompt
    **dict.fromkeys(("input", "context", "history", "suffix", "documents", "image", "images")),
    **dict.fromkeys(("tools", "functions", "chat_template", "chat_template_kwargs", "add_special_tokens")),
    # Limits on the answer
    **dict.fromkeys(("max_length", "stop_token_ids", "logit_bias", "bad_words", "response_format")),
    **dict.fromkeys(("grammar", "json_schema", "guided_json", "guided_regex", "guided_choice")),
    # Groups of settings
    **dict.fromkeys(("sampling_params", "generation_config", "parameters", "options")),
}
"""Settings that nothing here carries out, each with the value that asks for nothing."""

_OF_SAMPLING = ("top_k", "top_p", "min_p", "typical_p")
TEXT_SETTINGS = {"system", "stop"} | {name for name, value in _NEUTRAL.items() if value is None}
_SETTINGS = {name_key(name): name for name in (*_OTHER_NAMES, *_NEUTRAL)} | {
    name_key(other): name for name, others in _OTHER_NAMES.items() for other in others
}


def setting_named(field: str) -> str | None:
    """Our name for a field, or None if it only describes the prompt, as `category` does."""
    return _SETTINGS.get(name_key(field))


def settings_in(fields: dict[str, Json]) -> dict[str, Json]:
    """Those of `fields` that ask for something, by our names."""
    settings: dict[str, Json] = {}
    for field, value in fields.items():
        name = setting_named(field)
        if name is None or value in (None, "", [], {}):
            continue
        if settings.setdefault(name, value) != value:
            raise InputError(f"two fields give {name}, with different values; leave one.")
    return settings


def check_settings(settings: dict[str, Json], shared: dict[str, Json]) -> None:
    """A prompt may have its own `max_tokens` and `system`. Other settings must be the run's, `shared`."""
    is_greedy = not shared["temperature"]
    wanted = _NEUTRAL | {name: shared[name] for name in _OTHER_NAMES} | {"do_sample": not is_greedy}
    for name, value in settings.items():
        if is_greedy and name in _OF_SAMPLING:
            continue
        if name == "max_tokens":
            whole_number('"max_tokens"', value, minimum=1)
        elif name == "system":
            if not isinstance(value, str):
                raise InputError(f'"system" is {value!r:.60}; give text.')
        elif value not in (wanted[name], [wanted[name]]):
            problem = "which is not supported; remove the field"
            if name in _OTHER_NAMES:
                problem = f"and this run has {shared[name]!r}; make a run with {spell(name)} for each value"
            raise InputError(
                f'"{name}" is {value!r:.60}, {problem}, or give {spell("prompt_settings", False)} to ignore '
                "every such field."
            )
