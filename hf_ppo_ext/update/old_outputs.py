"""A rollout's old outputs: the log-probabilities of the policy and of the reference, and the critic's values."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..algorithm.kl import estimate_kl
from ..backends.replicated import Backend
from ..distributed.ranks import Ranks
from ..modeling.parts import Model
from ..rewards.kl_transform import reference_logprobs
from ..types import Rollout, RolloutEvaluation
from ..utils.text import quote
from ..wrappers.wrapper import PolicyAndValueWrapper
from .calibration import ValueHeadRule


class RolloutEvaluator:
    """Runs the policy, the reference and the critic over a rollout, without gradients."""

    def __init__(self, networks: PolicyAndValueWrapper, reference: Model | None, backend: Backend) -> None:
        self.networks, self.reference, self.backend = networks, reference, backend

    def evaluate(self, rollout: Rollout, kl_coef: float, head: ValueHeadRule | None = None) -> RolloutEvaluation:
        """Return the networks' current outputs on the rollout. Raises if one of them gives a non-finite number."""
        args, policy = self.backend.args, self.networks.policy
        logprobs = self._logprobs(rollout, args.temperature)
        rows = (head or self.backend).values_of(self.networks, rollout.critic_sequences)
        values = rollout.scatter(rows, rollout.value_mask)
        ref_logprobs, kl = None, rollout.zeros()
        if self.reference is not None:
            ref_logprobs = reference_logprobs(self.reference, policy, rollout, args.temperature, self.backend)
            kl = estimate_kl(logprobs, ref_logprobs, args.kl_estimator)
        outputs = {"The policy": logprobs, "The critic": values, "The reference": ref_logprobs, "The KL penalty": kl}
        check_per_token(outputs, rollout, self.backend.ranks)
        sampler_logprobs = logprobs.clone()
        for row, episode in enumerate(rollout.episodes):
            if episode.sampler_logprobs is not None:
                sampler_logprobs[row, : len(episode.response)] = episode.sampler_logprobs
        return RolloutEvaluation(
            logprobs, values, sampler_logprobs, ref_logprobs, kl, kl_coef, self._last_values(rollout)
        )

    def _last_values(self, rollout: Rollout) -> Tensor:
        """Return the value of the state in which each truncated episode was left, and 0 for the other episodes."""
        states = {
            row: each.prompt.critic_input(each.response + each.transcript.last_reply)
            for row, each in enumerate(rollout.episodes)
            if each.transcript and each.transcript.last_reply is not None
        }
        values = torch.zeros(len(rollout))
        if self.backend.ranks.max(len(states)):
            values[list(states)] = torch.cat([values[:0], *self.backend.values_of(self.networks, [*states.values()])])
        return values

    def _logprobs(self, rollout: Rollout, temperature: float) -> Tensor:
        """Return the old log-probabilities: those from sampling where there are any, and else from a forward pass."""
        unknown = [rollout.sequences[row] for row, episode in enumerate(rollout.episodes) if episode.logprobs is None]
        computed = iter(self.backend.logprobs(self.networks.policy, unknown, temperature))
        rows = [
            next(computed) if episode.logprobs is None else episode.logprobs[mask[: len(episode.response)]]
            for episode, mask in zip(rollout.episodes, rollout.policy_mask, strict=True)
        ]
        return rollout.scatter(rows, rollout.policy_mask)


def check_per_token(outputs: Mapping[str, Tensor | None], rollout: Rollout, ranks: Ranks) -> None:
    """Raise on all processes unless each named tensor is finite, and has the shape of the rollout's masks."""
    with ranks.together():
        for source, tensor in outputs.items():
            if tensor is not None and tensor.shape != rollout.value_mask.shape:
                raise ValueError(f"{source} gave the shape {[*tensor.shape]}. Return {[*rollout.value_mask.shape]}.")
            if tensor is not None and len(rows := (~tensor.isfinite() & rollout.value_mask).any(dim=1).nonzero()):
                prompt = quote(rollout.episodes[int(rows[0])].prompt.content)
                raise FloatingPointError(f"{source} gave a non-finite number for the prompt {prompt}.")
