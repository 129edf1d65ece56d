"""How a value-head model, or the classic trainer that holds one, is saved and pushed."""

import os
from pathlib import Path
from typing import Any

from ..distributed.ranks import Ranks
from ..distributed.tensors import is_sharded
from ..saving.card_facts import CardFacts
from ..saving.exports import Exporter
from ..saving.hub import push_without_trainer


class Publishable:
    """Saves and pushes a value-head model.

    Scripts often save on the first process alone, so these methods wait for the other processes only if the weights
    are sharded.
    """

    def _export_parts(self) -> tuple[Any, Any, CardFacts]:
        """Return the value-head model, a tokenizer or None, and the facts for the model cards."""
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
        model_card_prompt: str | list | None = None,
        **push_kwargs: Any,
    ) -> Any:
        """Write the language model or its adapter, the value head, a card, and a trainer's tokenizer.

        Args:
            save_directory: The folder.
            max_shard_size: The largest size of a weights file.
            save_value_model: Whether to add the critic as a model of its own, in `_value_model/`.
            safe_serialization: Must be True, since weights are always saved as safetensors.
            push_to_hub: Whether to push as well, and return the commit.
            repo_id: Where to push. Default: the folder's name.
            model_card_prompt: The prompt in the model cards' code, as a text or a chat.
            push_kwargs: For `push_to_hub`.
        """
        if not safe_serialization:
            raise ValueError("Weights are always safetensors. Remove safe_serialization=False.")
        if not push_to_hub and (unused := [*push_kwargs, *(["repo_id"] if repo_id else [])]):
            raise TypeError(f"save_pretrained has no use for {unused}. Remove them, or set push_to_hub=True.")
        if exporter := self._exporter(save_value_model, max_shard_size):
            exporter.export(Path(save_directory), self._export_parts()[2].with_prompt(model_card_prompt))
        if not push_to_hub:
            return None
        name = repo_id or Path(save_directory).absolute().name
        push_kwargs |= {"max_shard_size": max_shard_size, "model_card_prompt": model_card_prompt}
        return self.push_to_hub(name, save_value_model=save_value_model, **push_kwargs)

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
        value_repo_id: str | None = None,
        max_shard_size: str = "50GB",
        model_card_prompt: str | list | None = None,
    ) -> Any:
        """Publish what `save_pretrained` writes, and return the commit on the first process.

        Args:
            repo_id: The repo.
            commit_message: The commit's message.
            private: Whether a new repo is private.
            token: A Hub token with write access. Default: the token that you logged in with.
            revision, branch: The branch to push to. Give at most one of them.
            save_value_model: Whether to publish the critic too.
            value_repo_id: The critic's repo. Default: `<repo_id>-value-model`.
            max_shard_size: The largest size of a weights file.
            model_card_prompt: The prompt in the model cards' code, as a text or a chat.
        """
        if value_repo_id is not None and not save_value_model:
            raise ValueError("value_repo_id names the critic's repo. Set save_value_model=True to publish it.")
        if revision and branch and revision != branch:
            raise ValueError("revision and branch both name the branch, and they differ. Keep one.")
        if not (exporter := self._exporter(save_value_model, max_shard_size)):
            return None
        access = {"token": token, "private": private, "revision": revision or branch}
        critic, facts = value_repo_id or save_value_model, self._export_parts()[2].with_prompt(model_card_prompt)
        return push_without_trainer(exporter, facts, repo_id, critic, commit_message, **access)

    def _exporter(self, with_critic: bool, max_shard_size: str) -> Exporter | None:
        """Return the exporter, or None on a process that has neither files to write nor shards to contribute."""
        model, tokenizer, _ = self._export_parts()
        ranks, has_shards = Ranks.current(), any(map(is_sharded, model.parameters()))
        if not (ranks.writes or has_shards):
            return None
        parts = model.pretrained_model, model.v_head, tokenizer
        return Exporter(*parts, ranks if has_shards else Ranks(), with_critic, max_shard_size, with_head=True)
