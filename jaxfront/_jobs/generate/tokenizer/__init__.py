"""Turns text into tokens and back, as `transformers` would for the same model, without that package.

`_tokenizer` wraps the `tokenizers` library. `_settings` and `_added_tokens` first merge the model's other
files into its `tokenizer.json`, and `_chat_template` renders a conversation.
"""

__all__: list[str] = []
