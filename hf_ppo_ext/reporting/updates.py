"""The last stage of an update: its metrics, episodes and warnings. Nothing here changes how the run trains."""

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..algorithm.advantages import discounted_returns
from ..algorithm.statistics import Moments
from ..config import PPOConfig
from ..distributed.ranks import Ranks
from ..types import Experience, Scores
from .episode_records import JudgedRollout
from .episodes import EpisodeLog
from .health import HealthChecks
from .metrics import OUTSIDE, SKILL, MetricWindow, PhaseTimer, critic_metrics, rollout_metrics
from .movement import MovementCheck


class UpdateReporter:
    """Describes each update, and warns if the run is going wrong.

    Attributes:
        window: The metrics of the updates since the last log line.
        episodes: Writes a few episodes of each update and each evaluation to disk.
        movement: Warns if the first updates leave the policy as it was.
    """

    def __init__(self, args: PPOConfig, tokenizer: PreTrainedTokenizerBase, ranks: Ranks, timer: PhaseTimer) -> None:
        self.args, self.tokenizer, self.ranks, self.timer = args, tokenizer, ranks, timer
        self.window, self.health = MetricWindow(), HealthChecks()
        self.episodes, self.movement = EpisodeLog(args, tokenizer, ranks), MovementCheck(args, ranks)

    def begin_run(self, run_id: str | None, step: int) -> None:
        """Take note that a run begins, afresh or after `step` updates."""
        self.episodes.begin_run(run_id, step)
        self.movement.begin_run(step)

    def report(
        self,
        experience: Experience,
        scores: Scores,
        rewards: Tensor,
        losses: dict[str, float],
        *,
        step: int,
        is_solved: bool,
    ) -> dict[str, float]:
        """Return all metrics of an update, keep them for the next log line, and save some of its episodes.

        Every process must call this.

        Args:
            rewards: `[episodes, tokens]`, from which the advantages were estimated.
            step: The number of the update, from 1, as in its log line.
            is_solved: Whether the update solved for the critic's head.
        """
        args, ranks, rollout = self.args, self.ranks, experience.rollout
        real_returns = discounted_returns(rewards, rollout.value_mask, args.gamma)
        has_signal = not Moments.of(scores.totals[scores.given], ranks.sum).is_constant
        episodes, response_tokens = ranks.count(len(rollout)), ranks.count(int(rollout.lengths.sum()))
        metrics = losses | rollout_metrics(experience, scores, self.tokenizer.eos_token_id, ranks)
        metrics |= critic_metrics(experience, real_returns, has_signal, ranks)
        if "loss/value_avg" not in metrics and "val/error" in metrics:  # a probe's loss is its held-out error
            metrics |= {"loss/value_avg": metrics["val/error"] / 2, "val/clipfrac_avg": 0.0}
        metrics |= self.timer.drain(episodes, response_tokens)
        self.window.add(metrics)
        judged = JudgedRollout(rollout, scores, experience.old, experience.advantages, real_returns)
        self.episodes.add_update(judged, step, metrics)

        self.movement.add_update(experience, step)
        self.health.check_ratio(metrics.get(OUTSIDE, 0))
        if args.stop_token != "none":
            self.health.check_lengths(rollout, args.response_length, ranks)
        self.health.check_tools(rollout, ranks)
        if args.value_bounds is not None:
            self.health.check_bounds(real_returns[rollout.value_mask & rollout.scored], args.value_bounds, ranks)
        if ranks.index == 0:
            self.health.check_scores(None if has_signal or episodes == 1 else metrics.get("objective/scores"))
            # Where nothing can be foreseen, a solved head falls back to the mean, and that is no fault.
            self.health.check_critic(None if is_solved else metrics.get(SKILL))
        return metrics
