"""From a dataset row to a prompt's token ids."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from transformers import DataCollatorWithPadding, PreTrainedTokenizerBase

from ..types import Prompt
from ..utils.rows import place_of
from ..utils.text import quote
from ..utils.user_code import private_copy
from .chats import ChatFormat
from .context import context_of, with_context
from .images import check_placeholders, refuse_cut_image
from .parts import has_images, image_column, refuse_media
from .tokenization import MAX_CHARACTERS, added_tokens, truncate

MEDIA_INPUTS = ("pixel_values", "input_features", "input_values")


def token_ids(tokens: Any, vocabulary_size: int | None, what: str) -> list[int]:
    """Return `tokens` as a list, checked to be non-empty and within the vocabulary. Errors call them `what`."""
    if isinstance(tokens, list) and len(tokens) > MAX_CHARACTERS:
        raise ValueError(f"{what} has {len(tokens):,} tokens, and the limit is {MAX_CHARACTERS:,}. Shorten it.")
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


def one_mask_each(queries: Sequence[Any], responses: Sequence[Any], masks: Sequence[Any] | None) -> Sequence[Any]:
    """Return one mask or None for each query, after checking that the three lists are equally long."""
    masks = [None] * len(queries) if masks is None else masks
    if not len(queries) == len(responses) == len(masks):
        raise ValueError(f"Got {len(queries)} queries, {len(responses)} responses and {len(masks)} masks.")
    return masks


def read_mask(mask: Any, length: int, what: str) -> list[bool] | None:
    """Check a user's mask for a response of `length` tokens, and return it as booleans."""
    if mask is None:
        return None
    flags = torch.as_tensor(mask)
    if flags.shape != (length,) or not ((flags == 0) | (flags == 1)).all() or not flags.any():
        raise ValueError(f"{what} needs a 0 or 1 for each of the {length} response tokens, and at least one 1.")
    return flags.bool().tolist()


def _refuse_media_inputs(batch: Mapping[str, Any]) -> None:
    if name := next((name for name in batch if name.startswith(MEDIA_INPUTS)), None):
        raise ValueError(
            f"data_collator gives `{name}`, which the trainer does not take from a batch. Leave it out. For images, "
            "remove the collator, and give each row a chat as its `prompt` and an `image` column."
        )


class CollatedRow(dict):
    """A row taken from a batch that a user's loader has already collated. It is not collated again."""


@dataclass(frozen=True)
class PromptEncoder:
    """Tokenizes prompts, and checks that they fit the models.

    Attributes:
        has_encoder: Whether all models are encoder-decoders, so that prompt and response each get a whole window.
        takes_context: Whether the critic is a separate network, and so can read a `critic_context`.
        reported: The values of `max_length` that have had a truncation warning. Copies of the encoder share this set.
    """

    chat_format: ChatFormat
    vocabulary_size: int | None
    context_window: int | None
    has_encoder: bool = False
    collator: Callable | None = None
    takes_context: bool = True
    response_length: int = 0
    max_length: int | None = None
    reported: set[int | None] = field(default_factory=set)

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.chat_format.tokenizer

    def with_images(self, **changes: Any) -> "PromptEncoder":
        """Return the encoder with other fields in its `ImageReader`."""
        return replace(self, chat_format=replace(self.chat_format, images=replace(self.chat_format.images, **changes)))

    def positions_needed(self, prompt: int, response: int) -> int:
        """Return how much of the context window a prompt and a response of these lengths take."""
        return max(prompt, response + 1) if self.has_encoder else prompt + response

    def encode(self, rows: Sequence[tuple[int, Any]], source: str) -> list[Prompt]:
        """Encode `(index, row)` pairs of the dataset called `source`."""
        for index, row in rows:
            if not isinstance(row, Mapping):
                raise ValueError(f"Row {index} of {source} must be a dict of columns, but is {quote(row)}.")
        inputs = self._collate([row for _, row in rows])
        prompts = [
            self._encode_row(row, collated, f"The prompt in {place_of(index, row, source)}")
            for (index, row), collated in zip(rows, inputs, strict=True)
        ]
        self.report_truncation(prompts)
        if prompts and type(self.collator) is DataCollatorWithPadding and not isinstance(rows[0][1], CollatedRow):
            width = self._collator_width(self.collator, max(max(len(each.ids), each.padded_length) for each in prompts))
            prompts = [replace(prompt, padded_length=width) for prompt in prompts]
        return prompts

    def _collator_width(self, collator: DataCollatorWithPadding, longest: int) -> int:
        """Return the width to which `collator` would pad. `_collate` does not run a collator that only pads."""
        if collator.padding == "max_length":
            longest = max(longest, collator.max_length or self.tokenizer.model_max_length)
        return longest + -longest % (collator.pad_to_multiple_of or 1)

    def from_ids(self, ids: Any, what: str, mask: Any = None, response_length: int | None = None) -> Prompt:
        """Make a prompt from token ids, which may be padded."""
        padded = token_ids(ids, None, what)
        ids = token_ids(self._without_padding(padded, mask), self.vocabulary_size, what)
        prompt = self._fitted(Prompt(ids, self.tokenizer.decode(ids, skip_special_tokens=True)), what, response_length)
        return replace(prompt, padded_length=min(len(padded), self.max_length or len(padded)))

    def report_truncation(self, prompts: Sequence[Prompt]) -> None:
        count = sum(prompt.truncated for prompt in prompts)
        if count and self.max_length not in self.reported:
            self.reported.add(self.max_length)
            warnings.warn(
                f"max_prompt_length={self.max_length} cuts the start off {count} of the {len(prompts)} prompts "
                "checked. `prompts/truncated` logs the count as training goes.",
                stacklevel=1,
            )

    def _collate(self, rows: list[Mapping]) -> list[Mapping]:
        """Apply the user's collator, and split its batch into rows. A collator that only pads is skipped."""
        if not rows or (self.collator is None and not isinstance(rows[0], CollatedRow)):
            return rows
        if self.collator is None or type(self.collator) is DataCollatorWithPadding or isinstance(rows[0], CollatedRow):
            _refuse_media_inputs(rows[0])
            return rows
        batch = self.collator(private_copy(rows))
        if not isinstance(batch, Mapping) or len(batch.get("input_ids", ())) != len(rows):
            raise ValueError("data_collator must return a dict whose `input_ids` has one entry for each row.")
        _refuse_media_inputs(batch)
        kept = [key for key in ("input_ids", "attention_mask") if key in batch]
        return [{key: batch[key][index] for key in kept} for index in range(len(rows))]

    def _encode_row(self, row: Mapping, inputs: Mapping, what: str) -> Prompt:
        if "input_ids" in inputs:
            refuse_media(row["prompt"] if isinstance(row.get("prompt"), list) else [], what)
            if image_column(row, what) or has_images(row):
                self.chat_format.images.refuse_if_unable(what)
                raise ValueError(
                    f"{what} has an image and `input_ids`, and the trainer has to tokenize a prompt with images "
                    "itself. Remove the `input_ids` or the data_collator, and give a chat as the `prompt`."
                )
            prompt = self.from_ids(inputs["input_ids"], what, inputs.get("attention_mask"))
            prompt = replace(prompt, content=row.get("prompt") or prompt.content, is_decoded=not row.get("prompt"))
            prompt = replace(prompt, columns={name: cell for name, cell in row.items() if name != "prompt"})
        elif "prompt" in row:
            prompt = self.chat_format.read_prompt(row, what)
            prompt = self._fitted(replace(prompt, ids=token_ids(prompt.ids, self.vocabulary_size, what)), what)
        else:
            raise ValueError(
                f"{what} is missing: it needs a `prompt` or `input_ids` column, but has {quote(list(row))}."
            )
        return self.add_context(prompt, what)

    def add_context(self, prompt: Prompt, what: str, response_length: int | None = None) -> Prompt:
        """Return the prompt with its `critic_ids` set, if its row has a `critic_context`."""
        if not (context := context_of(prompt.columns, what)):
            return prompt
        if not self.takes_context:
            raise ValueError(
                f"{what} has a critic_context, and a critic on the policy's backbone reads the policy's tokens. "
                "Remove it, or use a model without a value head."
            )
        ids = token_ids(with_context(self.chat_format, prompt.ids, context), self.vocabulary_size, what)
        needed = self.positions_needed(len(ids), response_length or self.response_length)
        if needed > (self.context_window or needed):
            raise ValueError(
                f"{what}, its critic_context and a response need {needed} positions, and the context window has "
                f"{self.context_window}. Shorten the context, or lower response_length."
            )
        return replace(prompt, critic_ids=ids)

    def _without_padding(self, ids: list[int], mask: Any) -> list[int]:
        if mask is not None:
            return [token for token, kept in zip(ids, torch.as_tensor(mask).tolist(), strict=True) if kept]
        pad = self.tokenizer.pad_token_id
        real = [position for position, token in enumerate(ids) if token != pad]
        if pad not in (self.tokenizer.eos_token_id, self.tokenizer.bos_token_id):
            return ids[real[0] : real[-1] + 1] if real else []
        if not real:
            return ids[:1]
        # The pad token is also EOS or BOS: a single one may be real, but several are padding. An added BOS is kept.
        start = real[0] - (added_tokens(self.tokenizer)[0] == [pad]) if real[0] > 1 else 0
        return ids[start : real[-1] + 1 if real[-1] < len(ids) - 2 else None]

    def _fitted(self, prompt: Prompt, what: str, response_length: int | None = None) -> Prompt:
        """Truncate the prompt to `max_length`, and raise if a response would then not fit the context window."""
        check_placeholders(prompt.ids, self.chat_format.images.token_id, prompt.images, what)
        kept = truncate(self.tokenizer, prompt.ids, self.max_length)
        refuse_cut_image(prompt.ids, kept, prompt.images, what)
        response_length = response_length or self.response_length
        if self.context_window is not None and self.positions_needed(len(kept), response_length) > self.context_window:
            raise ValueError(
                f"{what} has {len(kept)} tokens. With a response of {response_length}, that is past the context "
                f"window of {self.context_window}. Set max_prompt_length, or lower response_length."
            )
        return replace(prompt, ids=kept, truncated=len(kept) < len(prompt.ids))
