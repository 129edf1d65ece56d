"""Credit assignment. Tensors are `[episodes, tokens]`, and a mask is True where a position counts."""

import torch
from torch import Tensor


def generalized_advantages(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float | Tensor) -> Tensor:
    """Estimate advantages with GAE (arXiv 1506.02438): `A[t] = δ[t] + γλ A[t']`, where `δ[t] = r[t] + γ V[t'] − V[t]`.

    `t'` is the next position that `mask` keeps, so credit crosses masked ones undiscounted. After the last, `V` and `A`
    are 0.

    Args:
        rewards: `[episodes, tokens]`, with the KL penalty already subtracted.
        values: `[episodes, tokens]`, the critic's.
        mask: True at the positions that have a value.
        gamma: The discount factor.
        lam: λ, one number or `[episodes]`.

    Returns:
        `[episodes, tokens]` advantages, 0 where masked.
    """
    values_from_here = _accumulate_backwards(torch.where(mask, values, 0), (~mask).to(values.dtype))
    next_values = torch.zeros_like(values)
    next_values[:, :-1] = values_from_here[:, 1:]
    deltas = torch.where(mask, rewards + gamma * next_values - values, 0)
    decay = torch.as_tensor(gamma * lam, dtype=deltas.dtype, device=deltas.device).reshape(-1, 1)
    return torch.where(mask, _accumulate_backwards(deltas, torch.where(mask, decay, 1)), 0)


def discounted_returns(rewards: Tensor, mask: Tensor, gamma: float) -> Tensor:
    """Return the Monte Carlo return at each position, `R[t] = r[t] + γ R[t']`. It uses no value estimates."""
    return generalized_advantages(rewards, torch.zeros_like(rewards), mask, gamma, 1.0)


def _accumulate_backwards(terms: Tensor, factors: Tensor) -> Tensor:
    """Solve `x[t] = terms[t] + factors[t] × x[t + 1]` with a parallel scan, in log₂(tokens) rounds."""
    sums, factors, reach = terms.clone(), factors.clone(), 1
    while reach < terms.shape[1]:
        sums[:, :-reach] += factors[:, :-reach] * sums[:, reach:]
        factors[:, :-reach] = factors[:, :-reach] * factors[:, reach:]
        reach *= 2
    return sums


def length_adaptive_lambda(lengths: Tensor, alpha: float) -> Tensor:
    """Return `λ = max(0, 1 − 1 / (α × length))` for each episode, as in VAPO (arXiv 2504.05118)."""
    return (1 - 1 / (alpha * lengths)).clamp(min=0)


def move_to_unmasked(rewards: Tensor, mask: Tensor) -> Tensor:
    """Move each reward on a masked position to the unmasked one before it, or else to the first unmasked one."""
    latest_kept = torch.where(mask, torch.arange(mask.shape[1], device=mask.device), -1).cummax(dim=1).values
    first_kept = mask.int().argmax(dim=1, keepdim=True)
    return torch.zeros_like(rewards).scatter_add(1, torch.maximum(latest_kept, first_kept), rewards)


def at_last_token(scores: Tensor, mask: Tensor) -> Tensor:
    """Turn `[episodes]` scores into per-token rewards: the score at the last unmasked position, and 0 elsewhere."""
    is_last = mask & (mask.cumsum(dim=1) == mask.sum(dim=1, keepdim=True))
    return torch.where(is_last, scores[:, None], 0)


def cost_of_unplayed_turns(turn_rewards: Tensor, turns: Tensor, is_interrupted: Tensor) -> Tensor:
    """Return what to add to each interrupted episode's reward, so that being interrupted is never an advantage.

    An episode that was interrupted after `k` turns gets the worst rest that any other episode had: the rewards of a
    longer episode after its turn `k`, or the last reward of an episode that ended by itself. It never gets more than 0.

    Args:
        turn_rewards: `[episodes, turns]`, padded with 0.
        turns: `[episodes]`, how many turns were played.
        is_interrupted: `[episodes]`, True where more turns were due.
    """
    rest = turn_rewards.flip(1).cumsum(dim=1).flip(1)
    last_rewards = turn_rewards[~is_interrupted].gather(1, turns[~is_interrupted, None] - 1)[:, 0]
    worst_end = min([0.0, *last_rewards.tolist()])
    costs = turn_rewards.new_zeros(len(turns))
    for played in turns[is_interrupted].unique().flip(0).tolist():  # the longest first, since their costs count too
        longer = turns > played
        worst_rest = (rest[longer, played] + costs[longer]).min().item() if longer.any() else 0.0
        costs[is_interrupted & (turns == played)] = min(worst_end, worst_rest)
    return costs
