"""What a rollout, an update and an evaluation report. Every figure is over all processes."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from ..algorithm.advantages import discounted_returns
from ..algorithm.statistics import Moments, Total, correlation, explained_variance, pass_at_k, whiten
from ..config import PPOConfig
from ..distributed.ranks import Ranks
from ..types import Experience, Rollout, RolloutEvaluation, Scores

DEVIATION = "val/ratio_deviation"
OUTSIDE = "val/ratio_outside_clip"
SKILL = "val/skill"
SHORTEST, LONGEST = "objective/response_length_min", "objective/response_length_max"
PASS_TOLERANCE = 1e-6  # weighted rewards that should sum to the threshold can round to just below it
SCORING_LIMITS = "Lower max_tokens_per_micro_batch or local_rollout_forward_batch_size"
OUT_OF_MEMORY = {
    "sample": "sampling. Lower local_rollout_sampling_batch_size, response_length or vllm_gpu_memory_utilization",
    "score": f"scoring with the reward models. {SCORING_LIMITS}",
    "appraise": f"running the reference and the critic. {SCORING_LIMITS}",
    "optimise": "optimising. Lower max_tokens_per_micro_batch, set gradient_checkpointing=True, or use adapters",
}


def _pooled(samples: Mapping[str, Sequence[float]], ranks: Ranks) -> dict[str, list[float]]:
    """Return each name's finite samples on all processes. A name without any is left out."""
    pooled: dict[str, list[float]] = defaultdict(list)
    for process in ranks.gather(dict(samples)):
        for name, values in process.items():
            pooled[name] += filter(math.isfinite, values)
    return {name: values for name, values in pooled.items() if values}


def _means(samples: Mapping[str, Sequence[float]]) -> dict[str, float]:
    return {name: fmean(values) for name, values in samples.items()}


def _spreads(samples: Mapping[str, Sequence[float]], scores: Scores) -> dict[str, float]:
    """Return the standard deviation of the scores and of each source's rewards, and the range of the lengths."""
    names = {f"rewards/{source}/mean": f"rewards/{source}/std" for source in scores.by_source}
    names = {"objective/scores": "objective/scores_std", **names}
    varying = {spread: samples[name] for name, spread in names.items() if len(samples.get(name, ())) > 1}
    lengths = samples["objective/response_length"]
    deviations = {name: float(np.std(values, ddof=1)) for name, values in varying.items()}
    return deviations | {SHORTEST: min(lengths), LONGEST: max(lengths)}


def _per_episode(rollout: Rollout, scores: Scores, old: RolloutEvaluation) -> dict[str, list[float]]:
    kl = old.kl.sum(dim=1)
    samples = {
        "score": scores.totals,
        "non_score_reward": -old.kl_coef * kl,
        "rlhf_reward": scores.totals - old.kl_coef * kl,
        "entropy": -old.logprobs.sum(dim=1),
        "response_length": rollout.lengths,
        "stop_rate": torch.tensor([float(episode.stopped) for episode in rollout.episodes]),
    }
    if old.ref_logprobs is not None:
        samples["kl"] = kl
    samples |= {name: samples[name][scores.given] for name in ("score", "rlhf_reward")}
    return {name: values.tolist() for name, values in samples.items()}


def _turns_and_calls(rollout: Rollout) -> dict[str, list[float]]:
    """Return the turns of each episode. With tools, also its calls and their failures, and with a gym its `info`."""
    episodes = [(each.transcript, each.prompt.columns) for each in rollout.episodes if each.transcript is not None]
    with_tools = [transcript for transcript, columns in episodes if transcript.calls or columns.get("tools")]
    infos = [transcript.info for transcript, _ in episodes if transcript.info]
    keys = dict.fromkeys(key for info in infos for key in info)
    return {
        **{f"gym/{key}": [info[key] for info in infos if key in info] for key in keys},
        "turns": [transcript.turns for transcript, _ in episodes],
        "tools/call_frequency": [each.calls for each in with_tools],
        "tools/failure_frequency": [
            float(call < len(each.errors)) for each in with_tools for call in range(each.calls)
        ],
    }


def _grouped(rollout: Rollout, scores: Scores) -> list[tuple[int | None, float]]:
    rows = zip(rollout.episodes, scores.totals.tolist(), scores.given.tolist(), strict=True)
    return [(episode.group, score) for episode, score, given in rows if given]


def _whole_groups(scored: list[tuple[int | None, float]], ranks: Ranks) -> list[list[float]]:
    """Return the scores of each group, given this process's `(group, score)` pairs."""
    groups = defaultdict(list)
    for process in ranks.gather(scored):
        for group, score in process:
            groups[group].append(score)
    return [scores for group, scores in groups.items() if group is not None]


def rollout_metrics(experience: Experience, scores: Scores, eos_id: int | None, ranks: Ranks) -> dict[str, float]:
    """Describe a training rollout: its rewards and its lengths."""
    rollout, old, episodes = experience.rollout, experience.old, experience.rollout.episodes
    samples = {f"objective/{name}": values for name, values in _per_episode(rollout, scores, old).items()}
    samples["objective/scores"] = samples.pop("objective/score")
    samples = _pooled({**scores.logged, **samples, **_turns_and_calls(rollout)}, ranks)
    metrics = _means(samples) | _spreads(samples, scores)
    counts = [
        sum(token == eos_id for episode in episodes for token in episode.response),
        sum(episode.prompt.truncated for episode in episodes),
        sum(episode.sampler_logprobs is not None for episode in episodes),
    ]
    metrics["val/num_eos_tokens"], metrics["prompts/truncated"], from_outside = ranks.sum(torch.tensor(counts)).tolist()
    metrics["objective/kl_coef"] = old.kl_coef
    if groups := [group for group in _whole_groups(_grouped(rollout, scores), ranks) if len(group) > 1]:
        metrics["frac_reward_zero_std"] = fmean(min(group) == max(group) for group in groups)
    if from_outside:
        gaps = (old.logprobs - old.sampler_logprobs)[rollout.policy_mask].abs()
        metrics["sampling/logprob_gap_mean"] = Moments.of(gaps, ranks.sum).mean
        metrics["sampling/logprob_gap_max"] = ranks.max(gaps.max().item())
    return metrics


def _critic_errors(values: Tensor, returns: Tensor, has_signal: bool, total: Total) -> dict[str, float | None]:
    """Compare values with Monte Carlo returns. `skill` is None unless the scores vary, as `has_signal` says."""
    real, error = Moments.of(returns, total), Moments.of((values - returns).double().square(), total).mean
    if not real.size:
        return {}
    constant_error = real.squared_deviations / real.size
    skill = 1 - error / constant_error if has_signal and not real.is_constant else None
    means = {"mean_value": Moments.of(values, total).mean, "mean_return": real.mean}
    return {"error": error, "constant_error": constant_error, "skill": skill, **means}


def _defined(prefix: str, metrics: Mapping[str, float | None]) -> dict[str, float]:
    return {prefix + name: value for name, value in metrics.items() if value is not None}


def critic_metrics(experience: Experience, real_returns: Tensor, has_signal: bool, ranks: Ranks) -> dict[str, float]:
    """Measure how well the critic predicted each episode's returns, without having learnt from that episode."""
    mask = experience.rollout.value_mask & experience.rollout.scored
    values = experience.old.values[mask]
    explained = explained_variance(values, experience.returns[mask], ranks.sum) if has_signal else None
    return _defined(
        "val/", {"explained_variance": explained, **_critic_errors(values, real_returns[mask], has_signal, ranks.sum)}
    )


class EvalMetrics:
    """Accumulates held-out rollouts, and computes the evaluation metrics."""

    def __init__(self, args: PPOConfig, ranks: Ranks) -> None:
        self.args, self.ranks = args, ranks
        self.samples: dict[str, list[float]] = defaultdict(list)
        self.rewards: list[Tensor] = []
        self.values: list[Tensor] = []
        self.scored: list[tuple[int | None, float]] = []

    def add(self, rollout: Rollout, scores: Scores, old: RolloutEvaluation, rewards: Tensor) -> None:
        samples = _per_episode(rollout, scores, old)
        del samples["non_score_reward"], samples["entropy"]
        for name, values in {**scores.logged, **samples, **_turns_and_calls(rollout)}.items():
            self.samples[name] += values
        self.scored += _grouped(rollout, scores)
        for row in scores.given.nonzero()[:, 0]:
            self.rewards.append(rewards[row, rollout.value_mask[row]])
            self.values.append(old.values[row, rollout.value_mask[row]])

    def count(self) -> int:
        return int(self.ranks.sum(torch.tensor(len(self.samples["response_length"]))))

    def metrics(self) -> dict[str, float]:
        return _means(_pooled(self.samples, self.ranks)) | self._pass_rates() | self._critic_metrics()

    def _pass_rates(self) -> dict[str, float]:
        """Estimate pass@k for the size of a group, and for each power of two below it."""
        if not self.args.reports_pass_rates:
            return {}
        size, least = self.args.eval_group_size, self.args.pass_threshold - PASS_TOLERANCE
        groups = [
            (len(group), sum(score >= least for score in group)) for group in _whole_groups(self.scored, self.ranks)
        ]
        ks = sorted({size, *(2**power for power in range(size.bit_length()))})
        rates = {k: [pass_at_k(scored, passed, k) for scored, passed in groups if scored >= k] for k in ks}
        return {f"pass@{k}": fmean(each) for k, each in rates.items() if each}

    def _critic_metrics(self) -> dict[str, float]:
        """Compare the critic's values with Monte Carlo returns, which do not bootstrap from its own estimates."""
        total, empty = self.ranks.sum, torch.zeros(0)
        rewards = torch.nn.utils.rnn.pad_sequence([empty, *self.rewards], batch_first=True)[1:]
        mask = torch.arange(rewards.shape[1]) < torch.tensor([len(row) for row in self.rewards]).view(-1, 1)
        if self.args.whiten_rewards:
            rewards = whiten(rewards, mask, keep_mean=True, total=total)
        returns, values = discounted_returns(rewards, mask, self.args.gamma)[mask], torch.cat([empty, *self.values])
        scores = torch.tensor(self.samples["score"])
        has_signal = not Moments.of(scores, total).is_constant
        metrics = _critic_errors(values, returns, has_signal, total)
        metrics["explained_variance"] = explained_variance(values, returns, total) if has_signal else None
        for place, share in (("start", 0.0), ("middle", 0.5), ("end", 1.0)):
            there = torch.tensor([row[round(share * (len(row) - 1))].item() for row in self.values])
            metrics[f"correlation_{place}"] = correlation(there, scores, total)
        return _defined("value_", metrics)


class MetricWindow:
    """The metrics of the updates since the last log line."""

    def __init__(self) -> None:
        self.history: dict[str, list[float]] = {}

    def add(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self.history.setdefault(name, []).append(value)

    def drain(self) -> dict[str, float]:
        # A NaN from a user's hook would blank the mean of all updates in the line.
        history = {name: [x for x in values if not math.isnan(x)] for name, values in self.history.items()}
        self.history = {}
        reducers = {
            DEVIATION: max,
            "sampling/logprob_gap_max": max,
            "prompts/truncated": sum,
            SHORTEST: min,
            LONGEST: max,
        }
        return {name: reducers.get(name, fmean)(values) for name, values in history.items() if values}  # type: ignore[operator]


class PhaseTimer:
    """Times the phases, and names the one that runs out of memory.

    Each phase ends by reading results on the host, so no further sync is needed.
    """

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise torch.OutOfMemoryError(f"Out of memory while {OUT_OF_MEMORY[phase]}. {error}") from error
        self.seconds[phase] += time.perf_counter() - start

    def drain(self, episodes: int, response_tokens: int) -> dict[str, float]:
        """Return the seconds of each phase since the last call, and the rates at which they did this much work."""
        seconds, self.seconds = self.seconds, defaultdict(float)
        total = sum(seconds.values())
        rates = {"time/tokens_per_second": response_tokens / total, "eps": episodes / total}
        return {f"time/{phase}": spent for phase, spent in seconds.items()} | rates
