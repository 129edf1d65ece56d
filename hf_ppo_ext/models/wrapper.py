"""The policy and the critic as the one module that Trainer and the distributed back ends see."""

import copy
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCard
from torch import nn
from transformers import AutoModelForSequenceClassification
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import cached_file

from ..distributed.ranks import Ranks
from ..saving.cards import CRITIC_KEY, CardFacts
from ..saving.exports import CRITIC_FOLDER, Exporter
from ..saving.hub import CRITIC_SUFFIX, HubRepos
from .architectures import Model, backbone_of, base_of, block_names
from .forward import Readings, read_hidden_states, read_policy, read_scores
from .layout import Span
from .loading import find_tokenizer, hub_keywords, load_policy
from .modes import ppo_mode
from .value_head import ValueHead


class PolicyAndValueWrapper(nn.Module):
    """`policy`, a causal language model, and `value_model`, a critic with a `score` head."""

    def __init__(self, policy: Model, value_model: Model, processing_class: Any = None) -> None:
        super().__init__()
        self.policy = policy
        self.value_model = value_model
        self.processing_class = processing_class
        self.config = copy.deepcopy(policy.config)  # Trainer writes to this one, and the policy's stays as it came
        if processing_class is not None:  # so that Trainer finds nothing to align and warn about
            for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
                setattr(self.config, name, getattr(processing_class, name))
        self._no_split_modules = block_names(policy, value_model)

    @property
    def shares_backbone(self) -> bool:
        return isinstance(self.value_model, ValueHead)

    @property
    def critic_backbone(self) -> Model:
        return backbone_of(self.policy if self.shares_backbone else self.value_model)

    def forward(self, work: Callable[[], Any] | None = None, **inputs: Any) -> Any:
        """The policy's output and the `[batch, tokens, 1]` values for a batch of model inputs.

        The trainer passes `work` instead, so that it runs inside the hooks that DDP and FSDP put on this call.
        """
        if work is not None:
            return work()
        inputs.update(output_hidden_states=True, return_dict=True)
        output = self.policy(**inputs)
        if self.shares_backbone:
            return output, self.value_model(output.hidden_states[-1])
        return output, base_of(self.value_model).score(self.critic_backbone(**inputs).hidden_states[-1])

    def read(self, spans: Sequence[Span], temperature: float) -> Readings:
        """Log-probabilities, entropy and values, in one backbone pass where the two share it."""
        if self.shares_backbone:
            return read_policy(self.policy, spans, temperature, self.value_model)
        return read_policy(self.policy, spans, temperature)._replace(values=self.read_values(spans).values)

    def read_values(self, spans: Sequence[Span]) -> Readings:
        """Values alone. No gradient reaches the policy, even through a shared backbone."""
        if not self.shares_backbone:
            return Readings(values=read_scores(self.value_model, spans)[:, 0])
        with torch.no_grad(), ppo_mode(self.policy):
            hidden = read_hidden_states(self.policy, spans)
        return Readings(values=self.value_model(hidden)[:, 0].float())

    def view_for_callbacks(self) -> Model:
        """The policy, as stock callbacks expect, with the `policy` and `value_model` that TRL's could read."""
        view = object.__new__(type(self.policy))
        vars(view).update(vars(self.policy), policy=self.policy, value_model=self.value_model)
        return view

    # What Trainer and accelerate expect of a PreTrainedModel

    def tie_weights(self) -> None:
        base_of(self.policy).tie_weights()

    @property
    def is_activation_checkpointing(self) -> bool:
        return any(isinstance(m, GradientCheckpointingLayer) and m.gradient_checkpointing for m in self.modules())

    def activation_checkpointing_enable(self, activation_checkpointing_kwargs: Any = None, **options: Any) -> None:
        settings = activation_checkpointing_kwargs or options.pop("gradient_checkpointing_kwargs", None)
        options.pop("gradient_checkpointing_kwargs", None)
        for switch in self._checkpointing_switches("enable"):
            switch({"use_reentrant": False, **(settings or {})}, **options)
        if not self.is_activation_checkpointing:
            raise ValueError(f"{self.config.model_type} has no layers to checkpoint. Turn checkpointing off.")

    def activation_checkpointing_disable(self) -> None:
        for switch in self._checkpointing_switches("disable"):
            switch()

    is_gradient_checkpointing = is_activation_checkpointing
    gradient_checkpointing_enable = activation_checkpointing_enable
    gradient_checkpointing_disable = activation_checkpointing_disable

    def _checkpointing_switches(self, action: str) -> list[Callable]:
        models = [base_of(self.policy)] if self.shares_backbone else [base_of(self.policy), self.critic_backbone]
        return [
            getattr(model, f"activation_checkpointing_{action}", None)  # the name since transformers 5.23
            or getattr(model, f"gradient_checkpointing_{action}")
            for model in models
            if getattr(model, "supports_gradient_checkpointing", False)
        ]

    # Saving without a trainer

    def save_pretrained(
        self, save_directory: str | os.PathLike, processing_class: Any = None, max_shard_size: str = "50GB"
    ) -> None:
        """Write the plain policy or its adapter, and the critic to `_value_model/` inside."""
        self._exporter(processing_class, max_shard_size).export(Path(save_directory), CardFacts())

    def push_to_hub(
        self,
        repo_id: str,
        value_repo_id: str | None = None,
        commit_message: str = "Upload model",
        private: bool | None = None,
        token: str | None = None,
        revision: str | None = None,
        processing_class: Any = None,
        max_shard_size: str = "50GB",
    ) -> Any:
        """Publish the policy to `repo_id`, and the critic to `value_repo_id` or `<repo_id>-value-model`."""
        exporter = self._exporter(processing_class, max_shard_size)
        repos = HubRepos.open(repo_id, value_repo_id or True, token=token, private=private, revision=revision)
        exporter.refuse_own_base(repos.policy)
        with tempfile.TemporaryDirectory() as folder:
            exporter.export(Path(folder), CardFacts(repos.policy, repos.critic, revision))
            return repos.upload_export(Path(folder), commit_message)

    def _exporter(self, processing_class: Any, max_shard_size: str) -> Exporter:
        tokenizer = self.processing_class if processing_class is None else processing_class
        return Exporter(self.policy, self.value_model, tokenizer, Ranks.current(), True, max_shard_size)

    @classmethod
    def from_pretrained(
        cls, name_or_path: str | os.PathLike, value_model_name_or_path: str | os.PathLike | None = None, **kwargs: Any
    ) -> "PolicyAndValueWrapper":
        """Load both from a folder, or from the policy's repo and the critic's repo that its card names."""
        name, source = os.fspath(name_or_path), hub_keywords(kwargs)
        kwargs.setdefault("dtype", torch.float32)
        critic_name = os.fspath(value_model_name_or_path or _find_critic(name, source))
        critic = AutoModelForSequenceClassification.from_pretrained(critic_name, **kwargs)
        return cls(load_policy(name, **kwargs), critic, find_tokenizer(name, **source))


def _find_critic(name: str, source: dict[str, Any]) -> str:
    if not os.path.isdir(name):
        card = cached_file(name, "README.md", _raise_exceptions_for_missing_entries=False, **source)
        return (card and ModelCard.load(card).data.get(CRITIC_KEY)) or name + CRITIC_SUFFIX
    folder = os.path.join(name, CRITIC_FOLDER)
    if not os.path.isfile(os.path.join(folder, "config.json")):
        raise FileNotFoundError(
            f"{name} holds no exported critic. Save with save_value_model=True, or pass value_model_name_or_path."
        )
    return folder
