"""The regression of a critic on fixed examples, with a held-out share and early stopping."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..backends.replicated import Backend
from ..config_checks import MIN_FIT_EPISODES, is_count
from ..distributed.tensors import local_part
from ..forward.modes import ppo_mode
from ..forward.packing import is_packed
from ..forward.runner import FILLER, BatchLimits
from ..modeling.adapter import adapter_for
from ..modeling.parts import Model
from ..models.wrapper import PolicyAndValueWrapper
from ..reports import TARGET_NAMES, CriticFit, Target
from .examples import Example
from .sampling import progress_bar
from .selection import Weighted, split, thinned

CHECKS_PER_EPOCH, WARMUP_STEPS = 2, 10
# Adam's best rate falls with a network's width. An adapter, or a head alone, takes ten times as much.
RATE_TIMES_WIDTH, SMALL_PART_FACTOR = 0.08, 10
END_SHARE = 1 / 12  # the state after the last token counts at least this much of a response, however long


@dataclass(frozen=True)
class FitSettings:
    """The settings of `PPOTrainer.fit_critic`, whose docstring explains them."""

    episodes: int | None = None
    target: Target | None = None
    learning_rate: float | None = None
    batch_size: int = 16
    max_epochs: int = 2
    held_out_share: float = 0.05

    def __post_init__(self) -> None:
        counts = {"batch_size": self.batch_size, "max_epochs": self.max_epochs}
        check_counts(counts, 1)
        check_counts({} if self.episodes is None else {"episodes": self.episodes}, MIN_FIT_EPISODES)
        check_target(self.target)
        if not 0 < self.held_out_share < 1:
            raise ValueError(f"held_out_share must be between 0 and 1, but is {self.held_out_share!r}.")
        if self.learning_rate is not None and not 0 < self.learning_rate < math.inf:
            raise ValueError(f"learning_rate must be above 0, but is {self.learning_rate!r}.")


def check_counts(counts: dict[str, Any], least: int) -> None:
    for name, count in counts.items():
        if not is_count(count) or count < least:
            raise ValueError(f"{name} must be a whole number of at least {least}, but is {count!r}.")


def check_target(target: Any) -> None:
    if target not in (None, *TARGET_NAMES):
        raise ValueError(f"target must be 'score' or 'returns', but is {target!r}.")


def fit(
    networks: PolicyAndValueWrapper,
    backend: Backend,
    examples: Sequence[Example],
    target: Target,
    settings: FitSettings,
    rng: np.random.Generator,
) -> CriticFit:
    """Fit the critic, and leave it with the weights of its least held-out error. All processes pass the same."""
    training, held_out = split(examples, settings.held_out_share, rng)
    checked = thinned(held_out, examples, rng)
    epochs = [thinned(training, examples, rng) for _ in range(settings.max_epochs)]
    size = settings.batch_size
    batches = [epoch[first : first + size] for epoch in epochs for first in range(0, len(epoch), size)]
    interval = math.ceil(len(batches) / (settings.max_epochs * CHECKS_PER_EPOCH))
    rate = settings.learning_rate or default_rate(networks)
    with backend.fitting(networks) as fitted, _moving_weights(fitted) as weights:
        learner = _Learner(fitted, backend, weights, fmean(len(each.targets) for each in examples))
        errors, best = {0: learner.error(checked)}, learner.snapshot()
        try:
            with progress_bar(backend.args, "Fitting the critic", len(batches), "step") as bar:
                for step, batch in enumerate(batches, start=1):
                    warmup = step / min(WARMUP_STEPS, len(batches))
                    learner.step(batch, size, rate * min(warmup, 1 - (step - 1) / len(batches)))
                    bar.update()
                    if step % interval and step < len(batches):
                        continue
                    errors[step] = learner.error(checked)
                    bar.set_postfix(error=f"{errors[step]:.3g}")
                    best_step = min(errors, key=errors.__getitem__)
                    if best_step == step:
                        best = learner.snapshot()
                    elif step - best_step > interval * CHECKS_PER_EPOCH:  # more than an epoch without a gain
                        break
        finally:
            learner.restore(best)
    targets, weighting = learner.flat(checked)
    constant_error = np.average(np.square(targets - np.average(targets, weights=weighting)), weights=weighting)
    return CriticFit(target, len(examples), tuple(errors.items()), constant_error.item())


def default_rate(networks: PolicyAndValueWrapper) -> float:
    is_small = networks.shares_backbone or hasattr(networks.value_model, "peft_config")
    config = getattr(networks.critic_backbone, "config", None)
    width = getattr(config, "hidden_size", None) or adapter_for(networks.policy).lm_head.in_features
    return RATE_TIMES_WIDTH / width * (SMALL_PART_FACTOR if is_small else 1)


@contextmanager
def _moving_weights(networks: PolicyAndValueWrapper) -> Iterator[list[nn.Parameter]]:
    """Yield the critic's trainable weights, with its embeddings and whatever is also the policy's frozen meanwhile."""
    critic: Model = networks.value_model
    fixed = {*networks.policy.parameters()}
    if hasattr(networks.critic_backbone, "get_input_embeddings"):
        fixed.update(networks.critic_backbone.get_input_embeddings().parameters())
    with ExitStack() as undo:
        for weight in critic.parameters():
            if weight.requires_grad and weight in fixed:
                undo.callback(weight.requires_grad_, True)
                weight.requires_grad_(False)
        undo.callback(critic.zero_grad)
        yield [weight for weight in critic.parameters() if weight.requires_grad]


class _Learner:
    """Takes the steps of a fit with an optimizer of its own, so that PPO's state stays as it is."""

    def __init__(
        self, networks: PolicyAndValueWrapper, backend: Backend, weights: list[nn.Parameter], mean_length: float
    ) -> None:
        self.networks, self.backend, self.weights, self.mean_length = networks, backend, weights, mean_length
        args, device = backend.args, backend.accelerator.device
        fused = all(weight.device.type in ("cpu", "cuda") for weight in weights)
        self.optimizer = torch.optim.AdamW(weights, eps=args.adam_epsilon, weight_decay=0.0, fused=fused)
        self.scaler = torch.amp.GradScaler(device.type, enabled=backend.accelerator.mixed_precision == "fp16")
        self.limits = BatchLimits(args.per_device_train_batch_size, args.max_tokens_per_micro_batch)

    def flat(self, batch: Sequence[Weighted]) -> tuple[np.ndarray, np.ndarray]:
        """Return the target and the weight of each position, example after example."""
        end = max(1.0, self.mean_length * END_SHARE)
        weights = [weight * share for each, weight in batch for share in [*[1.0] * (len(each.targets) - 1), end]]
        return np.array([target for each, _ in batch for target in each.targets]), np.array(weights)

    def step(self, batch: Sequence[Weighted], size: int, rate: float) -> None:
        """Take one optimizer step on `batch`, which is all processes', as on one of `size` examples."""
        backend, networks, ranks = self.backend, self.networks, self.backend.ranks
        own = batch[ranks.index :: ranks.size]
        rows = self.limits.split([each.sequence.length for each, _ in own], padded=not is_packed(networks))
        micro_batches = [[own[row] for row in part] for part in rows]
        micro_batches += [[(Example(FILLER, [0.0], None), 0.0)]] * (backend.most(len(rows)) - len(rows))
        with torch.enable_grad(), ppo_mode(networks):
            for part in micro_batches:
                with backend.autocast():
                    values = networks(work=lambda part=part: self._values([each.sequence for each, _ in part]).clone())
                targets, weights = (torch.from_numpy(array).float().to(values.device) for array in self.flat(part))
                loss = ((values - targets).square() * weights).sum() * ranks.size / (size * self.mean_length)
                self.scaler.scale(loss).backward()
        backend.average_gradients(self.weights)
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.weights, 1.0)
        self.optimizer.param_groups[0]["lr"] = rate
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def error(self, examples: Sequence[Weighted]) -> float:
        """Return the weighted mean squared error over `examples`, which are all processes'. NaN counts as infinite."""
        ranks = self.backend.ranks
        own = examples[ranks.index :: ranks.size]
        values = self.backend.values(self.networks, self._values, [each.sequence for each, _ in own])
        targets, weights = map(torch.from_numpy, self.flat(own))
        squares = (torch.cat([torch.zeros(0), *values]) - targets).square()
        total, count = ranks.sum(torch.stack([(squares * weights).sum(), weights.sum()])).tolist()
        return total / count if math.isfinite(total) else math.inf

    def snapshot(self) -> list[Tensor]:
        return [local_part(weight).to("cpu", copy=True) for weight in self.weights]

    def restore(self, snapshot: list[Tensor]) -> None:
        for weight, saved in zip(self.weights, snapshot, strict=True):
            local_part(weight).copy_(saved)

    def _values(self, sequences: list) -> Any:
        return self.networks.forward_critic(sequences).values
