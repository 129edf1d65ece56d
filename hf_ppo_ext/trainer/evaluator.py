"""The evaluate stage: a rollout's old log-probabilities, reference log-probabilities and values."""

from collections.abc import Mapping

from torch import Tensor

from ..backends.replicated import Backend
from ..config import PPOConfig
from ..distributed.ranks import Ranks
from ..modeling.parts import Model
from ..models.wrapper import PolicyAndValueWrapper
from ..rewards.kl_transform import KLRewardTransform
from ..types import Rollout, RolloutEvaluation
from ..utils.text import quote


class RolloutEvaluator:
    """Runs the policy, the reference and the critic over a rollout, without gradients."""

    def __init__(
        self, networks: PolicyAndValueWrapper, reference: Model | None, backend: Backend, args: PPOConfig
    ) -> None:
        self.networks, self.backend, self.args = networks, backend, args
        self.kl_transform = None
        if reference is not None:
            control = {"estimator": args.kl_estimator, "target": args.kl_target, "horizon": args.kl_horizon}
            self.kl_transform = KLRewardTransform(networks.policy, args.kl_coef, ref_model=reference, **control)  # type: ignore[arg-type]

    def evaluate(self, rollout: Rollout) -> RolloutEvaluation:
        """Return the rollout as the networks see it now. Raises if one of them gives a non-finite number."""
        args, transform = self.args, self.kl_transform
        logprobs, values = self._logprobs(rollout), self._values(rollout)
        ref_logprobs, kl, kl_coef = None, rollout.zeros(), 0.0
        if transform is not None:
            transform.temperature = args.temperature  # callbacks anneal both of these
            kl_coef = transform.coef = args.kl_coef if args.kl_target is None else transform.coef
            ref_logprobs, kl = transform._measure(logprobs, rollout, self.backend)
        elif args.kl_coef or args.kl_loss_coef:
            raise ValueError("The trainer was built without a KL term, so it has no reference. Start with one above 0.")
        outputs = {"The policy": logprobs, "The critic": values, "The reference": ref_logprobs, "The KL penalty": kl}
        check_per_token(outputs, rollout, self.backend.ranks)
        sampler_logprobs = logprobs.clone()
        for row, episode in enumerate(rollout.episodes):
            if episode.sampler_logprobs is not None:
                sampler_logprobs[row, : len(episode.response)] = episode.sampler_logprobs
        return RolloutEvaluation(logprobs, values, sampler_logprobs, ref_logprobs, kl, kl_coef)

    def _logprobs(self, rollout: Rollout) -> Tensor:
        """Take what sampling gave, and run the policy over episodes that came from elsewhere."""
        unknown = [rollout.sequences[row] for row, episode in enumerate(rollout.episodes) if episode.logprobs is None]
        computed = iter(self.backend.logprobs(self.networks.policy, unknown, self.args.temperature))
        rows = [
            next(computed) if episode.logprobs is None else episode.logprobs[mask[: len(episode.response)]]
            for episode, mask in zip(rollout.episodes, rollout.policy_mask, strict=True)
        ]
        return rollout.scatter(rows, rollout.policy_mask)

    def _values(self, rollout: Rollout) -> Tensor:
        networks = self.networks
        rows = self.backend.values(networks, lambda batch: networks.forward_critic(batch).values, rollout.sequences)
        return rollout.scatter(rows, rollout.value_mask)


def check_per_token(outputs: Mapping[str, Tensor | None], rollout: Rollout, ranks: Ranks) -> None:
    """Raise on all processes unless each named tensor is finite, and has the shape of the rollout's masks."""
    with ranks.together():
        for source, tensor in outputs.items():
            if tensor is not None and tensor.shape != rollout.value_mask.shape:
                raise ValueError(f"{source} gave the shape {[*tensor.shape]}. Return {[*rollout.value_mask.shape]}.")
            if tensor is not None and len(rows := (~tensor.isfinite() & rollout.value_mask).any(dim=1).nonzero()):
                prompt = quote(rollout.episodes[int(rows[0])].prompt.content)
                raise FloatingPointError(f"{source} gave a non-finite number for the prompt {prompt}.")
