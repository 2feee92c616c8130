"""A checkpoint's tokenizer and chat template. They are built from its data files, so none of its code can run."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from kinetrope.models.checkpoint import Checkpoint
from kinetrope.pipelines.llada2.loop import BlockDenoiseConfig


class Tokenizer:
    """`mask_id` and `eos_id` are those that the files name, or else the published ones."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        try:
            import tokenizers
            from transformers import PreTrainedTokenizerFast
        except ImportError as error:
            raise ImportError("the tokenizer needs transformers: pip install transformers") from error
        self._name, path = checkpoint.name, checkpoint.path("tokenizer.json")
        try:
            self._backend = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"{path} is cut short or is not a tokenizer: {error}") from None
        self._backend.no_truncation()  # a prompt that is too long is refused, never cut
        self._backend.no_padding()
        settings = checkpoint.config("tokenizer_config.json")
        with suppress(FileNotFoundError):
            settings = {**checkpoint.config("special_tokens_map.json"), **settings}
        self._template = settings.get("chat_template")
        with suppress(FileNotFoundError):
            self._template = checkpoint.path("chat_template.jinja").read_text("utf-8-sig")

        keys = ("bos_token", "eos_token", "pad_token", "mask_token")
        special = {key: self._special(key, settings[key]) for key in keys if settings.get(key) is not None}
        self._tokenizer = PreTrainedTokenizerFast(tokenizer_object=self._backend, **special)
        self.mask_id: int = self._tokenizer.mask_token_id if "mask_token" in special else BlockDenoiseConfig.mask_id
        self.eos_id: int | None = self._tokenizer.eos_token_id if "eos_token" in special else BlockDenoiseConfig.eos_id

    def encode(self, text: str, *, chat: bool) -> list[int]:
        """With `chat`, the text is a user's turn, and the ids end where the answer begins."""
        if any("\ud800" <= character <= "\udfff" for character in text):
            raise ValueError("the prompt is not valid UTF-8")
        if chat:
            if not isinstance(self._template, str) or not self._template.strip():
                raise ValueError(f"{self._name} has no chat template: pass --raw to continue the prompt as it is")
            turns = [{"role": "user", "content": text}]
            try:
                text = self._tokenizer.apply_chat_template(
                    turns, chat_template=self._template, add_generation_prompt=True, tokenize=False
                )
            except Exception as error:  # a template is a program, and can raise anything
                raise ValueError(f"the chat template of {self._name} failed: {error}") from None
        return self._backend.encode(text, add_special_tokens=not chat).ids

    def decoder(self) -> Callable[[list[int]], str]:
        """Turns successive runs of ids into text without the EOS, holding back a character until it is whole."""
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(skip_special_tokens=True)
        return lambda ids: "".join(stream.step(self._backend, token) or "" for token in ids if token != self.eos_id)

    def _special(self, key: str, entry: Any) -> str:
        token = entry.get("content") if isinstance(entry, dict) else entry
        if not isinstance(token, str) or self._backend.token_to_id(token) is None:
            raise ValueError(f"the {key} of {self._name} must be a token of its tokenizer.json, got {token!r:.80}")
        return token
