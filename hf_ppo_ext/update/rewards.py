"""From a rollout's scores to the reward at each token."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from ..algorithm.advantages import at_last_token, cost_of_unplayed_turns, move_to_unmasked
from ..algorithm.statistics import whiten
from ..distributed.ranks import Ranks
from ..types import Hooks, Rollout, RolloutEvaluation, Scores
from .old_outputs import check_per_token
from .statistics import RunStatistics


def token_rewards(
    rollout: Rollout, scores: Scores, old: RolloutEvaluation, statistics: RunStatistics, hooks: Hooks
) -> Tensor:
    """Return the `[episodes, tokens]` rewards that advantages are estimated from. Adds the scores to `statistics`."""
    args, ranks = statistics.args, statistics.ranks
    scores = _charge_interruptions(rollout, scores, ranks)
    statistics.add_scores(rollout, scores)
    rewards = hooks.compute_rewards(rollout, statistics.scaled(scores), old)
    check_per_token({"compute_rewards": rewards}, rollout, ranks)
    if args.whiten_rewards:
        counted = rollout.value_mask & rollout.trained  # the critic also learns from the others, on the same scale
        rewards = whiten(rewards, rollout.value_mask, keep_mean=True, total=ranks.sum, counted=counted)
    return rewards + at_last_token(args.gamma * old.last_values, rollout.policy_mask)


def _charge_interruptions(rollout: Rollout, scores: Scores, ranks: Ranks) -> Scores:
    """Add `cost_of_unplayed_turns` to the final scores, or a policy could ramble to avoid turns that cost it."""
    transcripts = {row: each.transcript for row, each in enumerate(rollout.episodes) if each.transcript}
    if not ranks.max(any(each.is_interrupted for each in transcripts.values())):
        return scores
    mask = rollout.policy_mask
    turn_of_token = ((mask & ~functional.pad(mask, (1, -1))).cumsum(dim=1) - 1).clamp(min=0)
    by_turn = rollout.zeros().scatter_add(1, turn_of_token, move_to_unmasked(scores.per_token, mask))
    own = [  # a turn whose `step` timed out has not been paid for
        (by_turn[row, : each.turns].clone(), each.turns - (each.ending == "timeout"), each.is_interrupted)
        for row, each in transcripts.items()
    ]
    shares = ranks.gather(own)
    rewards, turns, is_interrupted = zip(*(episode for share in shares for episode in share), strict=True)
    costs = cost_of_unplayed_turns(
        pad_sequence(list(rewards), batch_first=True), torch.tensor(turns), torch.tensor(is_interrupted)
    )
    return replace(scores, final=scores.final + costs.split([len(share) for share in shares])[ranks.index])
