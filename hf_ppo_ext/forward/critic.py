"""One interface for a run's critic, which is a network of its own, a head on the policy, or a probe.

Other code calls `critic_network`, and never asks which kind it got.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from ..distributed.tensors import full_shape, is_partitioned, whole, whole_state, without_zero3
from ..modeling.adapter import adapter_for
from ..modeling.copies import merged_copy, whole_copy
from ..modeling.critics import (
    BackboneCritic,
    Probe,
    ValueHead,
    apply_head,
    critic_from,
    critic_metadata,
    critic_on,
    is_stock_classifier,
)
from ..modeling.parts import Model, base_of, has_trainable_weights
from ..modeling.precision import compute_in_fp32
from ..types import TokenOutputs, TokenSequence
from .modes import ppo_mode
from .passes import forward_backbone, forward_policy, forward_scores, linear_head

Overwrite = Callable[[Tensor, Tensor], None]  # gives a weight, which may be sharded, a new value


class CriticNetwork(ABC):
    """Gives a critic's features and values, and its export.

    Attributes:
        model: The module with the critic's own weights. Checkpoints hold it under the name `value_model`.
        metadata: What the critic needs beside those weights.
        backbone_owner: The model whose hidden states are the critic's features.
        own_networks: The transformers that the critic adds to the policy's.
        is_trained: Whether the critic has a value loss. Otherwise it learns only when its head is solved for.
        may_get_images: Whether the run has a processor.
    """

    is_trained = True
    may_get_images = False
    backbone_owner: Model
    own_networks: list[Model]

    def __init__(self, policy: Model, model: Model) -> None:
        self.policy, self.model, self.metadata = policy, model, critic_metadata(model)
        self._held_head: tuple[Tensor, float] | None = None

    @property
    def backbone(self) -> Model:
        return adapter_for(self.backbone_owner).backbone

    @property
    def has_own_gradient(self) -> bool:
        """Whether the value loss can have a backward pass of its own, which leaves out the policy."""
        return any(map(has_trainable_weights, self.own_networks))

    @property
    @abstractmethod
    def head(self) -> nn.Linear | None:
        """The layer that turns features into values, or None unless that is one linear layer which can learn."""

    @abstractmethod
    def features(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """Return the hidden states at each `values_at`, as `[positions, width]`. No gradient reaches the policy."""

    @abstractmethod
    def _apply_head(self, features: Tensor) -> Tensor: ...

    def values_from(self, features: Tensor) -> Tensor:
        """Return the `[..., 1]` values of `features`."""
        values = self._apply_head(features).float()
        if self._held_head is None:
            return values
        weight, offset = self._held_head
        with torch.autocast(values.device.type, enabled=False):
            held = functional.linear(features.to(values), weight.to(values)) + offset
        return held + 0 * values  # DDP and ZeRO wait for a gradient of the head, so supply zeros

    def values(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """Return the value at each `values_at`. No gradient reaches the policy."""
        return self.values_from(self.features(sequences))[:, 0]

    @abstractmethod
    def forward_with_policy(
        self,
        inputs: Sequence[TokenSequence],
        critic_inputs: Sequence[TokenSequence],
        temperature: float,
        with_router: bool,
    ) -> TokenOutputs:
        """Return log-probabilities, entropy and values, from as few passes as possible."""

    @abstractmethod
    def padded_values(self, inputs: dict[str, Any], policy_output: Any) -> Tensor:
        """Return the `[batch, tokens, 1]` values of a padded batch, on which the policy has given `policy_output`."""

    # Reading and setting a linear head. Every process must call these, since the head may be sharded.

    @abstractmethod
    def offset(self) -> float:
        """Return the constant that is added to the head's product with the features."""

    @abstractmethod
    def set_offset(self, offset: float, overwrite: Overwrite) -> None: ...

    @contextmanager
    def head_held(self) -> Iterator[None]:
        """Within the block, the value loss trains only what lies below the head."""
        assert self.head is not None
        self._held_head = whole(self.head.weight, clone=True).float(), self.offset()
        try:
            yield
        finally:
            self._held_head = None

    # Copies. Every process must call these.

    @abstractmethod
    def export(self, keep: bool, with_tower: bool = False) -> Model:
        """Return a model on the CPU that stock transformers can load. A process that does not `keep` it gets None.

        `with_tower` adds the policy's vision tower, whose features the critic has read in training.
        """

    @abstractmethod
    def unsharded_copy(self) -> Model | None:
        """Return a whole copy of `model` with its metadata, or None if its class cannot be built anew."""


class SeparateCritic(CriticNetwork):
    """A backbone of its own under a `score` head."""

    def __init__(self, policy: Model, model: Model) -> None:
        super().__init__(policy, model)
        self.backbone_owner, self.own_networks = model, [model]

    @property
    def head(self) -> nn.Linear | None:
        layers = base_of(self.model).score.modules() if linear_head(self.model) else ()  # PEFT holds two copies
        trained = [layer for layer in layers if type(layer) is nn.Linear and layer.weight.requires_grad]
        return trained[0] if len(trained) == 1 else None

    def features(self, sequences: Sequence[TokenSequence]) -> Tensor:
        return forward_backbone(self._reader(sequences), sequences)

    def _reader(self, sequences: Sequence[TokenSequence]) -> Model:
        """Return the model that runs the backbone. A critic has no tower, so for images it borrows the policy's."""
        # Under ZeRO-3, a process without an image has to take the same path as the others.
        must_match = self.may_get_images and any(map(is_partitioned, self.model.parameters()))
        needs_wrapper = must_match or any(each.images for each in sequences)
        return (needs_wrapper and adapter_for(self.policy).around(self.backbone)) or self.model

    def _apply_head(self, features: Tensor) -> Tensor:
        return apply_head(self.model, features)

    def values(self, sequences: Sequence[TokenSequence]) -> Tensor:
        is_custom = linear_head(self.model) is None  # such a head may look across positions
        return forward_scores(self.model, sequences)[:, 0] if is_custom else super().values(sequences)

    def forward_with_policy(
        self,
        inputs: Sequence[TokenSequence],
        critic_inputs: Sequence[TokenSequence],
        temperature: float,
        with_router: bool,
    ) -> TokenOutputs:
        outputs = forward_policy(self.policy, inputs, temperature, with_router=with_router)
        return outputs._replace(values=self.values(critic_inputs))

    def padded_values(self, inputs: dict[str, Any], policy_output: Any) -> Tensor:
        reader = adapter_for(self.policy).around(self.backbone) if "pixel_values" in inputs else self.model
        return self._apply_head(adapter_for(reader).run_backbone(inputs)[0])

    def offset(self) -> float:
        bias = getattr(self.head, "bias", None)
        return self.metadata.value_offset + (0.0 if bias is None else whole(bias).item())

    def set_offset(self, offset: float, overwrite: Overwrite) -> None:
        self.metadata.value_offset += offset - self.offset()

    def export(self, keep: bool, with_tower: bool = False) -> Model:
        critic = self._export_without_tower(keep)
        if with_tower and (policy := merged_copy(self.policy, keep=keep, in_fp32=True)) is not None:
            return critic_on(critic, critic.score.weight.detach(), tower_of=policy)
        return critic

    def _export_without_tower(self, keep: bool) -> Model:
        is_plain = isinstance(self.model, BackboneCritic) or is_stock_classifier(self.model)
        if isinstance(base_of(self.model), PreTrainedModel | BackboneCritic) and not is_plain:
            owner = merged_copy(self.model, keep=keep, in_fp32=base_of(self.model) is not self.model)
            return critic_on(owner, owner.score.weight.detach()) if keep else None
        state = whole_state(self.backbone.state_dict(keep_vars=True) | {"": self.model.score.weight}, keep=keep)
        return critic_from(self.backbone, state, state[""]) if keep else None

    def unsharded_copy(self) -> Model | None:
        if not isinstance(base_of(self.model), PreTrainedModel | BackboneCritic):
            return None
        copy = whole_copy(self.model)
        compute_in_fp32(base_of(copy).score)
        return copy


class HeadOnPolicy(CriticNetwork):
    """A `ValueHead` on the policy's own hidden states. Its offset is the head's bias."""

    def __init__(self, policy: Model, model: ValueHead) -> None:
        super().__init__(policy, model)
        self.backbone_owner, self.own_networks = policy, []

    @property
    def head(self) -> nn.Linear | None:
        return self.model.summary if self.model.summary.weight.requires_grad else None

    def features(self, sequences: Sequence[TokenSequence]) -> Tensor:
        with torch.no_grad(), ppo_mode(self.policy):
            return forward_backbone(self.policy, sequences)

    def _apply_head(self, features: Tensor) -> Tensor:
        return self.model(features)

    def forward_with_policy(
        self,
        inputs: Sequence[TokenSequence],
        critic_inputs: Sequence[TokenSequence],
        temperature: float,
        with_router: bool,
    ) -> TokenOutputs:
        return forward_policy(self.policy, inputs, temperature, self.values_from, with_router)

    def padded_values(self, inputs: dict[str, Any], policy_output: Any) -> Tensor:
        return self._apply_head(adapter_for(self.policy).last_hidden_states(policy_output))

    def offset(self) -> float:
        return whole(self.model.summary.bias).item()

    def set_offset(self, offset: float, overwrite: Overwrite) -> None:
        overwrite(self.model.summary.bias, torch.tensor([offset]))

    def export(self, keep: bool, with_tower: bool = False) -> Model:
        weight, self.metadata.value_offset = whole(self.model.summary.weight), self.offset()
        owner = merged_copy(self.policy, keep=keep, in_fp32=base_of(self.policy) is not self.policy)
        return critic_on(owner, weight, owner if with_tower else None) if keep else None

    def unsharded_copy(self) -> Model:
        with without_zero3():
            copy = ValueHead(full_shape(self.model.summary.weight)[1], 0.0)
        copy.load_state_dict(whole_state(self.model.state_dict(keep_vars=True)))
        return copy


class ProbeOnPolicy(HeadOnPolicy):
    """A head on the policy that has no value loss. It adds no pass to an update, and no gradient to the policy."""

    is_trained = False

    @property
    def head(self) -> nn.Linear:
        return self.model.summary

    def forward_with_policy(
        self,
        inputs: Sequence[TokenSequence],
        critic_inputs: Sequence[TokenSequence],
        temperature: float,
        with_router: bool,
    ) -> TokenOutputs:
        return forward_policy(self.policy, inputs, temperature, with_router=with_router)


def critic_network(policy: Model, value_model: Model) -> CriticNetwork:
    """Return the interface for `value_model` as the critic of `policy`."""
    if isinstance(value_model, Probe):
        return ProbeOnPolicy(policy, value_model)
    return (HeadOnPolicy if isinstance(value_model, ValueHead) else SeparateCritic)(policy, value_model)
