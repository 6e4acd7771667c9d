"""`jaxfront generate`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from jaxfront._jobs.generate._files import COMPLETIONS
from jaxfront._jobs.generate._options import GenerateFlags
from jaxfront._jobs.generate._summary import summary
from jaxfront._run._job import Context, Figures, Input, Job
from jaxfront._run._outcome import Results

if TYPE_CHECKING:
    from jaxfront._jobs.generate._input import GenerateInput
    from jaxfront._jobs.generate._work import GenerateRun


class Generate(Job[GenerateFlags, "GenerateInput"]):
    """Answer prompts with a language model, fingerprint every token, and make the bits ignore the batch.

    Sampling. --repetition_penalty applies first, also to greedy decoding; the log has the logits
    without it. --temperature, --top_k and --top_p follow in this order, and ties at a limit are kept.
    These three and --max_tokens have the same defaults for every model.

    Models. Layers may have grouped-query attention, any even head_dim, biases, sliding windows, and
    tied or untied embeddings. Rotary positions may be plain, linear or llama3. Weights may be bfloat16,
    float16, float32 or float64, in one file or in shards. These are refused: custom code (auto_map),
    activations other than SiLU, yarn, dynamic or longrope positions, partial or interleaved rotation,
    quantised weights, an adapter in the folder, and a tensor that is missing, misshapen or left over.

    Tokenizers. tokenizer_class may be that of Llama, Code Llama, Qwen2, GPT-2 or GPT-NeoX, or the
    generic one. The added and special tokens of tokenizer_config.json, special_tokens_map.json and
    added_tokens.json count, as do add_prefix_space, legacy, split_special_tokens, fix_mistral_regex and
    clean_up_tokenization_spaces. Custom code is refused, and so is a prompt with a token that the files
    number in two ways. Three things follow transformers 4, not 5:

    - add_bos_token and add_eos_token count, for the classes of Llama, Code Llama and GPT-NeoX.
    - A byte-level tokenizer splits text as its tokenizer.json says. SmolLM2's splits off digits first.
    - A token counts if any of the files that are read lists it.
    """

    name = "generate"
    options = GenerateFlags
    example = "--workdir=runs/batch-8 --prompts=prompts.txt --batch_size=8 --invariant"
    has_steps = True
    headline = ("new_tokens", "decode_tokens_per_second", "digest")
    incidental_flags = ("batch_size", "prefill_chunk", "order", "checkpoint_every")

    def read(self, options: GenerateFlags, context: Context) -> Input[GenerateFlags, GenerateInput]:
        from jaxfront._jobs.generate._input import read_input

        data = read_input(options, context.workdir)
        remedy = "Give the original model with --model, or the original prompts with --data."
        return Input(cast(GenerateFlags, data.options), data, data.source, lambda: data.sha256, remedy)

    def has_unseen_input(self, options: GenerateFlags) -> bool:
        """A model on a hub may change."""
        return not os.path.isdir(options.model)

    def run(self, run: GenerateRun) -> Results:
        from jaxfront._jobs.generate._work import generate

        return generate(run)

    def outputs(self, input: Input[GenerateFlags, GenerateInput]) -> Sequence[str]:
        return [COMPLETIONS]

    def comparable(self, results: Results) -> Results:
        names = ("texts", "digest")
        return {name: results[name] for name in names}

    def summary(self, run: GenerateRun, results: Results) -> list[str]:
        return summary(results, [prompt.content for prompt in run.data.prompts], run.options)

    def figures(self) -> Figures:
        from jaxfront._run.figures._divergence import BY_REQUEST

        return (BY_REQUEST,)
