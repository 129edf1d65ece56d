"""The cost of an episode that our own limits ended. Without it, a policy could ramble to avoid costly turns."""

from dataclasses import replace

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from ..algorithm.advantages import cost_of_unplayed_turns, move_to_unmasked
from ..distributed.ranks import Ranks
from ..types import Rollout, Scores


def charge_interruptions(rollout: Rollout, scores: Scores, ranks: Ranks) -> Scores:
    """Add `cost_of_unplayed_turns` to the final scores. It compares the episodes of all processes."""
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
