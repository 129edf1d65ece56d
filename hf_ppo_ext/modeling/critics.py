"""Building critics: as the family's sequence classifier if transformers has one, and otherwise as `BackboneCritic`."""

import copy
import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from accelerate import init_empty_weights
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
from transformers.modeling_outputs import SequenceClassifierOutput

from ..distributed.tensors import full_shape, without_zero3
from .adapter import adapter_for
from .parts import Model, base_of

HEAD_FILE = "value_head.safetensors"
CRITIC_FOLDER = "_value_model"  # inside its policy's folder
PAIR_FILE = "value_model.json"  # in the policy's repo: the repo and commit of the critic that was pushed with it
CRITIC_LABELS = {"value": 0}  # the `label2id` that identifies an exported critic

Meaning = Literal["score", "returns", "returns_with_kl"]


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
    return classifier if has_plain_head and isinstance(backbone, type(adapter_for(classifier).backbone)) else None


def critic_from(backbone: Model, state: Mapping[str, Tensor], weight: Tensor) -> Model:
    """Build a critic with the architecture of `backbone`, the backbone weights in `state`, and `weight` as its head."""
    critic = empty_classifier(backbone)
    if critic is None:
        critic = BackboneCritic(empty_like(backbone), weight)
    assign(adapter_for(critic).backbone, state)
    critic.score.weight = nn.Parameter(weight.detach())
    return _in_one_dtype(critic)


def critic_on(owner: Model, weight: Tensor | None = None) -> Model:
    """Build a critic from the backbone of `owner`, without copying it. Its head has `weight`, or zeros."""
    backbone = adapter_for(owner).standalone_backbone()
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


def empty_like(model: Model, config: Any = None) -> Model:
    """Build a model of the same class without weights, from `config` or a copy of its own."""
    if isinstance(model, BackboneCritic):
        return BackboneCritic(empty_like(model.model, config), torch.empty(1, full_shape(model.score.weight)[1]))
    kind = next(kind for kind in type(model).__mro__ if not kind.__module__.startswith("torch.distributed"))
    with without_zero3(), init_empty_weights(include_buffers=False):
        return kind(copy.deepcopy(model.config) if config is None else config, **without_pooler(kind))


def assign(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Use the tensors in `state` as the model's weights, without copying. Tied tensors become one parameter."""
    weights = [state[name] for name, _ in model.named_parameters(remove_duplicate=False)]
    parameters = {id(weight): nn.Parameter(weight.detach(), weight.is_floating_point()) for weight in weights}
    tensors = {name: parameters.get(id(state[name]), state[name]) for name in model.state_dict()}
    model.load_state_dict(tensors, assign=True)


def critic_metadata(critic: Model) -> dict[str, Any]:
    """Return the mutable dict, stored on the critic, of the entries that an export adds to its config."""
    return vars(base_of(critic)).setdefault("export_metadata", {})


def recorded(critic: Model, name: str) -> Any:
    """Return an entry of the critic's metadata, or else of the config that it was loaded with, or None."""
    return critic_metadata(critic).get(name, getattr(getattr(base_of(critic), "config", None), name, None))


def value_meaning(critic: Model) -> Meaning | None:
    """Return what the critic has last learnt to estimate, if that is known."""
    return recorded(critic, "value_meaning")


def returns_meaning(kl_coef: float) -> Meaning:
    return "returns_with_kl" if kl_coef else "returns"


def value_offset(critic: Model) -> float:
    """Return the number that is added to each output of the critic's head, since a stock classifier has no bias."""
    return recorded(critic, "value_offset") or 0.0
