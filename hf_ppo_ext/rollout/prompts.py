"""From a dataset row to a prompt's token ids."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import DataCollatorWithPadding

from .episodes import Prompt, quote


def token_ids(tokens: Any, vocabulary_size: int | None, what: str) -> list[int]:
    """A non-empty list of ids that the model has embeddings for."""
    ids = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    if not isinstance(ids, list | tuple) or not all(type(i) is int or hasattr(i, "__index__") for i in ids):
        raise ValueError(f"{what} must be a flat sequence of token ids, but is {quote(ids)}.")
    ids = [int(i) for i in ids]
    if not ids:
        raise ValueError(f"{what} is empty. Remove it, or give it at least one token.")
    if min(ids) < 0 or (vocabulary_size is not None and max(ids) >= vocabulary_size):
        raise ValueError(
            f"{what} has token id {min(ids) if min(ids) < 0 else max(ids)}, but the model has {vocabulary_size} "
            "embeddings. Use the model's own tokenizer, or call resize_token_embeddings."
        )
    return ids


def encode_text(tokenizer: Any, content: Any, what: str, **template_keywords: Any) -> list[int]:
    """The ids of a text, or of a chat that is ready for the assistant to answer or to go on."""
    if content is None or (isinstance(content, str | list) and not content) or str(content).isspace():
        raise ValueError(f"{what} is empty. Remove it, or give it some text.")
    if isinstance(content, str):
        return tokenizer(content, verbose=False)["input_ids"]
    if not isinstance(content, list) or not all(isinstance(m, Mapping) and "role" in m for m in content):
        raise ValueError(f"{what} must be text or a list of chat messages, but is {quote(content)}.")
    if tokenizer.chat_template is None:
        raise ValueError(f"{what} is a chat, but the tokenizer has no chat template. Set one, or use plain text.")
    goes_on = content[-1]["role"] == "assistant"
    text = tokenizer.apply_chat_template(
        content, tokenize=False, add_generation_prompt=not goes_on, continue_final_message=goes_on, **template_keywords
    )
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


@dataclass
class PromptEncoder:
    tokenizer: Any
    vocabulary_size: int | None
    context_window: int | None
    response_length: int
    max_length: int | None = None
    collator: Callable | None = None
    template_keywords: dict[str, Any] = field(default_factory=dict)
    _warned: bool = False

    def encode(self, rows: Sequence[tuple[int, Any]], source: str) -> list[Prompt]:
        """Prompts for `(index, row)` pairs of the dataset called `source`."""
        for index, row in rows:
            if not isinstance(row, Mapping):
                raise ValueError(f"Row {index} of {source} must be a dict of columns, but is {quote(row)}.")
        inputs = self._collate([row for _, row in rows])
        prompts = [
            self._encode_row(row, collated, f"The prompt in row {index} of {source}")
            for (index, row), collated in zip(rows, inputs, strict=True)
        ]
        self.report_truncation(prompts)
        return prompts

    def from_ids(self, ids: Any, what: str, mask: Any = None, response_length: int | None = None) -> Prompt:
        ids = token_ids(self._without_padding(token_ids(ids, None, what), mask), self.vocabulary_size, what)
        return self._fit(ids, self.tokenizer.decode(ids, skip_special_tokens=True), what, response_length)

    def report_truncation(self, prompts: Sequence[Prompt]) -> None:
        count = sum(prompt.truncated for prompt in prompts)
        if count and not self._warned:
            self._warned = True
            warnings.warn(
                f"max_prompt_length={self.max_length} cuts the start off {count} of the {len(prompts)} prompts "
                "checked. `prompts/truncated` logs the count as training goes.",
                stacklevel=1,
            )

    def _collate(self, rows: list[Mapping]) -> list[Mapping]:
        """What the user's collator makes of each row. One that only pads has nothing to add."""
        if not rows or self.collator is None or type(self.collator) is DataCollatorWithPadding:
            return rows
        batch = self.collator(rows)
        if not isinstance(batch, Mapping) or len(batch.get("input_ids", ())) != len(rows):
            raise ValueError("data_collator must return a dict whose `input_ids` has one entry for each row.")
        kept = [key for key in ("input_ids", "attention_mask") if key in batch]
        return [{key: batch[key][index] for key in kept} for index in range(len(rows))]

    def _encode_row(self, row: Mapping, inputs: Mapping, what: str) -> Prompt:
        if "input_ids" in inputs:
            prompt = self.from_ids(inputs["input_ids"], what, inputs.get("attention_mask"))
            prompt.content, prompt.is_decoded = row.get("prompt") or prompt.content, not row.get("prompt")
        elif "prompt" in row:
            ids = encode_text(self.tokenizer, row["prompt"], what, **self.template_keywords)
            prompt = self._fit(token_ids(ids, self.vocabulary_size, what), row["prompt"], what)
        else:
            raise ValueError(f"{what} is missing: it needs a `prompt` or `input_ids` column, but has {list(row)}.")
        prompt.columns = {name: value for name, value in row.items() if name != "prompt"}
        return prompt

    def _without_padding(self, ids: list[int], mask: Any) -> list[int]:
        if mask is not None:
            return [token for token, kept in zip(ids, torch.as_tensor(mask).tolist(), strict=True) if kept]
        pad = self.tokenizer.pad_token_id
        if pad in (self.tokenizer.eos_token_id, self.tokenizer.bos_token_id):  # then it may be meant
            if ids[:2] == [pad, pad]:
                warnings.warn("A prompt starts with repeated padding, which counts as text. Remove it.", stacklevel=1)
            return ids
        real = [position for position, token in enumerate(ids) if token != pad]
        return ids[real[0] : real[-1] + 1] if real else []

    def _fit(self, ids: list[int], content: Any, what: str, response_length: int | None = None) -> Prompt:
        kept = ids[-self.max_length :] if self.max_length else ids
        self.check_window(len(kept), response_length or self.response_length, what)
        return Prompt(kept, content, truncated=len(kept) < len(ids))

    def check_window(self, prompt_length: int, response_length: int, what: str) -> None:
        if self.context_window is not None and prompt_length + response_length > self.context_window:
            raise ValueError(
                f"{what} has {prompt_length} tokens. With a response of {response_length}, that is past the context "
                f"window of {self.context_window}. Set max_prompt_length, or lower response_length."
            )
