"""Learning rates: a separate one for the critic, and schedules for runs of unknown length or past their end."""

import sys
import warnings
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import get_scheduler

from ..backends.replicated import IN_CRITIC
from ..config import PPOConfig

UNKNOWN_LENGTH = sys.maxsize
OPEN_ENDED = ("constant", "inverse_sqrt", "reduce", "greedy")  # the schedules that need no length


def give_critic_its_rate(optimizer: Any, critic: nn.Module, args: PPOConfig) -> None:
    """Split each parameter group into the policy's weights and the critic's, with their two learning rates."""
    own = {id(weight) for weight in critic.parameters()}
    groups, optimizer.param_groups = optimizer.param_groups, []
    for in_critic, rate in ((False, args.learning_rate), (True, args.applied_value_rate)):
        for group in groups:
            if weights := [weight for weight in group["params"] if (id(weight) in own) == in_critic]:
                optimizer.add_param_group({**group, "params": weights, "lr": rate, IN_CRITIC: in_critic})


def needs_length(args: PPOConfig) -> bool:
    return not args.lr_scheduler_type.value.startswith(OPEN_ENDED)


def schedule_without_length(optimizer: Any, args: PPOConfig) -> Any:
    """Return a constant schedule in place of the default one. Any other that needs a length is refused."""
    if (kind := args.lr_scheduler_type.value) != "linear":
        raise ValueError(f"lr_scheduler_type={kind!r} needs the length of the run. Set max_steps.")
    warnings.warn(
        "The learning rate stays constant, since the run has no length. Set max_steps to decay it.", stacklevel=1
    )
    return get_scheduler("constant_with_warmup", optimizer, int(args.warmup_steps))


def refuse_spent_schedule(scheduler: Any) -> None:
    """Raise if a user's schedule has brought the learning rate to 0, and keeps it there."""
    if not isinstance(scheduler, LambdaLR) or not scheduler.last_epoch:
        return
    before, *ahead = ([shape(scheduler.last_epoch + shift) for shape in scheduler.lr_lambdas] for shift in (-1, 0, 1))
    if any(before) and not any(map(any, ahead)):
        raise ValueError(
            f"Your scheduler ended after {scheduler.last_epoch} updates, so the learning rate is 0. "
            "Give it more steps, or assign a new one to trainer.lr_scheduler."
        )
