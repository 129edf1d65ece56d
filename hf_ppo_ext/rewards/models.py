"""Reward models: fed the policy's token ids, or the decoded text through a tokenizer of their own."""

import warnings
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data.chats import ChatFormat, TemplateError
from ..data.control_tokens import Escaper
from ..data.messages import Chat, has_prefill, message_text, text_chat, transcript_text
from ..data.parts import images_in
from ..data.tokenization import added_tokens, extend_text, tokenize, truncate
from ..forward.packing import embeddable
from ..forward.passes import forward_scores
from ..forward.runner import FILLER, BatchLimits, Runner
from ..modeling.adapter import adapter_for
from ..modeling.copies import duplicate, shares_weights
from ..modeling.critics import BackboneCritic, critic_metadata
from ..modeling.parts import Model, base_of, has_score_head
from ..modeling.vocabulary import vocabulary_mismatch
from ..types import Episode, Prompt, TokenSequence
from ..utils.text import quote
from .layout import AlignedLayout


def has_custom_forward(model: Model) -> bool:
    """Tell whether a transformers model's `forward` comes from a subclass or from remote code."""
    base = base_of(model)
    return isinstance(base, PreTrainedModel) and not type(base).forward.__module__.startswith(
        ("transformers.", "torch.")
    )


class RewardModel:
    """Scores episodes like the model's own `forward`, or with `prefers_ids` like TRL: `score` at the last token."""

    def __init__(
        self,
        name: str,
        model: Model,
        own_tokenizer: Any,
        policy: Model,
        tokenizer: PreTrainedTokenizerBase,
        *,
        prefers_ids: bool,
        padding_side: str | None = None,
    ) -> None:
        self.name = name
        # Without a copy, training the policy would change a reward model that shares its weights.
        self.model = duplicate(model) if shares_weights(model, policy) else model
        self.label: int | None = None
        if not has_score_head(model) and not isinstance(base_of(model), PreTrainedModel):
            raise ValueError(f"The reward model {name} needs a `base_model_prefix` and a `score` head.")
        is_classifier = any(kind.__name__.endswith("Classification") for kind in type(base_of(model)).__mro__)
        if not has_score_head(model) and not is_classifier:
            raise ValueError(f"Load the reward model {name} with AutoModelForSequenceClassification.")
        mismatch = vocabulary_mismatch(model, own_tokenizer, policy, tokenizer)
        self.shares_tokenizer = mismatch is None and has_score_head(model)
        self.reads_ids = self.shares_tokenizer and (prefers_ids or own_tokenizer is None)
        if not self.reads_ids and own_tokenizer is None:
            raise ValueError(
                f"The reward model {name} cannot read the policy's token ids: {mismatch or 'it is an encoder'}. "
                "Pass its tokenizer in reward_processing_classes."
            )
        self.tokenizer, self.policy_tokenizer, self.chat_format = own_tokenizer, tokenizer, ChatFormat(own_tokenizer)
        # An encoder-decoder's response does not continue its prompt.
        self.follows_encoder = adapter_for(policy).has_encoder
        self.follows_trl = prefers_ids and self.reads_ids
        self.is_custom = has_custom_forward(model) and not self.follows_trl
        if self.follows_trl and is_classifier and has_custom_forward(model):
            warnings.warn(
                f"As in TRL, reward_model is scored by its backbone and `score`, so the `forward` of {name} is not "
                "called. Pass it in reward_funcs if it should be.",
                stacklevel=1,
            )
        self.is_plain = not isinstance(base_of(model), PreTrainedModel | BackboneCritic)
        can_align = self.reads_ids and self._uses_head and not adapter_for(model).has_encoder
        self.asked_side = padding_side if can_align else None
        self.is_aligned = can_align and (padding_side == "left" or (padding_side is None and self.is_plain))
        self._warned_of_truncation = False

    @property
    def labels(self) -> list[str]:
        base = base_of(self.model)
        count = getattr(base.score, "out_features", 1) if has_score_head(base) else base.config.num_labels
        names = getattr(getattr(base, "config", None), "id2label", None) or {}
        return [names.get(index, str(index)) for index in range(count)]

    @property
    def can_start_critic(self) -> bool:
        """Whether a copy of it can initialise the critic. A module without parameters has nothing to train."""
        # Such a module relies on left padding, which a critic does not get.
        if self.is_plain and self.asked_side == "left":
            return False
        return self.shares_tokenizer and len(self.labels) == 1 and next(self.model.parameters(), None) is not None

    def choose_label(self, wanted: Sequence[str]) -> str | None:
        """Choose which of a classifier's labels is the reward, and return it. Returns None if it has only one."""
        if len(self.labels) == 1:
            return None
        matches = [label for label in wanted if label.lower() in map(str.lower, self.labels)]
        if len(matches) != 1:
            raise ValueError(f"The reward model {self.name} has the labels {self.labels}. Name one in reward_label.")
        self.label = [label.lower() for label in self.labels].index(matches[0].lower())
        return matches[0]

    @property
    def _uses_head(self) -> bool:
        return has_score_head(self.model) and not self.is_custom

    def encode(self, episode: Episode, completion: str | Chat, eos_ids: Collection[int]) -> list[int]:
        """Return the ids to read for an episode and its `completion`. `eos_ids` are those of the policy."""
        if self.reads_ids:
            ids = episode.prompt.ids + episode.response
        else:
            ids = self._fit(self._tokenize(episode, completion, episode.response[-1] in eos_ids))
        if self._uses_head and not self.follows_trl:  # a decoder's `forward` pools at the last token that is no padding
            pad = getattr(adapter_for(self.model).config, "pad_token_id", None)
            while len(ids) > 1 and ids[-1] == pad:
                ids.pop()
        return ids

    def score(
        self, runner: Runner, sequences: Sequence[list[int]], episodes: Sequence[Episode], response_length: int
    ) -> list[float]:
        """Return the reward of each sequence that `encode` gave for `episodes`."""
        if self.is_aligned:
            layout = AlignedLayout.of(episodes, response_length)
            return self._score_aligned(runner, layout, sequences, [len(each.prompt.ids) for each in episodes])
        limits = BatchLimits(1) if self.is_custom else None  # an unknown `forward` may not cope with padding
        inputs = [TokenSequence(ids, values_at=[len(ids) - 1]) for ids in sequences]
        return [reward.item() for reward in runner.values(self.model, self._forward, inputs, limits)]

    def _score_aligned(
        self, runner: Runner, layout: AlignedLayout, sequences: Sequence[list[int]], prompt_lengths: list[int]
    ) -> list[float]:
        def work(batch: list[TokenSequence]) -> list[float]:
            return self._rewards(layout.forward_scores(self.model, batch)).tolist()

        inputs = [TokenSequence(ids, prompt_length=n) for ids, n in zip(sequences, prompt_lengths, strict=True)]
        with runner.autocast():
            return runner.map(self.model, work, inputs, [layout.width] * len(inputs), FILLER)

    def _forward(self, sequences: list[TokenSequence]) -> Tensor:
        return self._rewards(forward_scores(self.model, sequences) if self._uses_head else self._classify(sequences))

    def _rewards(self, logits: Tensor) -> Tensor:
        if self.label is None:
            if logits.shape[1] != 1:
                raise ValueError(f"The reward model {self.name} gives {logits.shape[1]} scores for a text, not one.")
            return logits[:, 0]
        config = getattr(base_of(self.model), "config", None)
        independent = getattr(config, "problem_type", None) == "multi_label_classification"
        return (logits.sigmoid() if independent else logits.softmax(dim=1))[:, self.label]

    def _classify(self, sequences: list[TokenSequence]) -> Tensor:
        size, device = adapter_for(self.model).vocabulary_size, next(self.model.parameters()).device
        rows = [embeddable(sequence, size).tokens for sequence in sequences]
        if self.is_custom:
            batch = {"input_ids": torch.tensor(rows), "attention_mask": torch.ones(1, len(rows[0]), dtype=torch.long)}
        else:
            batch = self.tokenizer.pad({"input_ids": rows}, padding_side="right", return_tensors="pt", verbose=False)
        output = base_of(self.model)(**{name: tensor.to(device) for name, tensor in batch.items()})
        if not isinstance(output, Tensor):
            output = output[0] if isinstance(output, tuple) else getattr(output, "logits", None)
        if output is None:
            raise ValueError(f"The `forward` of the reward model {self.name} must return a tensor or have `logits`.")
        return output.float().reshape(len(rows), -1) + critic_metadata(self.model).value_offset

    def check(self, prompt: Prompt) -> None:
        """Raise if the model's chat template cannot take this prompt with an answer."""
        if isinstance(prompt.content, list) and not self.reads_ids and self.tokenizer.chat_template is not None:
            chat = text_chat(prompt.content, what := self._name_prompt(prompt))
            answer = [] if has_prefill(chat) else [{"role": "assistant", "content": "?"}]
            self.chat_format.render(chat + answer, prompt.columns, what, finished=True)

    def _name_prompt(self, prompt: Prompt) -> str:
        return f"For the reward model {self.name}, the prompt {quote(prompt.content)}"

    def _tokenize(self, episode: Episode, completion: str | Chat, ended_in_eos: bool) -> list[int]:
        tokenizer, content = self.tokenizer, episode.prompt.content
        if isinstance(content, str):
            whole = (
                f"{content} {self._extended('', episode)}" if self.follows_encoder else self._extended(content, episode)
            )
            prompt = whole[: len(content.rstrip())]
            return self._tokenize_text(prompt, whole[len(prompt) :], ended_in_eos)
        assert isinstance(completion, list)
        chat = text_chat(content, what := self._name_prompt(episode.prompt))
        completion = [each | {"content": message_text(each)} if images_in([each]) else each for each in completion]
        if has_prefill(chat):
            prefill = chat.pop()
            if episode.transcript is None:  # a transcript's first message has the prefill already
                completion = [{**prefill, "content": self._extended(prefill["content"], episode)}]
        if tokenizer.chat_template is None:
            return self._tokenize_text("", "\n\n".join(map(message_text, chat + completion)), ended_in_eos)
        try:
            return self.chat_format.encode(chat + completion, episode.prompt.columns, what, finished=True)
        except TemplateError:  # the policy wrote these turns, so a malformed one must not stop the run
            one_turn = {"role": "assistant", "content": transcript_text(completion)}
            return self.chat_format.encode([*chat, one_turn], episode.prompt.columns, what, finished=True)

    def _extended(self, text: str, episode: Episode) -> str:
        return extend_text(self.policy_tokenizer, text, episode.prompt.ids, episode.response)

    def _tokenize_text(self, prompt: str, rest: str, ended_in_eos: bool) -> list[int]:
        """Tokenize `prompt + rest`. Literal special tokens count as such in `prompt`, but as plain text in `rest`."""
        tokenizer, escaper = self.tokenizer, Escaper([prompt, rest])
        escaped, (opening, closing) = (
            escaper.escape(rest, self.chat_format.control_tokens.special),
            added_tokens(tokenizer),
        )
        ids = tokenize(tokenizer, prompt + rest) if escaped == rest else escaper.tokenize(tokenizer, prompt + escaped)
        if escaped != rest and ids[: len(opening)] != opening:
            ids = opening + ids
        if not closing and ended_in_eos and tokenizer.eos_token_id is not None:
            closing = [tokenizer.eos_token_id]
        return ids if ids[-len(closing) :] == closing else ids + closing

    def _fit(self, ids: list[int]) -> list[int]:
        limit = min(filter(None, (self.tokenizer.model_max_length, adapter_for(self.model).context_window)))
        if len(ids) > limit and not self._warned_of_truncation:
            self._warned_of_truncation = True
            warnings.warn(f"The reward model {self.name} reads only the last {limit} tokens of a text.", stacklevel=1)
        return truncate(self.tokenizer, ids, limit) or [self.tokenizer.eos_token_id or 0]
