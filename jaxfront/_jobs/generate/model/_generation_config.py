"""How a model's makers ask that its tokens be chosen."""

from jaxfront._core._errors import InputError, positive_number
from jaxfront._core._spelling import spell
from jaxfront._core._types import Json
from jaxfront._jobs.generate.model._pretrained import CONFIG, GENERATION_CONFIG, Pretrained

# Settings that nothing here carries out, each with the value, besides an empty one, that asks for nothing.
_UNSUPPORTED: dict[str, Json] = {
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "suppress_tokens", "begin_suppress_tokens")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers")),
    "token_healing": False,
}
_UNSUPPORTED_IN_SAMPLING = {"min_p": 0, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


def repetition_penalty(model: Pretrained, *, is_greedy: bool) -> float:
    """The model's, or 1. Refuses any other setting that changes the choice of a token and has no option."""
    # Older models keep these settings among the decoder's.
    name = GENERATION_CONFIG if (model.folder / GENERATION_CONFIG).is_file() else CONFIG
    stored = {key: value for key, value in model.settings(name).items() if value not in (None, [], {})}
    with model.blame(name):
        for key, neutral in (_UNSUPPORTED | ({} if is_greedy else _UNSUPPORTED_IN_SAMPLING)).items():
            if stored.get(key, neutral) != neutral:
                raise InputError(
                    f"{key} is {stored[key]!r:.60}, which is not supported; give "
                    f"{spell('generation_config', False)} to choose tokens without the model's settings."
                )
        return float(positive_number("repetition_penalty", stored.get("repetition_penalty", 1)))
