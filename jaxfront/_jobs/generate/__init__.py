"""The prompts, tokenizer and model files that `generate` reads."""

__all__: list[str] = []
