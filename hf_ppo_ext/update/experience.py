"""From scored episodes to log-probabilities, values and shaped rewards."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..algorithm.advantages import at_last_slot, move_to_kept_slots
from ..config import PPOConfig
from ..distributed.backends import Backend
from ..models.architectures import Model
from ..models.wrapper import PolicyAndValueWrapper
from ..rewards.kl_transform import KLRewardTransform
from ..rewards.scores import Scores, ScoreScaler
from ..rollout.episodes import Episodes, quote


@dataclass
class Experience:
    """A rollout as the networks saw it before the update. Tensors are `[episodes, slots]`, on the CPU."""

    episodes: Episodes
    scores: Scores
    logprobs: Tensor
    values: Tensor
    rewards: Tensor
    kl_coef: float = 0.0
    kl: Tensor | None = None
    ref_logprobs: Tensor | None = None


class Appraiser:
    """Runs the policy, the reference and the critic over episodes, and shapes their rewards."""

    def __init__(self, model: PolicyAndValueWrapper, reference: Model, backend: Backend, args: PPOConfig) -> None:
        self.model, self.backend, self.args = model, backend, args
        self.kl_transform = None
        if reference is not None:
            self.kl_transform = KLRewardTransform(
                model.policy,
                args.kl_coef,
                estimator=args.kl_estimator,
                target=args.kl_target,
                horizon=args.kl_horizon,
                temperature=args.temperature,
                ref_model=reference,
            )
        self.reset()

    def reset(self) -> None:
        self.scaler = ScoreScaler(self.args.normalize_scores, self.args.score_clip)
        if self.kl_transform is not None:
            self.kl_transform.coef = self.args.kl_coef

    def appraise(self, episodes: Episodes, scores: Scores, unvalued: Sequence[int] = ()) -> Experience:
        """The rows in `unvalued` get values of 0, for the caller to fill in."""
        self._follow_settings()
        final, per_token = self.scaler.scale(scores)
        earned = move_to_kept_slots(per_token, episodes.policy_mask) + at_last_slot(final, episodes.value_mask)
        experience = Experience(episodes, scores, self._logprobs(episodes), self._values(episodes, unvalued), earned)
        if self.kl_transform is not None:
            experience.kl_coef = self.kl_transform.coef
            experience.rewards, experience.kl, experience.ref_logprobs, _ = self.kl_transform._penalise(
                earned, experience.logprobs, episodes, self.backend
            )
        with self.backend.ranks.together():
            refuse_non_finite(experience)
        return experience

    def _follow_settings(self) -> None:
        """Callbacks anneal these."""
        if self.kl_transform is not None:
            self.kl_transform.temperature = self.args.temperature
            if self.args.kl_target is None:
                self.kl_transform.coef = self.args.kl_coef
        elif self.args.kl_coef or self.args.kl_loss_coef:
            raise ValueError("The trainer was built without a KL term, so it has no reference. Start with one above 0.")

    def _logprobs(self, episodes: Episodes) -> Tensor:
        """What sampling gave, and a forward pass for episodes that came from elsewhere."""
        unknown = [span for span, episode in zip(episodes.spans, episodes, strict=True) if episode.logprobs is None]
        computed = iter(self.backend.logprobs(self.model.policy, unknown, self.args.temperature))
        rows = [
            next(computed) if episode.logprobs is None else episode.logprobs[mask[: len(episode.response)]]
            for episode, mask in zip(episodes, episodes.policy_mask, strict=True)
        ]
        return episodes.from_slots(rows, episodes.policy_mask)

    def _values(self, episodes: Episodes, unvalued: Sequence[int]) -> Tensor:
        mask = episodes.value_mask.clone()
        mask[list(unvalued)] = False
        spans = [span for span, slots in zip(episodes.spans, mask, strict=True) if slots.any()]
        with self.backend.autocast():
            rows = self.backend.read(self.model, lambda batch: self.model.read_values(batch).values, spans, "values_at")
        return episodes.from_slots(rows, mask)


def refuse_non_finite(experience: Experience) -> None:
    outputs = {
        "The policy": experience.logprobs,
        "The critic": experience.values,
        "The reference": experience.ref_logprobs,
        "The KL penalty": experience.rewards,
    }
    for source, grid in outputs.items():
        if grid is not None and len(rows := (~grid.isfinite()).any(dim=1).nonzero()):
            prompt = quote(experience.episodes[int(rows[0])].prompt.content)
            raise FloatingPointError(f"{source} gave a non-finite number for the prompt {prompt}.")


def sampler_logprobs(experience: Experience) -> Tensor:
    """An outside sampler's log-probabilities, and our own for episodes that have none."""
    rows = [
        logprobs if episode.sampler_logprobs is None else episode.sampler_logprobs
        for episode, logprobs in zip(experience.episodes, experience.logprobs, strict=True)
    ]
    return torch.where(experience.episodes.policy_mask, experience.episodes.from_tokens(rows), 0)
