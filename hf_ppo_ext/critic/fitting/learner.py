"""The loss and the optimizer of a critic fit. PPO's own optimizer is not touched."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import fmean

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ...backends.replicated import Backend
from ...distributed.tensors import local_part
from ...forward.modes import ppo_mode
from ...forward.packing import is_packed
from ...forward.passes import linear_head
from ...forward.runner import FILLER, BatchLimits
from ...modeling.adapter import adapter_for
from ...modeling.parts import base_of
from ...types import TokenSequence
from ...update.gradients import Terms, accumulate_gradient
from ...wrappers.wrapper import PolicyAndValueWrapper
from .examples import Example
from .settings import FitSettings

RATE_TIMES_WIDTH = 0.12  # Adam's best rate falls with a network's width
ADAPTER_FACTOR, HEAD_FACTOR = 5, 3  # a factor on the rate, for the parts that start from zero
EMBEDDING_SCALE = 0.01  # the embeddings' learning rate is scaled by their root mean square / this
RANK_WEIGHT = 2
FIRST_WEIGHT = 0.3  # the first position's loss weight. It rises to 1 at the mean length, as targets get less noisy
END_SHARE = 1 / 12  # the last position's loss weight, as a share of the mean response length


@contextmanager
def moving_weights(networks: PolicyAndValueWrapper) -> Iterator[list[nn.Parameter]]:
    """Yield the critic's trainable weights. Those that it shares with the policy are frozen until the block ends."""
    critic, fixed = networks.value_model, {*networks.policy.parameters()}
    with ExitStack() as undo:
        for weight in critic.parameters():
            if weight.requires_grad and weight in fixed:
                undo.callback(weight.requires_grad_, True)
                weight.requires_grad_(False)
        undo.callback(critic.zero_grad)
        yield [weight for weight in critic.parameters() if weight.requires_grad]


def layers_above(critic: nn.Module) -> dict[Tensor, int]:
    """Return how many of the critic's transformer layers come after each of its weights."""
    places: dict[Tensor, int] = {}
    begun = 0
    for module in critic.modules():
        begun += isinstance(module, GradientCheckpointingLayer)
        for weight in module.parameters(recurse=False):
            places.setdefault(weight, begun)
    return {weight: begun - place for weight, place in places.items()}


def _adam(factors: dict[Tensor, float], rate: float, epsilon: float) -> torch.optim.Optimizer:
    """Return AdamW with one parameter group per factor. A group's `peak` is its peak learning rate, `rate × factor`."""
    groups = [
        {"params": [weight for weight in factors if factors[weight] == factor], "peak": rate * factor}
        for factor in dict.fromkeys(factors.values())
    ]
    fused = all(weight.device.type in ("cpu", "cuda") for weight in factors)
    return torch.optim.AdamW(groups, eps=epsilon, weight_decay=0.0, fused=fused)


class Learner:
    """Minimises the squared error of the values, plus that of an auxiliary head, which is discarded afterwards.

    That head learns the rank of an episode's outcome, as a normal quantile. Where most scores are nearly equal, as
    under a trained policy, their order still tells the backbone what the reward looks for.
    """

    def __init__(
        self,
        networks: PolicyAndValueWrapper,
        backend: Backend,
        weights: list[nn.Parameter],
        examples: Sequence[Example],
        settings: FitSettings,
    ) -> None:
        self.networks, self.backend, self.weights = networks, backend, weights
        args, device, critic = backend.args, backend.accelerator.device, networks.value_model
        self.mean_length = fmean(len(each.targets) for each in examples)
        self.batch_positions = settings.batch_size * self.mean_length
        self.outcomes = torch.tensor(sorted(each.targets[-1] for each in examples))
        self.variance = self.constant_error(examples) or 1.0
        self.limits = BatchLimits(args.per_device_train_batch_size, args.max_tokens_per_micro_batch)

        linear = linear_head(critic) if networks.critic.own_networks else None
        width = (linear or adapter_for(networks.policy).lm_head).in_features
        self.rank_head = None if linear is None else torch.zeros(width, device=device, requires_grad=True)
        is_small = not networks.critic.own_networks or hasattr(critic, "peft_config")
        rate = settings.learning_rate or RATE_TIMES_WIDTH / width * (ADAPTER_FACTOR if is_small else 1)
        head = set() if is_small else {*getattr(base_of(critic).score, "parameters", list)()}
        factors: dict[Tensor, float] = {weight: HEAD_FACTOR if weight in head else 1 for weight in weights}
        if hasattr(networks.critic.backbone, "get_input_embeddings"):
            for weight in networks.critic.backbone.get_input_embeddings().parameters():
                if weight in factors and not is_small:
                    factors[weight] = max(1.0, self._root_mean_square(weight) / EMBEDDING_SCALE)
        depths = layers_above(critic)
        factors = {weight: factor * settings.layer_decay ** depths[weight] for weight, factor in factors.items()}
        self.optimizers = [_adam(factors, rate, args.adam_epsilon)]
        if self.rank_head is not None:  # a separate optimizer, since a fused step cannot mix sharded and whole weights
            self.optimizers.append(_adam({self.rank_head: 1 if is_small else HEAD_FACTOR}, rate, args.adam_epsilon))
        self.scaler = torch.amp.GradScaler(device.type, enabled=backend.accelerator.mixed_precision == "fp16")

    def step(self, batch: Sequence[Example], rate_share: float) -> None:
        """Take one optimizer step on the global `batch`, at `rate_share` times the peak learning rate."""
        backend, networks, ranks = self.backend, self.networks, self.backend.ranks
        own = batch[ranks.index :: ranks.size]
        split = self.limits.split([each.sequence.length for each in own], padded=not is_packed(networks))

        def terms(rows: list[int]) -> Terms:
            examples = [own[row] for row in rows] or [Example(FILLER, [0.0], None)]
            with backend.autocast():
                outputs = networks(work=partial(self._outputs, [each.sequence for each in examples]))
            targets, weights, quantiles = self._positions(examples).to(outputs.device)
            rank_squares = (outputs[1:] - quantiles).square().sum(0)
            squares = (outputs[0] - targets).square() / self.variance + RANK_WEIGHT * rank_squares
            return {"loss": (squares * weights).sum() / self.batch_positions}

        with torch.enable_grad(), ppo_mode(networks):
            accumulate_gradient([terms], split, ranks, lambda loss: self.scaler.scale(loss).backward())
        backend.average_gradients(self.weights)
        if (head := self.rank_head) is not None:
            head.grad = ranks.sum(torch.zeros_like(head) if head.grad is None else head.grad) / ranks.size
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(self.weights, 1.0)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * rate_share
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()

    def error(self, examples: Sequence[Example]) -> float:
        """Return the weighted mean squared error on `examples`, which all processes pass. NaN counts as infinity."""
        ranks = self.backend.ranks
        own = examples[ranks.index :: ranks.size]
        values = self.backend.values_of(self.networks, [each.sequence for each in own])
        targets, weights, _ = self._positions(own)
        squares = (torch.cat([torch.zeros(0), *values]) - targets).square()
        total, count = ranks.sum(torch.stack([(squares * weights).sum(), weights.sum()])).tolist()
        return total / count if math.isfinite(total) else math.inf

    def constant_error(self, examples: Sequence[Example]) -> float:
        """Return the `error` of the best constant prediction."""
        targets, weights, _ = self._positions(examples).double()
        weights = weights / weights.sum()
        return ((targets - targets @ weights).square() @ weights).item()

    def snapshot(self) -> list[Tensor]:
        return [local_part(weight).to("cpu", copy=True) for weight in self.weights]

    def restore(self, snapshot: list[Tensor]) -> None:
        for weight, saved in zip(self.weights, snapshot, strict=True):
            local_part(weight).copy_(saved)

    def _root_mean_square(self, weight: Tensor) -> float:
        own = local_part(weight)
        squares, count = self.backend.ranks.sum(torch.tensor([own.norm().item() ** 2, own.numel()])).tolist()
        return math.sqrt(squares / count)

    def _positions(self, examples: Sequence[Example]) -> Tensor:
        """Return `[3, positions]`: each one's target, its weight, and the quantile of its episode's outcome."""
        lengths = torch.tensor([len(each.targets) for each in examples], dtype=torch.long)
        targets, ends = torch.tensor([target for each in examples for target in each.targets]), lengths.cumsum(0) - 1
        below, up_to = (torch.searchsorted(self.outcomes, targets[ends], right=right) for right in (False, True))
        quantiles = torch.special.ndtri((below + up_to + 1) / (2 * len(self.outcomes) + 2))
        # A weight that depended on what follows a state, such as the response's length, would bias its value
        starts = torch.tensor([len(each.sequence.prompt) for each in examples]).repeat_interleave(lengths)
        tokens = torch.tensor([at + 1 for each in examples for at in each.sequence.values_at]) - starts
        weights = FIRST_WEIGHT + (1 - FIRST_WEIGHT) * (tokens / self.mean_length).clamp(max=1)
        weights[ends] = max(1.0, self.mean_length * END_SHARE)
        return torch.stack([targets, weights, quantiles.repeat_interleave(lengths)])

    def _outputs(self, sequences: list[TokenSequence]) -> Tensor:
        """Return `[heads, positions]`: the values, and any predicted quantiles."""
        critic = self.networks.critic
        if self.rank_head is None:
            return critic.values(sequences)[None]
        features = critic.features(sequences)
        return torch.stack([critic.values_from(features)[:, 0], (features.float() @ self.rank_head).float()])
