"""Building critics: as the family's sequence classifier if transformers has one, and otherwise as `BackboneCritic`."""

import copy
import inspect
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from accelerate import init_empty_weights
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, PreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutput

from ..distributed.tensors import full_shape, without_zero3
from .adapter import ModelAdapter, adapter_for
from .parts import Model, base_of, is_quantized
from .precision import compute_in_fp32

HEAD_FILE = "value_head.safetensors"
CRITIC_FOLDER = "_value_model"  # inside its policy's folder
PAIR_FILE = "value_model.json"  # in the policy's repo: the repo and commit of the critic that was pushed with it
CRITIC_LABELS = {"value": 0}  # the `label2id` that identifies an exported critic

BACKBONE_IN_PARENT = "backbone_in_parent"  # in a checkpoint's config: the critic is its head on the policy beside it
Meaning = Literal["score", "returns", "returns_with_kl"]


class ValueHead(nn.Module):
    """A linear head that reads the hidden states of the policy. Its members have TRL's names."""

    def __init__(self, hidden_size: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.summary = nn.Linear(hidden_size, 1)
        compute_in_fp32(self.summary)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.summary(self.dropout(hidden_states))


class Probe(ValueHead):
    """The default critic: a head on the policy's hidden states that is solved for, and that no gradient trains."""

    def __init__(self, hidden_size: int) -> None:
        with without_zero3(), torch.random.fork_rng([]):
            super().__init__(hidden_size, 0.0)
        for weight in self.parameters():
            weight.requires_grad_(False).zero_()


def refuse_probe(model: Any) -> None:
    """Raise if `model` is a probe, which cannot give values without the policy that it reads."""
    if isinstance(model, Probe):
        raise ValueError(
            "This critic is a probe, which is only a head on its trainer's policy. To get a whole critic, set "
            "save_value_model=True, call trainer.save_model(folder), and pass that folder."
        )


class BackboneCritic(nn.Module):
    """A transformers backbone with a `score` head. It is saved as the backbone's files plus `HEAD_FILE`."""

    base_model_prefix = "model"
    is_stock = True  # it runs its backbone as transformers' own classes do

    def __init__(self, backbone: Model, weight: Tensor) -> None:
        super().__init__()
        self.model, self.config = backbone, backbone.config
        self.score = nn.Linear(weight.shape[1], 1, bias=False, device="meta")
        self.score.weight = nn.Parameter(weight)

    def forward(self, **inputs: Any) -> SequenceClassifierOutput:
        """Return the value after each row's last token as `[rows, 1]` logits, as a classifier does."""
        hidden = self.model(**inputs | {"return_dict": True}).last_hidden_state
        mask = inputs.get("decoder_attention_mask" if self.config.is_encoder_decoder else "attention_mask")
        last = -1 if mask is None else mask.cumsum(dim=1).argmax(dim=1)
        last_hidden = hidden[torch.arange(len(hidden)), last]
        return SequenceClassifierOutput(logits=self.score(last_hidden.to(self.score.weight)))

    def save_pretrained(self, folder: str | os.PathLike, **kwargs: Any) -> None:
        """Write the backbone and the head. `kwargs` are for the backbone's method."""
        self.model.save_pretrained(folder, **kwargs)
        save_file({"score.weight": self.score.weight.detach().contiguous()}, Path(folder) / HEAD_FILE)


def without_pooler(kind: type) -> dict[str, bool]:
    """Return the keyword that builds a BERT-style model without its pooler, which language models do not have."""
    return {"add_pooling_layer": False} if "add_pooling_layer" in inspect.signature(kind).parameters else {}


def empty_classifier(backbone: Model) -> Model | None:
    """Build the family's one-label classifier without weights. Returns None unless it is `backbone` plus a `score`."""
    if type(backbone.config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return None
    config = copy.deepcopy(backbone.config)
    config.num_labels = 1
    with without_zero3(), init_empty_weights(include_buffers=False):
        classifier = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)](config)
    head = getattr(classifier, "score", None)
    has_plain_head = isinstance(head, nn.Linear) and head.bias is None
    return classifier if has_plain_head and isinstance(backbone, type(_body(classifier))) else None


def _body(critic: Model) -> Model:
    """Return the module below the critic's head. In a multimodal critic, that module also holds the tower."""
    return ModelAdapter(critic).backbone


def critic_from(backbone: Model, state: Mapping[str, Tensor], weight: Tensor) -> Model:
    """Build a critic with the architecture of `backbone`, the backbone weights in `state`, and `weight` as its head."""
    critic = empty_classifier(backbone)
    if critic is None:
        critic = BackboneCritic(empty_like(backbone), weight)
    assign(_body(critic), state)
    critic.score.weight = nn.Parameter(weight.detach())
    return _in_one_dtype(critic)


def critic_on(owner: Model, weight: Tensor | None = None, tower_of: Model | None = None) -> Model:
    """Build a critic from the backbone of `owner`, without copying it. Its head has `weight`, or zeros.

    Given a multimodal model as `tower_of`, the critic also holds that model's vision tower.
    """
    backbone = adapter_for(owner).standalone_backbone()
    if tower_of is not None:
        backbone = adapter_for(tower_of).around(backbone)
    if weight is None:
        weight = torch.zeros(1, adapter_for(owner).lm_head.in_features, dtype=backbone.dtype)
    if empty_classifier(backbone) is None:
        return _in_one_dtype(BackboneCritic(backbone, weight))
    return critic_from(backbone, backbone.state_dict(keep_vars=True), weight)


def _in_one_dtype(critic: Model) -> Model:
    """Give the backbone and the head one dtype: fp32 if the head has it, and otherwise the backbone's.

    With two dtypes, `from_pretrained` would round the head to the backbone's.
    """
    if critic.score.weight.dtype == torch.float32:
        return critic.float().eval()
    critic.score.to(adapter_for(critic).backbone.dtype)
    return critic.eval()


def stock_type(model: Model) -> Any:
    """Return the class that the model had before FSDP2 replaced it with a subclass."""
    return next(kind for kind in type(model).__mro__ if not kind.__module__.startswith("torch.distributed"))


def empty_like(model: Model, config: Any = None) -> Model:
    """Build a model of the same class without weights, from `config` or a copy of its own."""
    if isinstance(model, BackboneCritic):
        return BackboneCritic(empty_like(model.model, config), torch.empty(1, full_shape(model.score.weight)[1]))
    kind = stock_type(model)
    with without_zero3(), init_empty_weights(include_buffers=False):
        return kind(copy.deepcopy(model.config) if config is None else config, **without_pooler(kind))


def assign(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Use the tensors in `state` as the model's weights, without copying. Tied tensors become one parameter."""
    weights = [state[name] for name, _ in model.named_parameters(remove_duplicate=False)]
    parameters = {id(weight): nn.Parameter(weight.detach(), weight.is_floating_point()) for weight in weights}
    tensors = {name: parameters.get(id(state[name]), state[name]) for name in model.state_dict()}
    model.load_state_dict(tensors, assign=True)


@dataclass
class CriticMetadata:
    """What a critic needs beside its tensors. An export has these fields in its config, and None means unknown.

    Attributes:
        value_offset: Added to each output of the head, since a stock classifier has no bias.
        value_meaning: What the critic has last learnt to estimate.
        needs_context: Whether the critic was trained with a `critic_context`.
        fits: How often `fit_critic` has run on the critic.
        trained_on_chats: Whether any prompt of its training was a chat.
        trained_on_images: Whether any episode of its training had an image.
        prompt_format: The `chat_template_kwargs`, as JSON text, and the `max_prompt_length` of its training.
        response_end: The fields of the `ResponseEnd` of its training.
        reward_weights: The weight of each reward source of its training, by the source's name.
        reward_descriptions: The first line of the docstring of each reward source that has one, by the source's name.
        several_turns: Whether an episode of its training could have several turns.
        model_card_prompt: The prompt that the user chose for the model cards.
    """

    # These belong to the weights, so a checkpoint restores them. The others follow the settings of the run.
    LEARNT: ClassVar = ("value_offset", "value_meaning", "needs_context", "fits", "trained_on_images")

    value_offset: float = 0.0
    value_meaning: Meaning | None = None
    needs_context: bool | None = None
    fits: int = 0
    trained_on_chats: bool | None = None
    trained_on_images: bool | None = None
    prompt_format: dict[str, Any] | None = None
    response_end: dict[str, Any] | None = None
    reward_weights: dict[str, float] | None = None
    reward_descriptions: dict[str, str] | None = None
    several_turns: bool | None = None
    model_card_prompt: str | list | None = None

    def learnt(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.LEARNT}

    def restore(self, stored: Mapping[str, Any]) -> None:
        """Take the `LEARNT` fields from `stored`. A field that `stored` lacks gets its default."""
        for name in self.LEARNT:
            setattr(self, name, stored.get(name, getattr(CriticMetadata, name)))

    def write_to(self, config: Any) -> None:
        for name, value in asdict(self).items():
            vars(config).pop(name, None)  # the config of a loaded critic has the values of an earlier run
            if value is not None:
                vars(config)[name] = value


# What an export adds to the config of the critic's backbone
EXPORTED_KEYS = {
    "id2label",
    "label2id",
    "problem_type",
    "pad_token_id",
    *(each.name for each in fields(CriticMetadata)),
}


def critic_metadata(critic: Model) -> CriticMetadata:
    """Return the critic's metadata. It starts from the config that the critic was loaded with, and stays with it."""
    base = base_of(critic)
    if "critic_metadata" not in vars(base):
        stored = {each.name: getattr(getattr(base, "config", None), each.name, None) for each in fields(CriticMetadata)}
        vars(base)["critic_metadata"] = CriticMetadata(**{name: x for name, x in stored.items() if x is not None})
    return vars(base)["critic_metadata"]


def apply_head(model: Model, hidden_states: Tensor) -> Tensor:
    """Return the output of a critic's or a reward model's `score` head, with any `value_offset` added."""
    scores, offset = base_of(model).score(hidden_states), critic_metadata(model).value_offset
    return scores.float() + offset if offset else scores


def returns_meaning(kl_coef: float) -> Meaning:
    return "returns_with_kl" if kl_coef else "returns"


def round_trips(model: Model) -> bool:
    """Tell whether `save_pretrained` followed by `from_pretrained` reproduces the model exactly."""
    return isinstance(model, PreTrainedModel) and not is_quantized(model) and not vars(model).get("lacks_towers")


def is_stock_classifier(model: Model) -> bool:
    return round_trips(model) and type(model).__name__.endswith("ForSequenceClassification") and has_stock_head(model)


def has_stock_head(model: Model) -> bool:
    """Tell whether the model's `score` is one linear layer without a bias."""
    head = base_of(model).score
    head = getattr(head, "original_module", head)  # PEFT wraps a head that it trains
    return isinstance(head, nn.Linear) and head.bias is None
