"""Exports: models on disk that load without this package."""

import copy
import os
import shutil
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import split_torch_state_dict_into_shards
from peft import PeftModel
from safetensors.torch import save_file
from torch import Tensor
from transformers import BitsAndBytesConfig, PreTrainedModel

from ..distributed.ranks import Ranks
from ..distributed.tensors import whole, whole_state
from ..forward.critic import critic_network
from ..modeling.adapter import adapter_for
from ..modeling.copies import changing_tensors, merged_copy
from ..modeling.critics import (
    BACKBONE_IN_PARENT,
    CRITIC_FOLDER,
    CRITIC_LABELS,
    HEAD_FILE,
    empty_classifier,
    has_stock_head,
    stock_type,
)
from ..modeling.loading import source_name, source_revision
from ..modeling.parts import Model, base_of, has_score_head
from ..modeling.processors import processor_of, tokenizer_of
from ..utils.overrides import overriding
from ..utils.secrets import redact
from .bases import find_revision, needs_merging, sample_base
from .card_facts import CardFacts
from .cards import Card, TrainingDetails, critic_card, licence_of, policy_card
from .folders import CARD, move_in, replace_model
from .origins import UNRECORDED, WeightOrigin
from .snippets import AdapterBase, choose_example
from .weights import is_finite, write_tensors


def _gather_weights(model: Model, *, keep: bool) -> dict[str, Tensor]:
    """Gather the weights for `save_pretrained`. An adapter's include the embeddings, in case they were resized."""
    tensors = model.state_dict(keep_vars=True)
    if isinstance(model, PeftModel):
        layers = (model.get_input_embeddings(), model.get_output_embeddings())
        embeddings = {id(weight) for layer in layers for weight in layer.parameters()}
        tensors = changing_tensors(model) | {name: t for name, t in tensors.items() if id(t) in embeddings}
    return whole_state(tensors, keep=keep)


def write_policy(model: Model, folder: Path, max_shard_size: str, ranks: Ranks) -> None:
    """Write a language model or its adapter. Every process must call this, since the weights may be sharded."""
    if needs_merging(model):
        model, state = merged_copy(model, keep=ranks.writes, in_fp32=True), None
    else:
        state = _gather_weights(model, keep=ranks.writes)
    with ranks.together():
        if ranks.writes and isinstance(model, PeftModel):
            _write_adapter(model, folder, state)
        elif ranks.writes:
            model.save_pretrained(folder, state_dict=state, max_shard_size=max_shard_size)


def _write_adapter(model: PeftModel, folder: Path, state: dict[str, Tensor] | None) -> None:
    adapter, config = model.active_adapter, model.active_peft_config
    with overriding() as override:  # undone afterwards, since the user may reuse the config on another base
        override(config, "revision", source_revision(model) or config.revision)
        model.save_pretrained(str(folder), state_dict=state, selected_adapters=[adapter])
    if adapter != "default":  # PEFT saves any other adapter in a subfolder, where loaders do not look
        move_in(folder / adapter, folder)
        shutil.rmtree(folder / adapter)


def _adapter_base(model: Model) -> AdapterBase | None:
    if not isinstance(model, PeftModel) or needs_merging(model):
        return None
    base, bitsandbytes = base_of(model), None
    if isinstance(quantization := getattr(base.config, "quantization_config", None), BitsAndBytesConfig):
        bitsandbytes = {name: value for name, value in quantization.to_diff_dict().items() if name[0] != "_"}
    frozen = (weight.dtype for weight in base.parameters() if weight.is_floating_point() and not weight.requires_grad)
    dtype = str(next(frozen, base.dtype)).removeprefix("torch.")
    return AdapterBase(dtype, adapter_for(base).config.vocab_size, bitsandbytes)


ADAPTER_BOOKKEEPING = (
    "base_model_name_or_path",
    "peft_type",
    "task_type",
    "peft_version",
    "auto_mapping",
    "runtime_config",
)


def _adapter_settings_for_card(model: Model) -> dict[str, Any]:
    """Return the kind and size of the model's adapter, and its other settings that are not at their defaults."""
    if not isinstance(model, PeftModel):
        return {}
    config = model.active_peft_config
    defaults, always = {each.name: each.default for each in fields(config)}, ("r", "lora_alpha")
    return {"peft_type": config.peft_type.value} | {
        name: ", ".join(sorted({each.rpartition(".")[2] for each in value}))
        if isinstance(value, set)
        else redact(value)
        for name, value in vars(config).items()
        if name in always or (value and value != defaults.get(name, value) and name not in ADAPTER_BOOKKEEPING)
    }


def _tags(model: Model) -> list[str]:
    return list(getattr(model, "model_tags", None) or ())


def _check_shard_size(size: Any) -> None:
    try:
        split_torch_state_dict_into_shards({"": Tensor(1)}, max_shard_size=size)
    except (TypeError, ValueError):
        raise ValueError(f"max_shard_size must be a size in KB, MB, GB or TB, like '5GB', but is {size!r}.") from None


def _why_not_exportable(backbone: Model, critic: Model) -> str | None:
    if not isinstance(backbone, PreTrainedModel):
        return "its backbone is not a transformers model"
    if not type(backbone.config).__module__.startswith("transformers."):
        return "its backbone is remote code"
    if has_score_head(critic) and not has_stock_head(critic):
        return "its `score` is not one linear layer without a bias"
    return None


class _HeadAlone(NamedTuple):
    """A critic's config and head, which `load_classifier` puts on the policy in the parent folder."""

    config: Any
    weight: Tensor

    def save_pretrained(self, folder: Path, **_: Any) -> None:
        self.config.save_pretrained(folder)
        save_file({"score.weight": self.weight.float().contiguous()}, folder / HEAD_FILE)


@dataclass
class Exporter:
    """Writes the policy and the critic. Every process must call these methods, since weights may be sharded.

    Attributes:
        processing_class: The tokenizer or the processor, or None.
        with_critic: Whether to export the critic as a standalone model. A newly fitted critic is exported anyway.
        with_head: Whether to save the value head of a shared backbone next to the policy's weights.
        critic_origin: Where the critic's weights came from, which decides whether its repo may be public.
    """

    policy: Model
    value_model: Model
    processing_class: Any
    ranks: Ranks
    with_critic: bool
    max_shard_size: str
    with_head: bool = False
    hub_access: dict[str, Any] = field(default_factory=dict, repr=False)  # keywords for reading the base models' cards
    critic_origin: WeightOrigin = UNRECORDED

    def __post_init__(self) -> None:
        self._licences: dict[str, dict[str, str]] = {}
        self.tokenizer, self.processor = tokenizer_of(self.processing_class), processor_of(self.processing_class)
        _check_shard_size(self.max_shard_size)
        self.base_samples = sample_base(self.policy)
        if needs_merging(self.policy):
            warnings.warn(
                f"init_lora_weights={self.policy.active_peft_config.init_lora_weights!r} rewrites the base in a way "
                "that no loader can repeat, so the policy is exported as a whole, merged model.",
                stacklevel=1,
            )
        elif isinstance(self.policy, PeftModel):
            with self.ranks.together():
                if self.ranks.writes:
                    base_of(self.policy).source_revision = find_revision(self.policy, self.base_samples)
        self.use_critic(self.value_model)

    def use_critic(self, value_model: Model) -> None:
        """Make `value_model` the critic that is exported. Raises if it has to be exported, and cannot be."""
        self.value_model, self.critic = value_model, critic_network(self.policy, value_model)
        owner = self.critic.backbone_owner
        self._export_obstacle = _why_not_exportable(adapter_for(owner).backbone, self.value_model)
        if self.with_critic and self._export_obstacle:
            raise ValueError(
                f"The critic cannot be exported for transformers: {self._export_obstacle}. "
                "Use another critic, or turn save_value_model off. Checkpoints keep it either way."
            )
        self._wrapper = None if self.processor is None else adapter_for(self.policy).around(self.critic.backbone)

    @property
    def critic_has_tower(self) -> bool:
        """Whether the critic has learnt from images, and so is exported with the policy's vision tower."""
        return self._wrapper is not None and bool(self.critic.metadata.trained_on_images)

    def _exported_backbone(self) -> Model:
        return self._wrapper if self.critic_has_tower else adapter_for(self.critic.backbone_owner).standalone_backbone()

    def _bare_backbone(self) -> type | None:
        """Return the class of the exported backbone, or None if the critic is exported as a classifier."""
        backbone = self._exported_backbone()
        return stock_type(backbone) if empty_classifier(backbone) is None else None

    def refuse_own_base(self, place: str | Path) -> None:
        """Raise if the policy is an adapter, and `place` is the folder or repo of its base model."""
        base = source_name(self.policy)
        if base and isinstance(self.policy, PeftModel) and os.path.realpath(base) == os.path.realpath(place):
            raise ValueError(f"The adapter would replace its own base model in {place}. Save it somewhere else.")

    def export(self, folder: Path, facts: CardFacts, texts: Mapping[str, str] | None = None) -> list[str]:
        """Replace the model in `folder`, keep its other files, and return the names of the new files.

        `texts` maps the names of additional files to their contents.
        """
        self.refuse_own_base(folder)
        return replace_model(folder, lambda staging: self.write(staging, facts, texts), self.ranks)

    def export_critic(self, folder: Path, facts: CardFacts) -> list[str]:
        """Like `export`, but for the critic alone."""

        def write(staging: Path) -> None:
            self.write_critic(staging)
            self.write_critic_card(staging, facts)

        return replace_model(folder, write, self.ranks)

    def write(
        self, folder: Path, facts: CardFacts, texts: Mapping[str, str] | None = None, may_omit_backbone: bool = False
    ) -> None:
        """Write the policy, the critic, their cards and `texts` straight into `folder`, which should be empty.

        With `may_omit_backbone`, a head on a policy with an adapter is written without a copy of the merged policy.
        """
        for role, model in (("policy", self.policy), ("critic", self.value_model)):
            if self.ranks.max(not is_finite(model)):
                raise FloatingPointError(
                    f"The {role}'s weights are not finite, so nothing was saved, replaced or deleted. "
                    "Resume from the last checkpoint with a lower learning rate, or set max_grad_norm."
                )
        write_policy(self.policy, folder, self.max_shard_size, self.ranks)
        head = whole_state(self.value_model.state_dict(prefix="v_head.", keep_vars=True)) if self.with_head else {}
        if self._exports_critic(facts):
            is_adapter = _adapter_base(self.policy) is not None
            self.write_critic(folder / CRITIC_FOLDER, may_omit_backbone and is_adapter and not self.critic.own_networks)
        elif facts.critic_fit is not None:
            write_tensors(self.value_model, folder / CRITIC_FOLDER, self.ranks)
        with self.ranks.together():
            if not self.ranks.writes:
                return
            (folder / CARD).unlink(missing_ok=True)  # PEFT writes a blank card, which would pass for the user's
            if self.processing_class is not None:
                self.processing_class.save_pretrained(folder)
            if head:
                save_file(head, folder / HEAD_FILE)
            for name, text in (texts or {}).items():
                (folder / name).write_text(text, encoding="utf-8")
            self.write_cards(folder, facts)

    def _exports_critic(self, facts: CardFacts) -> bool:
        return self.with_critic or (facts.critic_fit is not None and self._export_obstacle is None)

    def write_critic(self, folder: Path, omits_backbone: bool = False) -> None:
        """Write the critic as a standalone model with its tokenizer, and without a card."""
        if self.critic.is_trained and not self.critic.own_networks:  # for AutoModelForCausalLMWithValueHead to load
            write_tensors(self.value_model, folder, self.ranks)
        critic = self._head_alone() if omits_backbone else self.critic.export(self.ranks.writes, self.critic_has_tower)
        with self.ranks.together():
            if not self.ranks.writes:
                return
            config = critic.config
            config.id2label, config.label2id = {0: "value"}, CRITIC_LABELS
            config.problem_type = "regression"  # so that pipelines return the raw number
            vars(config).pop("auto_map", None)  # an exported critic needs no remote code
            self.critic.metadata.write_to(config)
            if (tokenizer := self._critic_tokenizer()) is not None:
                config.pad_token_id = config.get_text_config().pad_token_id = tokenizer.pad_token_id
                self._with_processor(tokenizer).save_pretrained(folder)
            critic.save_pretrained(folder, max_shard_size=self.max_shard_size)

    def _head_alone(self) -> "_HeadAlone":
        head: Any = self.value_model.summary
        self.critic.metadata.value_offset = self.critic.offset()
        config = copy.deepcopy(self._exported_backbone().config)
        vars(config)[BACKBONE_IN_PARENT] = True
        return _HeadAlone(config, whole(head.weight))

    def write_cards(self, folder: Path, facts: CardFacts) -> None:
        """Write the policy's card, and the critic's if that was exported to `folder`. Only one process calls this."""
        policy, auto_class = self.policy, adapter_for(self.policy).auto_class
        policy_card(facts, self._training_details(facts, policy, policy), _adapter_base(policy), auto_class).write(
            folder
        )
        if self._exports_critic(facts) and (folder / CRITIC_FOLDER).exists():
            self._critic_card(facts).write(folder / CRITIC_FOLDER)

    def write_critic_card(self, folder: Path, facts: CardFacts) -> list[str]:
        """Write the critic's card beside its export in `folder`, and return the names of the card's files."""
        card = self._critic_card(facts)
        with self.ranks.together():
            if self.ranks.writes:
                card.write(folder)
        return [CARD, *card.pictures]

    def _training_details(self, facts: CardFacts, model: Model, backbone_owner: Model) -> TrainingDetails:
        base, metadata = source_name(backbone_owner), self.critic.metadata
        if base not in self._licences:
            self._licences[base] = licence_of(base, self.hub_access)
        return TrainingDetails(
            base=base,
            licence=self._licences[base],
            tags=_tags(model),
            adapter=_adapter_settings_for_card(backbone_owner),
            rewards=metadata.reward_weights or {},
            reward_descriptions=metadata.reward_descriptions or {},
            several_turns=bool(metadata.several_turns),
            example=choose_example(
                facts.prompt or metadata.model_card_prompt, metadata, self.tokenizer, self.critic_has_tower
            ),
        )

    def _critic_card(self, facts: CardFacts) -> Card:
        return critic_card(
            facts,
            self._training_details(facts, self.value_model, self.critic.backbone_owner),
            meaning=self.critic.metadata.value_meaning,
            needs_context=bool(self.critic.metadata.needs_context),
            offset=self.critic.metadata.value_offset,
            pads_with_eos=self.tokenizer is not None and self._critic_pad_token() == self.tokenizer.eos_token,
            backbone=self._bare_backbone(),
        )

    def _critic_pad_token(self) -> str | None:
        """Choose a pad token that has an embedding and is not EOS, since a classifier reads the last non-pad token."""
        tokenizer, size = self.tokenizer, adapter_for(self.policy).vocabulary_size
        candidates = (tokenizer.pad_token, tokenizer.unk_token, tokenizer.bos_token)
        usable = (token for token in candidates if token and tokenizer.convert_tokens_to_ids(token) < size)
        return next((token for token in usable if token != tokenizer.eos_token), tokenizer.eos_token)

    def _with_processor(self, tokenizer: Any) -> Any:
        """Return the processor around the critic's tokenizer, or that tokenizer alone if the critic reads no images."""
        if not self.critic_has_tower:
            return tokenizer
        processor = copy.copy(self.processing_class)
        processor.tokenizer = tokenizer
        return processor

    def _critic_tokenizer(self) -> Any:
        if self.tokenizer is None:
            return None
        tokenizer = copy.deepcopy(self.tokenizer)
        tokenizer.pad_token = self._critic_pad_token()
        # Pipelines pass no positions, so left padding would shift them.
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
        return tokenizer
