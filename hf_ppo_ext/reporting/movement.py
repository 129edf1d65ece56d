"""Warning of a policy that its first updates leave as it was.

The logged metrics cannot tell. `approxkl` is 0 with one optimizer step in an update, and the KL needs a reference. So a
few episodes of an early update are kept, and the policy reads them once more some updates later.
"""

import warnings

import torch
from accelerate.utils import is_peft_model
from torch import Tensor

from ..algorithm.statistics import Moments
from ..backends.replicated import Backend
from ..config import PPOConfig
from ..distributed.ranks import Ranks
from ..modeling.parts import Model
from ..types import Experience, TokenSequence

UPDATES = 5  # the policy is judged after this many updates that had something to learn
EPISODES = 8  # how many each process keeps
MIN_CHANGE = 0.01  # the least mean change of a token's log-probability that counts as movement
ROUNDING_STEPS = 6  # rounding alone changes it by about four machine epsilons, which is 0.03 in bf16


class MovementCheck:
    """Judges each new run once. Every process must call its methods."""

    def __init__(self, args: PPOConfig, ranks: Ranks) -> None:
        self.args, self.ranks = args, ranks
        self.begin_run(0)

    def begin_run(self, step: int) -> None:
        self._is_done = step > 0  # a resumed run may be at the end of its schedule, where the policy should rest
        self._updates = 0
        self._sequences: tuple[TokenSequence, ...] = ()
        self._logprobs: Tensor = torch.zeros(0)

    def add_update(self, experience: Experience, step: int) -> None:
        """Count the update if it should have moved the policy, and keep some episodes of the first such update."""
        args, rollout = self.args, experience.rollout
        warmup = max(args.value_warmup_steps, args.get_warmup_steps(args.num_total_batches or 0))
        if self._is_done or step <= warmup or not args.learning_rate:
            return
        if not self.ranks.max(bool(experience.advantages.any())):
            return
        if not self._updates:
            self._sequences = rollout.sequences[:EPISODES]
            self._logprobs = experience.old.logprobs[:EPISODES][rollout.policy_mask[:EPISODES]]
        self._updates += 1

    def check(self, policy: Model, backend: Backend) -> None:
        """Warn if the time has come and the policy has not moved. Call this between updates."""
        if self._is_done or self._updates < UPDATES:
            return
        self._is_done = True
        now = torch.cat(backend.logprobs(policy, self._sequences, self.args.temperature))
        change = Moments.of((now - self._logprobs).abs(), self.ranks.sum).mean
        # A whole model that learns well can stay within bf16's rounding for a while, and an adapter seldom does.
        rounding = ROUNDING_STEPS * torch.finfo(backend.compute_dtype(policy)).eps if is_peft_model(policy) else 0.0
        if change < max(MIN_CHANGE, rounding) and self.ranks.index == 0:
            warnings.warn(
                f"The policy has hardly moved: in {UPDATES} updates, the log-probability of a token changed by "
                f"{change:.2g} on average, rounding included. Raise learning_rate={self.args.learning_rate:g}. "
                "An adapter such as LoRA needs at least ten times the rate of a whole model.",
                stacklevel=1,
            )
