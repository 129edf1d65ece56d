"""Ridge regression of returns on hidden states, with predictions that never use an episode's own return.

The model is `value = mean + u · state + v · prompt's state`. Samples come in blocks, one for each rollout, and
each block has its own mean. So earlier rollouts tell which states are better than others, but not the overall level.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# With standardised states, and a weight of 1 for an episode. The heaviest penalty leaves little but the mean.
PENALTIES = torch.logspace(3, -3, 9, dtype=torch.float64)
MAX_HEAD_PENALTY = 0.1  # the head imitates fitted values, which have little noise left
LEAST_SPREAD = 1e-2  # as a share of a feature's size. A smaller spread may be rounding, and is not scaled up.


class Samples(NamedTuple):
    """The positions that a regression learns from, one in each row.

    Attributes:
        states: `[rows, width]`, the hidden state at each position.
        prompts: `[rows, width]`, the hidden state after the prompt of that position's episode.
        targets: The return from each position on.
        weights: How much each row counts.
        blocks: The number of each row's block. The newest block has the highest number.
    """

    states: Tensor
    prompts: Tensor
    targets: Tensor
    weights: Tensor
    blocks: Tensor

    def select(self, rows: Tensor) -> "Samples":
        return Samples(*(column[rows] for column in self))

    def join(self, other: "Samples") -> "Samples":
        return Samples(*(torch.cat(pair) for pair in zip(self, other, strict=True)))


class RidgeFit(NamedTuple):
    """The result of `fit_held_out`.

    Attributes:
        slopes: `[folds, 2 × width]`. Row `k` is `u` and `v` from a fit that has not seen the fold `k`.
        intercepts: `[folds]`, the constant of each of those fits.
        head: `[width]`, the weights of a linear head that reads only the state, fitted to all folds.
        offset: The constant of that head.
        unit: `[width]`, weights whose product with the states is 1 on average, and varies as little as possible.
        mean: The mean target of the newest block.
        errors: For each penalty, its relative held-out error, with the earlier errors added.
        spread: The standard deviation of the targets around their blocks' means.
    """

    slopes: Tensor
    intercepts: Tensor
    head: Tensor
    offset: float
    unit: Tensor
    mean: float
    errors: Tensor
    spread: float

    def without_offset(self) -> "RidgeFit":
        """Move the head's constant into its weights. Hidden states have a nearly constant part, which can carry it."""
        return self._replace(head=self.head + self.offset * self.unit, offset=0.0) if self.unit.any() else self

    def held_out_values(self, states: Tensor, fold: int) -> Tensor:
        """Return the values of an episode of `fold`. The first of its `[positions, width]` states is the prompt's."""
        on_state, on_prompt = self.slopes[fold].chunk(2)
        states = states.double()
        return (states @ on_state + states[0] @ on_prompt + self.intercepts[fold]).float()


def fit_held_out(samples: Samples, folds: Tensor, count: int, earlier_errors: Tensor) -> RidgeFit:
    """Fit a ridge regression without each fold in turn, at the penalty that predicts held-out folds best.

    With the hat matrix `H = X (XᵀX + λI)⁻¹ Xᵀ`, a held-out fold's errors are `(I − H_ff)⁻¹ (y − Hy)_f`. So one
    eigendecomposition serves all folds and penalties (Hastie et al., The Elements of Statistical Learning, 7.10).

    Args:
        samples: The rows of this rollout and of earlier ones.
        folds: `[rows]`, the fold of each row of this rollout, and −1 for earlier rows, which are never held out.
        count: The number of folds.
        earlier_errors: The `errors` of earlier fits, as much as they still count. They steady the choice of penalty.
    """
    width, weights = samples.states.shape[1], samples.weights.double()
    raw = torch.cat([samples.states, samples.prompts, samples.targets[:, None]], dim=1).double()
    blocks = samples.blocks.unique(return_inverse=True)[1]
    totals = weights.new_zeros(int(blocks.max()) + 1).index_add_(0, blocks, weights)
    means = raw.new_zeros(len(totals), raw.shape[1]).index_add_(0, blocks, raw * weights[:, None]) / totals[:, None]
    centred = (raw - means[blocks]) * weights.sqrt()[:, None]
    variances = centred.square().sum(dim=0) / weights.sum()
    floor = (LEAST_SPREAD * means[-1, :width]).square() + 1e-12
    scale = ((variances[:width] + floor) * width).sqrt().repeat(2)
    x, y = centred[:, :-1] / scale, centred[:, -1]
    # The newest block's mean is one more regressor. It has no penalty, and is orthogonal to all others.
    level = (blocks == len(totals) - 1) * (weights / totals[-1]).sqrt()

    components, eigenvalues = _principal_components(x)
    inverses = 1 / (eigenvalues + PENALTIES[:, None])  # [penalties, components]
    residuals = y - (inverses * (y @ components)) @ components.T
    held_out_errors = residuals.new_zeros(count, *residuals.shape)
    has_mean = torch.ones(count, dtype=torch.bool)  # False for a fold that is all of its block
    for fold in folds[folds >= 0].unique().tolist():
        own, own_level = components[rows := folds == fold], level[rows]
        has_mean[fold] = bool(level[~rows].any())
        if has_mean[fold]:
            unexplained = torch.eye(len(own)) - (own * inverses[:, None]) @ own.T - own_level.outer(own_level)
            held_out_errors[fold][:, rows] = torch.linalg.solve(unexplained, residuals[:, rows, None])[..., 0]
    squares = held_out_errors.square().sum(dim=(0, 2))
    errors = earlier_errors + (squares / squares[0] if squares[0] > 0 else 0)
    best = int(errors.argmin())

    # A fit without a fold equals a fit in which that fold's targets are replaced by their held-out predictions.
    targets = y - held_out_errors[:, best]
    slopes = (targets - (inverses[best] * (targets @ components)) @ components.T) @ x / PENALTIES[best] / scale
    intercepts = means[-1, -1] - held_out_errors[:, best] @ level / totals[-1].sqrt() - slopes @ means[-1, :-1]
    head = _ridge(x[:, :width], y - residuals[best], min(float(PENALTIES[best]), MAX_HEAD_PENALTY)) / scale[:width]
    mean, offset = float(means[-1, -1]), float(means[-1, -1] - head @ means[-1, :width])
    unit = _unit(x[:, :width], means[-1, :width] / scale[:width], float(weights.sum()) / width) / scale[:width]
    held_out = slopes * has_mean[:, None], intercepts * has_mean
    return RidgeFit(*held_out, head, offset, unit, mean, errors, float(variances[-1].sqrt()))


def _unit(x: Tensor, mean: Tensor, penalty: float) -> Tensor:
    """Return the `w` with `mean · w = 1` that minimises `‖Xw‖² + penalty × ‖w‖²`, or zeros if `mean` is 0."""
    direction = mean - _ridge(x, x @ mean, penalty)  # a multiple of (XᵀX + λI)⁻¹ mean
    return (direction / (direction @ mean)).nan_to_num()


def _principal_components(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x` in its principal axes, and the eigenvalues of `XᵀX`. The smaller of the two products is decomposed."""
    is_wide = len(x) < x.shape[1]
    eigenvalues, vectors = torch.linalg.eigh(x @ x.T if is_wide else x.T @ x)
    eigenvalues = eigenvalues.clamp(min=0)
    return vectors * eigenvalues.sqrt() if is_wide else x @ vectors, eigenvalues


def _ridge(x: Tensor, y: Tensor, penalty: float) -> Tensor:
    """Return the `w` that minimises `‖Xw − y‖² + penalty × ‖w‖²`."""
    if len(x) < x.shape[1]:
        return torch.linalg.solve(x @ x.T + penalty * torch.eye(len(x)), y) @ x
    return torch.linalg.solve(x.T @ x + penalty * torch.eye(x.shape[1]), y @ x)
