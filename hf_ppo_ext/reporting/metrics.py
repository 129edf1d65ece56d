"""What a rollout, an update and an evaluation report. Every figure is over all processes."""

import time
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean

import torch
from torch import Tensor

from ..algorithm.advantages import generalized_advantages
from ..algorithm.statistics import Moments, correlation, explained_variance, whiten
from ..config import PPOConfig
from ..distributed.ranks import Ranks
from ..update.experience import Experience, sampler_logprobs
from ..update.objective import DEVIATION

# The largest |ratio − 1| over a minibatch that rounding alone explains, by the least precise dtype in use.
RATIO_TOLERANCE = {torch.float32: 0.02, torch.float16: 0.25, torch.bfloat16: 1.0}


def pooled_means(samples: Mapping[str, Sequence[float]], ranks: Ranks) -> dict[str, float]:
    """The mean of each name's samples on all processes. A name without any is left out."""
    pooled: dict[str, list[float]] = defaultdict(list)
    for process in ranks.gather(dict(samples)):
        for name, values in process.items():
            pooled[name] += values
    return {name: fmean(values) for name, values in pooled.items() if values}


def _per_episode(experience: Experience) -> dict[str, list[float]]:
    scores = experience.scores.totals
    kl = torch.zeros_like(scores) if experience.kl is None else experience.kl.sum(dim=1)
    samples = {
        "score": scores,
        "non_score_reward": -experience.kl_coef * kl,
        "rlhf_reward": scores - experience.kl_coef * kl,
        "entropy": -experience.logprobs.sum(dim=1),
        "response_length": experience.episodes.lengths,
        "stop_rate": torch.tensor([float(episode.stopped) for episode in experience.episodes]),
    }
    if experience.kl is not None:
        samples["kl"] = kl
    return {name: values.tolist() for name, values in samples.items()}


def rollout_metrics(experience: Experience, returns: Tensor, eos_id: int | None, ranks: Ranks) -> dict[str, float]:
    episodes = experience.episodes
    samples = {f"objective/{name}": values for name, values in _per_episode(experience).items()}
    samples["objective/scores"] = samples.pop("objective/score")
    metrics = pooled_means(experience.scores.logged | samples, ranks)
    counts = [
        sum(token == eos_id for episode in episodes for token in episode.response),
        sum(episode.prompt.truncated for episode in episodes),
        sum(episode.sampler_logprobs is not None for episode in episodes),
    ]
    metrics["val/num_eos_tokens"], metrics["prompts/truncated"], from_outside = ranks.sum(torch.tensor(counts)).tolist()
    mask = episodes.value_mask
    metrics["val/explained_variance"] = explained_variance(experience.values[mask], returns[mask], ranks.sum)
    metrics["objective/kl_coef"] = experience.kl_coef
    if from_outside:
        gaps = (experience.logprobs - sampler_logprobs(experience))[episodes.policy_mask].abs()
        metrics["sampling/logprob_gap_mean"] = Moments.of(gaps, ranks.sum).mean
        metrics["sampling/logprob_gap_max"] = ranks.max(gaps.max().item())
    return metrics


class Evaluation:
    """Collects batches of held-out experience."""

    def __init__(self, args: PPOConfig, ranks: Ranks) -> None:
        self.args, self.ranks = args, ranks
        self.samples: dict[str, list[float]] = defaultdict(list)
        self.rewards: list[Tensor] = []
        self.values: list[Tensor] = []

    def add(self, experience: Experience) -> None:
        samples = _per_episode(experience)
        del samples["non_score_reward"], samples["entropy"]
        for name, values in (experience.scores.logged | samples).items():
            self.samples[name] += values
        for row, mask in enumerate(experience.episodes.value_mask):
            self.rewards.append(experience.rewards[row, mask])
            self.values.append(experience.values[row, mask])

    def count(self) -> int:
        return int(self.ranks.sum(torch.tensor(len(self.values))))

    def metrics(self) -> dict[str, float]:
        return pooled_means(self.samples, self.ranks) | self._critic_metrics()

    def _critic_metrics(self) -> dict[str, float]:
        """The critic against the returns that really followed, which owe nothing to its own estimates."""
        total, empty = self.ranks.sum, torch.zeros(0)
        rewards = torch.nn.utils.rnn.pad_sequence([empty, *self.rewards], batch_first=True)[1:]
        mask = torch.arange(rewards.shape[1]) < torch.tensor([len(row) for row in self.rewards]).view(-1, 1)
        if self.args.whiten_rewards:
            rewards = whiten(rewards, mask, keep_mean=True, total=total)
        returns = generalized_advantages(rewards, torch.zeros_like(rewards), mask, self.args.gamma, 1.0)[mask]
        metrics = {"value_explained_variance": explained_variance(torch.cat([empty, *self.values]), returns, total)}
        scores = torch.tensor(self.samples["score"])
        for place, share in (("start", 0.0), ("middle", 0.5), ("end", 1.0)):
            values = torch.tensor([row[round(share * (len(row) - 1))].item() for row in self.values])
            metrics[f"value_correlation_{place}"] = correlation(values, scores, total)
        return metrics


class MetricWindow:
    """The metrics of the updates since the last log line."""

    def __init__(self) -> None:
        self.history: dict[str, list[float]] = {}

    def add(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self.history.setdefault(name, []).append(value)

    def drain(self) -> dict[str, float]:
        history, self.history = self.history, {}
        reducers = {DEVIATION: max, "sampling/logprob_gap_max": max, "prompts/truncated": sum}
        return {name: reducers.get(name, fmean)(values) for name, values in history.items()}  # type: ignore[operator]


class PhaseClock:
    """Seconds per phase. Each phase ends by reading results on the host, so no further sync is needed."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - start

    def drain(self, episodes: int, response_tokens: int) -> dict[str, float]:
        seconds, self.seconds = self.seconds, defaultdict(float)
        total = sum(seconds.values())
        rates = {"time/tokens_per_second": response_tokens / total, "eps": episodes / total}
        return {f"time/{phase}": spent for phase, spent in seconds.items()} | rates


class RatioWatch:
    """Warns, once, when training disagrees with sampling before any optimizer step."""

    def __init__(self) -> None:
        self.warned = False

    def check(self, deviation: float, model: torch.nn.Module, mixed_precision: str) -> None:
        dtypes = {parameter.dtype for parameter in model.parameters()}
        dtypes.add({"bf16": torch.bfloat16, "fp16": torch.float16}.get(mixed_precision, torch.float32))
        if torch.cuda.is_available() and torch.backends.cuda.matmul.fp32_precision == "tf32":
            dtypes.add(torch.float16)  # as many mantissa bits
        tolerance = max(RATIO_TOLERANCE.get(dtype, 0) for dtype in dtypes)
        if deviation > tolerance and not self.warned:
            self.warned = True
            warnings.warn(
                f"The probability ratio is {deviation:.3g} away from 1 before the first optimizer step, and rounding "
                f"explains about {tolerance}. Likely causes: noise or dropout that stays on in eval mode; a model "
                "whose cache, padding or positions change its output; routing or RoPE scaling that depends on the "
                "batch; weights that changed after sampling; or a model that is too sensitive for its dtype.",
                stacklevel=1,
            )
