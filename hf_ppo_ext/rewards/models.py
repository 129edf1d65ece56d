"""Reward models: fed the policy's token ids, or the decoded text through a tokenizer of their own."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..forward.passes import forward_scores
from ..forward.runner import Runner
from ..modeling.adapter import adapter_for
from ..modeling.copies import duplicate, shares_weights
from ..modeling.parts import Model, base_of, has_score_head
from ..modeling.vocabulary import vocabulary_mismatch
from ..types import TokenSequence


class RewardModel:
    def __init__(
        self,
        name: str,
        model: Model,
        own_tokenizer: Any,
        policy: Model,
        tokenizer: PreTrainedTokenizerBase,
        *,
        prefers_ids: bool,
    ) -> None:
        self.name = name
        self.model = duplicate(model) if shares_weights(model, policy) else model  # or training would change it
        self.label: int | None = None
        if not has_score_head(model) and not isinstance(base_of(model), PreTrainedModel):
            raise ValueError(f"The reward model {name} needs a `base_model_prefix` and a `score` head.")
        if not has_score_head(model) and not type(base_of(model)).__name__.endswith("Classification"):
            raise ValueError(f"Load the reward model {name} with AutoModelForSequenceClassification.")
        mismatch = vocabulary_mismatch(model, own_tokenizer, policy, tokenizer)
        self.shares_tokenizer = mismatch is None and has_score_head(model)
        self.reads_ids = self.shares_tokenizer and (prefers_ids or own_tokenizer is None)
        if not self.reads_ids and own_tokenizer is None:
            raise ValueError(
                f"The reward model {name} cannot read the policy's token ids: {mismatch or 'it is an encoder'}. "
                "Pass its tokenizer in reward_processing_classes."
            )
        self.tokenizer: PreTrainedTokenizerBase = (
            None if self.reads_ids else copy.deepcopy(own_tokenizer)
        )  # truncating changes a tokenizer's state
        self._warned_of_truncation = False

    @property
    def labels(self) -> list[str]:
        base = base_of(self.model)
        count = getattr(base.score, "out_features", 1) if has_score_head(base) else base.config.num_labels
        names = getattr(getattr(base, "config", None), "id2label", None) or {}
        return [names.get(index, str(index)) for index in range(count)]

    def choose_label(self, wanted: Sequence[str]) -> str | None:
        """Settle which of several labels is the reward, and return it."""
        if len(self.labels) == 1:
            return None
        matches = [label for label in wanted if label.lower() in map(str.lower, self.labels)]
        if len(matches) != 1:
            raise ValueError(f"The reward model {self.name} has the labels {self.labels}. Name one in reward_label.")
        self.label = [label.lower() for label in self.labels].index(matches[0].lower())
        return matches[0]

    def score(self, runner: Runner, sequences: Sequence[list[int]], prompts: list, completions: list) -> list[float]:
        if not self.reads_ids:
            sequences = [
                self._encode(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)
            ]
        inputs = [TokenSequence(ids, values_at=[len(ids) - 1]) for ids in sequences]
        return [reward.item() for reward in runner.values(self.model, self._forward, inputs)]

    def _forward(self, sequences: list[TokenSequence]) -> Tensor:
        logits = forward_scores(self.model, sequences) if has_score_head(self.model) else self._classify(sequences)
        if self.label is None:
            if logits.shape[1] != 1:
                raise ValueError(f"The reward model {self.name} gives {logits.shape[1]} scores per token, not one.")
            return logits[:, 0]
        config = getattr(base_of(self.model), "config", None)
        independent = getattr(config, "problem_type", None) == "multi_label_classification"
        return (logits.sigmoid() if independent else logits.softmax(dim=1))[:, self.label]

    def _classify(self, sequences: list[TokenSequence]) -> Tensor:
        batch = self.tokenizer.pad(
            {"input_ids": [sequence.tokens for sequence in sequences]},
            padding_side="right",
            return_tensors="pt",
            verbose=False,
        )
        return self.model(**batch.to(next(self.model.parameters(), torch.empty(0)).device)).logits.float()

    def _encode(self, content: Any) -> list[int]:
        templated = isinstance(content, list) and self.tokenizer.chat_template is not None
        if templated:
            content = self.tokenizer.apply_chat_template(content, tokenize=False)
        elif isinstance(content, list):
            content = "\n\n".join(message["content"] for message in content)
        ids = self.tokenizer(content, add_special_tokens=not templated, verbose=False)["input_ids"]
        limit = min(
            self.tokenizer.model_max_length, adapter_for(self.model).context_window or self.tokenizer.model_max_length
        )
        if len(ids) > limit:
            if not self._warned_of_truncation:
                warnings.warn(
                    f"The reward model {self.name} reads only the last {limit} tokens of a text.", stacklevel=1
                )
                self._warned_of_truncation = True
            self.tokenizer.truncation_side = "left"
            ids = self.tokenizer(content, add_special_tokens=not templated, truncation=True, max_length=limit).input_ids
        pad = getattr(getattr(base_of(self.model), "config", None), "pad_token_id", None)
        while len(ids) > 1 and ids[-1] == pad:  # a classifier pools at the last token that is not its padding
            ids.pop()
        return ids or [self.tokenizer.eos_token_id or 0]
