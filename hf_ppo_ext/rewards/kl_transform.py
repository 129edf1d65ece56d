"""The KL penalty that keeps a policy near where it started."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from torch import Tensor

from ..algorithm.advantages import at_last_token, move_to_unmasked
from ..algorithm.kl import KL_ESTIMATORS, adapt_kl_coef, estimate_kl
from ..data.prompts import one_mask_each, read_mask, token_ids
from ..forward.runner import Runner
from ..modeling.adapter import adapter_for, refuse_unsupported_policy
from ..modeling.copies import frozen_snapshot
from ..modeling.loading import as_policy
from ..modeling.parts import Model, Name, base_of, is_quantized
from ..modeling.precision import should_widen, widened
from ..types import Episode, Prompt, Rollout
from .scores import check_scores


class KLRewards(NamedTuple):
    """`[episodes, tokens]` tensors on the CPU, 0 wherever `mask` is False."""

    rewards: Tensor
    kl: Tensor
    ref_logprobs: Tensor
    mask: Tensor


class KLRewardTransform:
    """Turns rewards into `reward − coef × KL(actor ‖ reference)` per token.

    Args:
        actor: A causal language model. The reference is a frozen snapshot of it, taken now. Under PEFT the
            snapshot shares the base weights.
        coef: The weight of the penalty.
        estimator: `k1`, `k2` or `k3`.
        target: The KL per response that `update` adapts `coef` to reach. None keeps `coef` fixed.
        horizon: How slowly `coef` adapts: over this many episodes it changes by at most about 20%.
        temperature: The temperature at which the responses were sampled.
        ref_model: A reference to use in place of the snapshot.
        batch_size: Sequences in one forward pass.
    """

    def __init__(
        self,
        actor: Model | Name,
        coef: float = 0.05,
        *,
        estimator: str = "k1",
        target: float | None = None,
        horizon: int = 10_000,
        temperature: float = 1.0,
        ref_model: Model | Name | None = None,
        batch_size: int = 16,
    ) -> None:
        if estimator not in KL_ESTIMATORS:
            raise ValueError(f"estimator must be one of {KL_ESTIMATORS}, but is {estimator!r}.")
        if not (coef >= 0 and horizon > 0 and temperature > 0 and batch_size > 0):
            raise ValueError("coef must be 0 or more, and horizon, temperature and batch_size above 0.")
        if target is not None and not (target > 0 and coef > 0):
            raise ValueError("An adaptive coefficient needs both target and coef above 0.")
        self.actor = as_policy(getattr(actor, "pretrained_model", actor))
        refuse_unsupported_policy(self.actor)
        given = as_policy(getattr(ref_model, "pretrained_model", ref_model), dtype=base_of(self.actor).dtype)
        self.reference = frozen_snapshot(self.actor) if given is None else given
        self.coef, self.estimator, self.target, self.horizon = coef, estimator, target, horizon
        self.temperature = temperature
        self._runner, self._owns_reference = Runner(batch_size), isinstance(ref_model, Name | None)

    def __call__(
        self,
        queries: Sequence[Any],
        responses: Sequence[Any],
        rewards: Sequence[Any],
        response_masks: Sequence[Any] | None = None,
    ) -> KLRewards:
        """Subtract the KL penalty from rewards.

        Args:
            queries: The token ids of each prompt.
            responses: The token ids of each response.
            rewards: For each response one number, which goes to its last token, or one per token.
            response_masks: 0 at tokens that get no penalty, and pass their reward to the token before.

        Returns:
            The per-token `rewards`, `kl`, `ref_logprobs` and their `mask`.
        """
        devices = {weight.device for weight in self.actor.parameters()}
        if self._owns_reference and not is_quantized(self.actor) and len(devices) == 1:
            self.reference.to(*devices)
        masks = one_mask_each(queries, responses, response_masks)
        size, episodes = adapter_for(self.actor).vocabulary_size, []
        for index, (query, response, mask) in enumerate(zip(queries, responses, masks, strict=True)):
            prompt = Prompt(token_ids(query, size, f"queries[{index}]"), f"queries[{index}]")
            tokens = token_ids(response, size, f"responses[{index}]")
            episodes.append(Episode(prompt, tokens, mask=read_mask(mask, len(tokens), f"response_masks[{index}]")))
        rollout = Rollout.of(episodes, response_length=0)
        scores, mask = check_scores(rewards, rollout, "`rewards`"), rollout.policy_mask
        logprobs = rollout.scatter(self._runner.logprobs(self.actor, rollout.sequences, self.temperature), mask)
        ref_logprobs = reference_logprobs(self.reference, self.actor, rollout, self.temperature, self._runner)
        kl = estimate_kl(logprobs, ref_logprobs, self.estimator)
        earned = move_to_unmasked(scores.per_token, mask) + at_last_token(scores.final, mask)
        return KLRewards(*(tensor[:, :-1] for tensor in (earned - self.coef * kl, kl, ref_logprobs, mask)))

    def update(self, kl: float, episodes: int) -> None:
        """Adapt the coefficient, if there is a `target`.

        Args:
            kl: The mean KL per response of the latest episodes.
            episodes: How many those were.
        """
        if self.target is not None:
            self.coef = adapt_kl_coef(self.coef, float(kl), self.target, episodes, self.horizon)

    def state_dict(self) -> dict[str, float]:
        """Return the coefficient, which is all that `update` changes. The reference is not in it."""
        return {"coef": self.coef}

    def load_state_dict(self, state: dict[str, float]) -> None:
        """Restore the coefficient from `state`, which `state_dict` returned."""
        self.coef = state["coef"]


def reference_logprobs(reference: Model, policy: Model, rollout: Rollout, temperature: float, runner: Runner) -> Tensor:
    """Return the reference's `[episodes, tokens]` log-probabilities. Beside an fp32 `policy`, it runs in fp32."""
    widens = not runner.sharded and should_widen(reference, policy)
    with widened(reference) if widens else nullcontext():
        rows = runner.logprobs(reference, rollout.sequences, temperature)
    return rollout.scatter(rows, rollout.policy_mask)
