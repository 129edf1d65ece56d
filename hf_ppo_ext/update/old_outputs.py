"""The evaluate stage: a rollout's old log-probabilities, reference log-probabilities and values."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ..backends.replicated import Backend
from ..config.stages import ReturnSettings
from ..distributed.ranks import Ranks
from ..rewards.kl_transform import KLRewardTransform, measure_kl
from ..types import Rollout, RolloutEvaluation, TokenSequence
from ..utils.text import quote
from ..wrappers.wrapper import PolicyAndValueWrapper


class RolloutEvaluator:
    """Runs the policy, the reference and the critic over a rollout, without gradients."""

    def __init__(
        self, networks: PolicyAndValueWrapper, kl_transform: KLRewardTransform | None, backend: Backend
    ) -> None:
        self.networks, self.kl_transform, self.backend = networks, kl_transform, backend

    def evaluate(
        self, rollout: Rollout, settings: ReturnSettings, values_of: Callable | None = None
    ) -> RolloutEvaluation:
        """Return the networks' current outputs on the rollout. Raises if one of them gives a non-finite number."""
        transform, logprobs = self.kl_transform, self._logprobs(rollout, settings.temperature)
        values_of = values_of or self.backend.values_of
        values = rollout.scatter(values_of(self.networks, rollout.critic_sequences), rollout.value_mask)
        ref_logprobs, kl, kl_coef = None, rollout.zeros(), 0.0
        if transform is not None:
            transform.temperature, transform.estimator = settings.temperature, settings.kl_estimator
            transform.target, transform.horizon = settings.kl_target, settings.kl_horizon
            kl_coef = transform.coef = settings.kl_coef if settings.kl_target is None else transform.coef
            ref_logprobs, kl = measure_kl(transform, logprobs, rollout, self.backend)
        elif settings.kl_coef or settings.kl_loss_coef:
            raise ValueError("The trainer was built without a KL term, so it has no reference. Start with one above 0.")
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
            row: TokenSequence.after(each.prompt.for_critic, each.response + each.transcript.last_reply)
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
