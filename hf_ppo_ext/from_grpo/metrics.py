"""GRPO's metrics, under its names and with its meaning. Every figure is over all processes, so all must call these."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..algorithm.losses import probability_ratio
from ..distributed.ranks import Ranks
from ..forward.passes import forward_policy
from ..forward.runner import FILLER
from ..reporting.metrics import EvalMetrics
from ..run.build import Run
from ..trainer.update import Metrics
from ..types import Experience, PolicyBatch, Rollout, RolloutEvaluation, Scores, TokenSequence
from ..utils.metric_names import OWN_METRICS, users_name
from .config import PPOConfig
from .objective import episode_sums, loss_mask


class _Outcome(NamedTuple):
    """What the metrics need to know of one episode. Its length counts only the tokens that the policy chose."""

    length: int
    stopped: bool
    group: int | None
    reward: float | None
    by_source: dict[str, float | None]


def weighted_means(samples: Sequence[Metrics], weights: Sequence[float]) -> Metrics:
    """Average each metric over the samples that have it."""
    pairs = defaultdict(list)
    for metrics, weight in zip(samples, weights, strict=True):
        for name, value in metrics.items():
            pairs[name].append((value, weight))
    return {name: fmean(*zip(*each, strict=True)) for name, each in pairs.items()}


def combined(ours: Metrics, theirs: Metrics) -> Metrics:
    """Return both sets of metrics. GRPO's meaning of a name wins, and a user's metric of that name gets `custom/`."""
    return {name if name in OWN_METRICS else users_name(name, theirs): value for name, value in ours.items()} | theirs


def _range(pattern: str, values: Sequence[float]) -> Metrics:
    summaries: dict[str, Any] = {"mean": fmean, "min": min, "max": max}
    return {pattern.format(name): float(summary(values)) for name, summary in summaries.items()}


def _mean_and_spread(mean_name: str, spread_name: str, rewards: Sequence[float | None]) -> Metrics:
    given = [reward for reward in rewards if reward is not None]
    return ({mean_name: fmean(given)} if given else {}) | ({spread_name: stdev(given)} if len(given) > 1 else {})


def _has_zero_spread(group: Sequence[float | None]) -> bool:
    """Tell whether a group's rewards are equal. As in trl, a single reward among several episodes has no spread."""
    given = [reward for reward in group if reward is not None]
    return len(group) == 1 or (len(given) > 1 and min(given) == max(given))


def episode_metrics(rollout: Rollout, scores: Scores, has_tools: bool, ranks: Ranks) -> Metrics:
    """Describe the lengths and the rewards of a rollout."""
    own = [
        _Outcome(
            int(rollout.policy_mask[row].sum()),
            episode.stopped,
            episode.group,
            total if episode.is_scored else None,
            {name: rewards[row] for name, rewards in scores.unweighted.items()},
        )
        for row, (episode, total) in enumerate(zip(rollout.episodes, scores.totals.tolist(), strict=True))
    ]
    outcomes = [each for share in ranks.gather(own) for each in share]
    metrics = _range("completions/{}_length", [each.length for each in outcomes])
    metrics |= _range("completions/{}_terminated_length", [each.length for each in outcomes if each.stopped] or [0])
    metrics["completions/clipped_ratio"] = fmean(not each.stopped for each in outcomes)
    metrics |= _mean_and_spread("reward", "reward_std", [each.reward for each in outcomes])
    for name in outcomes[0].by_source:
        rewards = [each.by_source[name] for each in outcomes]
        metrics |= _mean_and_spread(f"rewards/{name}/mean", f"rewards/{name}/std", rewards)
    groups = defaultdict(list)
    for each in outcomes:
        groups[each.group].append(each.reward)
    metrics["frac_reward_zero_std"] = fmean(map(_has_zero_spread, groups.values()))
    if has_tools:
        transcripts = [each.transcript for each in rollout.episodes if each.transcript]
        calls = ranks.count(sum(each.calls for each in transcripts))
        failures = ranks.count(sum(len(each.errors) for each in transcripts))
        metrics |= {"tools/call_frequency": calls / len(outcomes), "tools/failure_frequency": failures / max(calls, 1)}
    return metrics


def token_metrics(batches: list[Tensor], args: PPOConfig, ranks: Ranks) -> Metrics:
    """Return the entropy, the KL and the clipped shares, as means over `batches`, which hold `episode_sums`."""
    shares = itertools.zip_longest(*ranks.gather([each.tolist() for each in batches]), fillvalue=[])
    each_batch = [_batch_metrics(torch.tensor([row for rows in batch for row in rows]), args) for batch in shares]
    return weighted_means(each_batch, [1] * len(each_batch))


def _batch_metrics(sums: Tensor, args: PPOConfig) -> Metrics:
    tokens = sums[:, :1]
    entropy, kl, low, high = (sums[:, 1:].sum(dim=0) / tokens.sum().clamp(min=1)).tolist()
    clipped = sums[:, 3:] / tokens.clamp(min=1)  # each episode's share of tokens beyond the low and the high clip
    if args.importance_sampling_level == "sequence":
        low, high = clipped.mean(dim=0).tolist()
    elif tokens.any():
        clipped = clipped[tokens[:, 0] > 0]
    metrics = {"entropy": entropy} | ({"kl": kl} if args.beta else {})
    if args.loss_type == "cispo":
        return metrics | {"cispo_clip_ratio": high}
    shares = {"low_mean": low, "high_mean": high, "region_mean": low + high}
    shares |= {"low_min": clipped[:, 0].min().item(), "high_max": clipped[:, 1].max().item()}
    return metrics | {f"clip_ratio/{name}": share for name, share in shares.items()}


def sampling_metrics(experience: Experience, cap: float, ranks: Ranks) -> Metrics:
    """Describe how far an outside sampler is from the policy, and the importance weights that correct for it."""
    old, mask = experience.old, loss_mask(experience.rollout)
    own = old.logprobs[mask].tolist(), old.sampler_logprobs[mask].tolist()
    policy, sampler = (torch.tensor([*itertools.chain(*side)]) for side in zip(*ranks.gather(own), strict=True))
    if not len(policy):
        return {}
    gaps, ratios = (policy - sampler).abs(), probability_ratio(policy, sampler)
    return {
        "sampling/sampling_logp_difference/mean": gaps.mean().item(),
        "sampling/sampling_logp_difference/max": gaps.max().item(),
        **_range("sampling/raw_importance_sampling_ratio/{}", ratios.tolist()),
        **_range("sampling/importance_sampling_ratio/{}", ratios.clamp(max=cap).tolist()),
        "sampling/frac_modified_importance_sampling_ratio": (ratios > cap).float().mean().item(),
    }


class GRPOEvalMetrics(EvalMetrics):
    """Adds GRPO's metrics to an evaluation. Each is a mean over the batches, weighted by their episodes."""

    args: PPOConfig

    def __init__(self, run: Run, has_tools: bool, num_tokens: int) -> None:
        super().__init__(run.args, run.backend.ranks)
        self.run, self.has_tools, self.num_tokens = run, has_tools, num_tokens
        self.batches: list[Metrics] = []
        self.sizes: list[int] = []

    def add(self, rollout: Rollout, scores: Scores, old: RolloutEvaluation, rewards: Tensor) -> None:
        super().add(rollout, scores, old, rewards)
        batch = PolicyBatch(
            mask=rollout.policy_mask,
            logprobs=old.logprobs,
            entropy=self._entropy(rollout),
            old_logprobs=old.logprobs,
            ref_logprobs=old.ref_logprobs,
            advantages=rollout.zeros(),
            episodes=rollout.episodes,
            sampler_logprobs=old.sampler_logprobs,
        )
        metrics = token_metrics([episode_sums(batch, loss_mask(rollout), self.args)], self.args, self.ranks)
        self.batches.append(metrics | episode_metrics(rollout, scores, self.has_tools, self.ranks))
        self.sizes.append(self.ranks.count(len(rollout)))

    def _entropy(self, rollout: Rollout) -> Tensor:
        policy, backend = self.run.networks.policy, self.run.backend

        def work(batch: list[TokenSequence]) -> Sequence[Tensor]:
            entropy: Any = forward_policy(policy, batch, self.args.temperature).entropy
            return entropy.cpu().split([len(each.logprobs_at) for each in batch])

        with backend.autocast():
            rows = backend.map(policy, work, rollout.sequences, [each.length for each in rollout.sequences], FILLER)
        return rollout.scatter(rows, rollout.policy_mask)

    def metrics(self) -> Metrics:
        return combined(super().metrics(), weighted_means(self.batches, self.sizes) | {"num_tokens": self.num_tokens})
