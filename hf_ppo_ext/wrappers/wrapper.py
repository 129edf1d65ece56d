"""The policy and the critic as a single module, which is what Trainer and the distributed back ends expect."""

import copy
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCard
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..distributed.ranks import Ranks
from ..forward.critic import CriticNetwork, critic_network
from ..modeling import loading
from ..modeling.adapter import adapter_for
from ..modeling.keywords import current_keywords
from ..modeling.parts import Model, Name, base_of, block_names
from ..modeling.processors import find_processing_class, processor_of, tokenizer_of
from ..saving.card_facts import CardFacts
from ..saving.cards import CRITIC_KEY
from ..saving.exports import Exporter
from ..saving.folders import CARD, SETTINGS_FILE
from ..saving.hub import CRITIC_SUFFIX, push_without_trainer


class PolicyAndValueWrapper(nn.Module):
    """The policy and the critic as one module.

    Args:
        policy: A language model, its id or its folder.
        value_model: A critic with a `score` head, its id or its folder, or a value head on the policy's backbone.
        processing_class: The tokenizer or the processor to save with them.
    """

    def __init__(self, policy: Model | Name, value_model: Model | Name, processing_class: Any = None) -> None:
        super().__init__()
        self.policy = policy = loading.as_policy(policy)
        self.value_model = value_model = loading.as_critic(value_model)
        self.processing_class = processing_class
        self.config = copy.deepcopy(policy.config)  # Trainer modifies this config
        if processing_class is not None:  # otherwise Trainer would align the special tokens itself, with a warning
            names = ("bos_token_id", "eos_token_id", "pad_token_id")
            tokens = {name: getattr(tokenizer_of(processing_class), name) for name in names}
            for config in (self.config, self.config.get_text_config()):
                vars(config).update(tokens)  # `setattr` would refuse None in some configs
        self._no_split_modules = block_names(policy, value_model)

    @property
    def critic(self) -> CriticNetwork:
        """The interface through which the trainer runs `value_model`."""
        known = vars(self).get("_critic")
        if known is None or known.policy is not self.policy or known.model is not self.value_model:
            self._critic = critic_network(self.policy, self.value_model)
            self._critic.may_get_images = processor_of(self.processing_class) is not None
        return self._critic

    @property
    def networks(self) -> list[Model]:
        """The models that have a backbone of their own."""
        return [self.policy, *self.critic.own_networks]

    def forward(self, work: Callable[[], Any] | None = None, **inputs: Any) -> Any:
        """Run both networks.

        Args:
            work: A function to run instead. The trainer passes one, so that it runs inside DDP's and FSDP's hooks.
            inputs: A batch of model inputs.

        Returns:
            The policy's output, and the `[batch, tokens, 1]` values.
        """
        if work is not None:
            return work()
        inputs.update(output_hidden_states=True, return_dict=True)
        output = self.policy(**inputs)
        return output, self.critic.padded_values(inputs, output)

    def view_for_callbacks(self) -> Model:
        """Return the `model` for callbacks: a shallow copy of the policy, with TRL's `policy` and `value_model`."""
        view = object.__new__(type(self.policy))
        vars(view).update(vars(self.policy), policy=self.policy, value_model=self.value_model)
        return view

    # What Trainer and accelerate expect of a PreTrainedModel

    def add_model_tags(self, tags: str | list[str]) -> None:
        """Add `tags` to the policy's card."""
        base_of(self.policy).add_model_tags(tags)

    def tie_weights(self) -> None:
        """Tie the policy's embeddings and head again, after sharding."""
        base_of(self.policy).tie_weights()

    @property
    def is_activation_checkpointing(self) -> bool:
        """Whether any layer recomputes its activations in the backward pass."""
        return any(isinstance(m, GradientCheckpointingLayer) and m.gradient_checkpointing for m in self.modules())

    def activation_checkpointing_enable(self, activation_checkpointing_kwargs: Any = None, **options: Any) -> None:
        """Turn on activation checkpointing in both networks. The arguments are those of transformers' method."""
        under_old_name = options.pop("gradient_checkpointing_kwargs", None)
        settings = activation_checkpointing_kwargs or under_old_name or {}
        for switch in self._checkpointing_switches("enable"):
            switch({"use_reentrant": False, **settings}, **options)
        if not self.is_activation_checkpointing:
            raise ValueError(f"{self.config.model_type} has no layers to checkpoint. Turn checkpointing off.")

    def activation_checkpointing_disable(self) -> None:
        """Turn off activation checkpointing in both networks."""
        for switch in self._checkpointing_switches("disable"):
            switch()

    is_gradient_checkpointing = is_activation_checkpointing
    gradient_checkpointing_enable = activation_checkpointing_enable
    gradient_checkpointing_disable = activation_checkpointing_disable

    def _checkpointing_switches(self, action: str) -> list[Callable]:
        models = [base_of(self.policy), *(adapter_for(each).backbone for each in self.critic.own_networks)]
        return [
            getattr(model, f"activation_checkpointing_{action}", None)  # the name since transformers 5.23
            or getattr(model, f"gradient_checkpointing_{action}")
            for model in models
            if getattr(model, "supports_gradient_checkpointing", False)
        ]

    # Saving without a trainer

    def save_pretrained(
        self,
        save_directory: str | os.PathLike,
        processing_class: Any = None,
        max_shard_size: str = "50GB",
        *,
        model_card_prompt: str | list | None = None,
    ) -> None:
        """Write the policy or its adapter, and the critic to `_value_model/` inside.

        Args:
            save_directory: The folder.
            processing_class: The tokenizer. Default: the wrapper's tokenizer.
            max_shard_size: The largest size of a weights file.
            model_card_prompt: The prompt in the model cards' code, as a text or a chat.
        """
        facts = CardFacts().with_prompt(model_card_prompt)
        self._exporter(processing_class, max_shard_size).export(Path(save_directory), facts)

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
        *,
        model_card_prompt: str | list | None = None,
    ) -> Any:
        """Publish the policy and the critic, each to a repo of its own.

        Args:
            repo_id: The policy's repo.
            value_repo_id: The critic's repo. Default: `<repo_id>-value-model`.
            commit_message: The message of both commits.
            private: Whether new repos are private.
            token: A Hub token with write access. Default: the token that you logged in with.
            revision: The branch.
            processing_class: The tokenizer. Default: the wrapper's tokenizer.
            max_shard_size: The largest size of a weights file.
            model_card_prompt: The prompt in the model cards' code, as a text or a chat.

        Returns:
            The policy's commit.
        """
        exporter, facts = self._exporter(processing_class, max_shard_size), CardFacts().with_prompt(model_card_prompt)
        access = {"token": token, "private": private, "revision": revision}
        return push_without_trainer(exporter, facts, repo_id, value_repo_id or True, commit_message, **access)

    def _exporter(self, processing_class: Any, max_shard_size: str) -> Exporter:
        tokenizer = self.processing_class if processing_class is None else processing_class
        return Exporter(self.policy, self.value_model, tokenizer, Ranks.current(), True, max_shard_size)

    @classmethod
    def from_pretrained(
        cls, name_or_path: str | os.PathLike, value_model_name_or_path: str | os.PathLike | None = None, **kwargs: Any
    ) -> "PolicyAndValueWrapper":
        """Load a policy and its critic.

        Args:
            name_or_path: The policy's folder or repo.
            value_model_name_or_path: The critic's folder or repo. Default: the critic that was saved with the policy.
            kwargs: For transformers' `from_pretrained`. `revision` selects the policy and the critic pushed with it.

        Returns:
            The wrapper around both networks.
        """
        name, source = os.fspath(name_or_path), loading.hub_keywords(kwargs)
        kwargs = {"dtype": torch.float32, **current_keywords(kwargs)}
        named = None if value_model_name_or_path is None else os.fspath(value_model_name_or_path)
        critic_name, revision = _find_critic(name, named, source)
        critic = loading.load_classifier(critic_name, "critic", **{**kwargs, "revision": revision})
        has_tower = not adapter_for(critic).why_no_images
        return cls(
            loading.load_policy(name, **kwargs), critic, find_processing_class(name, critic, has_tower, **source)
        )


def _find_critic(name: str, named: str | None, source: dict[str, Any]) -> tuple[str, str | None]:
    """Return the folder or repo of the critic that goes with the policy `name`, and its revision."""
    revision = source.get("revision")
    paired = loading.paired_critic(name, source) if named is None or not os.path.isdir(name) else None
    if paired is not None and named in (None, paired[0]):
        return paired
    is_commit = re.fullmatch(r"[0-9a-f]{40}", revision or "")  # a commit hash is not valid in another repo
    if named is not None:
        return named, None if is_commit else revision
    if not (os.path.isdir(name) or is_commit):  # older pushes have no PAIR_FILE
        card, settings = (loading.find_file(name, file, source) for file in (CARD, SETTINGS_FILE))
        if card and (linked := ModelCard.load(card).data.get(CRITIC_KEY)):
            return linked, revision
        if settings and (saved := json.loads(Path(settings).read_bytes())).get("save_value_model"):
            return saved["hub_value_model_id"] or name + CRITIC_SUFFIX, revision
    raise FileNotFoundError(
        f"{name} holds no exported critic. Save with save_value_model=True, or pass value_model_name_or_path."
    )
