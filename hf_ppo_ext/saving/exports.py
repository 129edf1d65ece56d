"""Exports: models on disk that load without this package."""

import copy
import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft import PeftModel
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..distributed.ranks import Ranks
from ..distributed.tensors import whole, whole_state
from ..modeling.adapter import adapter_for
from ..modeling.copies import changing_tensors, merged_copy
from ..modeling.critics import HEAD_FILE, BackboneCritic, critic_from, critic_on
from ..modeling.loading import source_name
from ..modeling.parts import Model, base_of, has_score_head, is_quantized
from .cards import MARKER, CardFacts, critic_card, policy_card
from .weights import TENSORS_FILE, write_tensors

CRITIC_FOLDER = "_value_model"
COMPLETIONS_FOLDER = "_completions"
CARD = "README.md"
# A loader takes any of these for the model, so none may outlive the export that wrote it.
MODEL_FILES = (
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json", "config.json"),
    *("adapter_model.safetensors", "adapter_config.json", HEAD_FILE, TENSORS_FILE),
)


@contextmanager
def write_errors_explained(folder: Path) -> Iterator[None]:
    """Turn each library's way of reporting a full disk into one `OSError`."""
    try:
        yield
    except Exception as error:
        from_torch = isinstance(error, RuntimeError) and any(word in str(error) for word in ("unexpected pos", "write"))
        if not (isinstance(error, OSError | SafetensorError) or from_torch or "os error" in str(error)):
            raise
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        free = shutil.disk_usage(existing).free / 2**20
        raise OSError(
            f"Could not write {folder}: {error}. Its disk has {free:,.0f} MiB free. "
            "If the disk is full, free some space or lower save_total_limit. What was saved before is untouched."
        ) from error


@contextmanager
def staged(folder: Path, ranks: Ranks) -> Iterator[Path]:
    """Yield an empty folder to write in first, so that a failure spoils nothing. It is removed afterwards."""
    try:
        with ranks.together():
            if ranks.writes:
                shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
    finally:
        if ranks.writes:
            shutil.rmtree(folder, ignore_errors=True)


def _is_users_card(path: Path) -> bool:
    return path.name == CARD and path.exists() and MARKER.encode() not in path.read_bytes()


def _move_in(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    stale = {path for pattern in MODEL_FILES for path in target.glob(pattern) if not (source / path.name).exists()}
    if not any(path.suffix == ".safetensors" for path in stale):
        stale.discard(target / "config.json")  # beside no weights, it is not a model's
    for path in list(source.iterdir()):
        if path.is_dir():
            _move_in(path, target / path.name)
        elif not _is_users_card(target / path.name):
            os.replace(path, target / path.name)
    for path in stale:
        path.unlink()


def gather_weights(model: Model, *, keep: bool = True) -> dict[str, Tensor]:
    """Gather what `save_pretrained` needs. For an adapter that includes embeddings, which PEFT saves if resized."""
    tensors = model.state_dict(keep_vars=True)
    if isinstance(model, PeftModel):
        layers = (model.get_input_embeddings(), model.get_output_embeddings())
        embeddings = {id(weight) for layer in layers for weight in layer.parameters()}
        tensors = changing_tensors(model) | {name: t for name, t in tensors.items() if id(t) in embeddings}
    return whole_state(tensors, keep=keep)


def write_policy(model: Model, folder: Path, max_shard_size: str, state: dict[str, Tensor] | None = None) -> None:
    state = gather_weights(model) if state is None else state
    if not isinstance(model, PeftModel):
        model.save_pretrained(folder, state_dict=state, max_shard_size=max_shard_size)
        return
    adapter = model.active_adapter
    model.save_pretrained(str(folder), state_dict=state, selected_adapters=[adapter])
    if adapter != "default":  # PEFT puts other names in a subfolder, where no loader looks
        _move_in(folder / adapter, folder)
        shutil.rmtree(folder / adapter)


def round_trips(model: Model) -> bool:
    """Tell whether `save_pretrained` and `from_pretrained` give back this very model."""
    return isinstance(model, PreTrainedModel) and not is_quantized(model) and not vars(model).get("lacks_towers")


def is_stock_classifier(model: Model) -> bool:
    return round_trips(model) and type(model).__name__.endswith("ForSequenceClassification") and _has_stock_head(model)


def _has_stock_head(model: Model) -> bool:
    head = base_of(model).score
    head = getattr(head, "original_module", head)  # PEFT wraps a head that it trains
    return isinstance(head, nn.Linear) and head.bias is None


@dataclass
class Exporter:
    """Writes the policy and the critic. Every process calls these methods, since weights may be sharded."""

    policy: Model
    value_model: Model
    tokenizer: PreTrainedTokenizerBase
    ranks: Ranks
    with_critic: bool
    max_shard_size: str

    def __post_init__(self) -> None:
        self.shares_backbone = not has_score_head(self.value_model)
        self.critic_source = source_name(self.policy if self.shares_backbone else self.value_model)
        self.offset = 0.0
        if not self.with_critic:
            return
        backbone = adapter_for(self.policy if self.shares_backbone else self.value_model).backbone
        fault = None
        if not isinstance(backbone, PreTrainedModel):
            fault = "its backbone is not a transformers model"
        elif not type(backbone.config).__module__.startswith("transformers."):
            fault = "its backbone is remote code"
        elif not self.shares_backbone and not _has_stock_head(self.value_model):
            fault = "its `score` is not one linear layer without a bias"
        if fault:
            raise ValueError(
                f"The critic cannot be exported for transformers: {fault}. "
                "Use another critic, or turn save_value_model off. Checkpoints keep it either way."
            )

    def refuse_own_base(self, place: str | Path) -> None:
        base = source_name(self.policy)
        if base and isinstance(self.policy, PeftModel) and os.path.realpath(base) == os.path.realpath(place):
            raise ValueError(f"The adapter would replace its own base model in {place}. Save it somewhere else.")

    def export(self, folder: Path, facts: CardFacts) -> None:
        """Write to `folder`, replacing the model that is there and nothing else."""
        self.refuse_own_base(folder)
        if not self.with_critic and (folder / CRITIC_FOLDER).exists():
            warnings.warn(f"{folder / CRITIC_FOLDER} is an earlier save's critic, not this policy's.", stacklevel=1)
        with write_errors_explained(folder), staged(folder / "_saving", self.ranks) as staging:
            self.write(staging, facts)
            with self.ranks.together():
                if self.ranks.writes:
                    _move_in(staging, folder)

    def write(self, folder: Path, facts: CardFacts) -> None:
        state = gather_weights(self.policy, keep=self.ranks.writes)
        with self.ranks.together():
            if self.ranks.writes:
                write_policy(self.policy, folder, self.max_shard_size, state)
                (folder / CARD).unlink(missing_ok=True)  # PEFT's blank template
                if self.tokenizer is not None:
                    self.tokenizer.save_pretrained(folder)
        del state
        if self.with_critic:
            self.write_critic(folder / CRITIC_FOLDER)
        with self.ranks.together():
            if self.ranks.writes:
                self.write_cards(folder, facts)

    def write_critic(self, folder: Path) -> None:
        if self.shares_backbone:  # for AutoModelForCausalLMWithValueHead to load
            write_tensors(self.value_model, folder, self.ranks)
        critic = self._standalone_critic()
        with self.ranks.together():
            if not self.ranks.writes:
                return
            config = critic.config
            config.id2label, config.label2id = {0: "value"}, {"value": 0}
            config.problem_type = "regression"  # so that pipelines return the raw number
            if self.offset:
                config.value_offset = self.offset
            if (tokenizer := self._critic_tokenizer()) is not None:
                config.pad_token_id = tokenizer.pad_token_id
                tokenizer.save_pretrained(folder)
            critic.save_pretrained(folder, max_shard_size=self.max_shard_size)

    def write_cards(self, folder: Path, facts: CardFacts) -> None:
        cards = {folder: policy_card(facts, source_name(self.policy), is_adapter=isinstance(self.policy, PeftModel))}
        if self.with_critic:
            tokenizer = self.tokenizer
            pads_with_eos = tokenizer is not None and self._critic_pad_token() == tokenizer.eos_token
            card = critic_card(facts, self.critic_source, offset=self.offset, pads_with_eos=pads_with_eos)
            cards[folder / CRITIC_FOLDER] = card
        for place, card in cards.items():
            place.mkdir(parents=True, exist_ok=True)
            if not _is_users_card(place / CARD):
                (place / CARD).write_text(card, encoding="utf-8")

    def _standalone_critic(self) -> Model:
        keep = self.ranks.writes
        if self.shares_backbone:
            weight, bias = whole(self.value_model.summary.weight), whole(self.value_model.summary.bias)
            self.offset = bias.item()
            owner = merged_copy(self.policy, keep=keep)
            return critic_on(owner, weight) if keep else None
        is_ours = isinstance(self.value_model, BackboneCritic) or is_stock_classifier(self.value_model)
        if isinstance(base_of(self.value_model), PreTrainedModel | BackboneCritic) and not is_ours:
            owner = merged_copy(self.value_model, keep=keep)
            return critic_on(owner, owner.score.weight.detach()) if keep else None
        backbone = adapter_for(self.value_model).backbone
        tensors = backbone.state_dict(keep_vars=True) | {"": self.value_model.score.weight}
        state = whole_state(tensors, keep=keep)
        return critic_from(backbone, state, state[""]) if keep else None

    def _critic_pad_token(self) -> str | None:
        """Choose padding that can be embedded and is not EOS, since a classifier reads the last other token."""
        tokenizer, size = self.tokenizer, adapter_for(self.policy).vocabulary_size
        candidates = (tokenizer.pad_token, tokenizer.unk_token, tokenizer.bos_token)
        usable = (token for token in candidates if token and tokenizer.convert_tokens_to_ids(token) < size)
        return next((token for token in usable if token != tokenizer.eos_token), tokenizer.eos_token)

    def _critic_tokenizer(self) -> Any:
        if self.tokenizer is None:
            return None
        tokenizer = copy.deepcopy(self.tokenizer)
        tokenizer.pad_token = self._critic_pad_token()
        # Pipelines pass no positions, so left padding would shift them.
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
        return tokenizer
