"""The value-head models as classic scripts expect them, their frozen references, and how they are saved."""

import os
import re
import tempfile
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from ..distributed.ranks import Ranks
from ..distributed.tensors import whole_state
from ..modeling.adapter import adapter_for
from ..modeling.copies import duplicate
from ..modeling.critics import HEAD_FILE
from ..models import value_head
from ..saving.cards import CardFacts
from ..saving.exports import Exporter
from ..saving.hub import HubRepos


class _WithHead(Exporter):
    def write(self, folder: Path, facts: CardFacts) -> None:
        super().write(folder, facts)
        save_file(whole_state(self.value_model.state_dict(prefix="v_head.")), folder / HEAD_FILE)


class Publishable:
    """Saves and pushes a value-head model. The first process writes, and waits for no other, as scripts expect."""

    def _export_parts(self) -> tuple[Any, Any, CardFacts]:
        """Return the value-head model, a tokenizer or None, and what the cards say."""
        return self, None, CardFacts()

    def save_pretrained(
        self,
        save_directory: str | os.PathLike,
        max_shard_size: str = "50GB",
        *,
        save_value_model: bool = False,
        safe_serialization: bool = True,
        push_to_hub: bool = False,
        repo_id: str | None = None,
        **push_kwargs: Any,
    ) -> Any:
        """Write the language model or its adapter, the value head, a card, and a trainer's tokenizer.

        Args:
            save_directory: The folder.
            max_shard_size: The largest weights file.
            save_value_model: Whether to add the critic as a model of its own, in `_value_model/`.
            safe_serialization: Must be True.
            push_to_hub: Whether to push as well, and return the commit.
            repo_id: Where to push. Default: the folder's name.
            push_kwargs: For `push_to_hub`.
        """
        if not safe_serialization:
            raise ValueError("Weights are always safetensors. Remove safe_serialization=False.")
        if not push_to_hub and (unused := [*push_kwargs, *(["repo_id"] if repo_id else [])]):
            raise TypeError(f"save_pretrained has no use for {unused}. Remove them, or set push_to_hub=True.")
        if Ranks.current().writes:
            self._export(Path(save_directory), save_value_model, max_shard_size)
        name = repo_id or Path(save_directory).absolute().name
        return self.push_to_hub(name, save_value_model=save_value_model, **push_kwargs) if push_to_hub else None

    def push_to_hub(
        self,
        repo_id: str,
        commit_message: str = "Upload model",
        private: bool | None = None,
        token: str | None = None,
        revision: str | None = None,
        *,
        branch: str | None = None,
        save_value_model: bool = False,
    ) -> Any:
        """Publish what `save_pretrained` writes, and return the commit on the first process.

        Args:
            repo_id: The repo.
            commit_message: The commit's message.
            private: Whether a new repo is private.
            token: A Hub token with write access. Default: the stored one.
            revision, branch: Two names for the branch.
            save_value_model: Whether to publish the critic too, in `{repo_id}-value-model`.
        """
        if not Ranks.current().writes:
            return None
        repos = HubRepos.open(repo_id, save_value_model, token=token, private=private, revision=revision or branch)
        with tempfile.TemporaryDirectory() as folder:
            self._export(Path(folder), save_value_model, "50GB", repos)
            return repos.upload_export(Path(folder), commit_message)

    def _export(self, folder: Path, with_critic: bool, max_shard_size: str, repos: HubRepos | None = None) -> None:
        model, tokenizer, facts = self._export_parts()
        exporter = _WithHead(model.pretrained_model, model.v_head, tokenizer, Ranks(), with_critic, max_shard_size)
        if repos is not None:
            exporter.refuse_own_base(repos.policy)
            facts.policy_repo, facts.critic_repo, facts.revision = repos.policy, repos.critic, repos.revision
        exporter.export(folder, facts)


class _Classic(Publishable, value_head.PreTrainedModelWrapper):
    def __init__(self, pretrained_model: Any, **head_settings: Any) -> None:
        super().__init__(pretrained_model, **head_settings)
        if head_settings.get("v_head_init_strategy") is None:
            self.v_head.summary.reset_parameters()

    def __getattr__(self, name: str) -> Any:  # trl's `unwrap_model_for_generation` asks the wrapper for these
        return getattr(self.pretrained_model, name) if "_checkpointing" in name else super().__getattr__(name)


class AutoModelForCausalLMWithValueHead(_Classic, value_head.AutoModelForCausalLMWithValueHead):
    """A decoder-only language model with a value head, which starts at random, as any linear layer does."""


class AutoModelForSeq2SeqLMWithValueHead(_Classic, value_head.AutoModelForSeq2SeqLMWithValueHead):
    """An encoder-decoder with a value head, which starts at random, as any linear layer does."""


def create_reference_model(model: Any, num_shared_layers: int | None = None, pattern: str | None = None) -> Any:
    """Return a frozen copy of a model.

    Args:
        model: A language model, with or without a value head.
        num_shared_layers: Freeze the embeddings and this many layers of `model`, and share them with the copy.
        pattern: How the layers are named, such as `"transformer.h.{layer}"`. Default: found from the model.
    """
    shared = []
    if num_shared_layers is not None:
        towers = adapter_for(getattr(model, "pretrained_model", model)).unused_parts()
        unused = {id(weight) for tower in towers for weight in tower.parameters()}
        weights = {name: weight for name, weight in model.named_parameters() if id(weight) not in unused}
        # A layer's number is the first in a name. Experts, and the parts of a T5 block, have later ones.
        number = rf"^((?!\.\d+\.).)*\.{num_shared_layers}\."
        layer = re.escape(pattern.format(layer=num_shared_layers)) if pattern else number
        first = next((index for index, name in enumerate(weights) if re.search(layer, name)), None)
        if first is None:
            raise ValueError(f"The model has no layer {num_shared_layers}. Lower num_shared_layers, or fix `pattern`.")
        shared = [weight.requires_grad_(False) for weight in list(weights.values())[:first]]
    return duplicate(model, {id(weight): weight for weight in shared}).requires_grad_(False).eval()
