"""Ridge regression, with its penalty chosen by cross-validation."""

import torch
from torch import Tensor

PENALTIES = torch.logspace(1, -7, 17, dtype=torch.float64)  # as shares of the largest eigenvalue of XᵀX
HEAVY = 3  # the index of the penalty for data that cannot be cross-validated


def cross_validated_ridge(features: Tensor, targets: Tensor, groups: Tensor) -> Tensor:
    """Return `a w`, where `w` minimises `‖Xw − y‖² + λ‖w‖²`, for the λ and `a ≤ 1` that predict held-out groups best.

    With the hat matrix `H = X (XᵀX + λI)⁻¹ Xᵀ`, a held-out group's errors are `(I − H_gg)⁻¹ (y − Hy)_g`, so one
    eigendecomposition serves all groups and penalties (Hastie et al., The Elements of Statistical Learning, 7.10).

    Args:
        features: `X`, `[samples, width]`.
        targets: `y`, `[samples]`.
        groups: `[samples]`, equal for samples that are not independent. A single group gets a heavy penalty.
    """
    x, y = features.double(), targets.double()
    is_wide = len(x) < x.shape[1]
    eigenvalues, vectors = torch.linalg.eigh(x @ x.T if is_wide else x.T @ x)
    if eigenvalues[-1] <= 0:
        return x.new_zeros(x.shape[1])
    eigenvalues = eigenvalues.clamp(min=0)
    components = vectors * eigenvalues.sqrt() if is_wide else x @ vectors  # X in its principal axes
    penalties = eigenvalues[-1] * PENALTIES
    inverse = 1 / (eigenvalues + penalties[:, None])  # [penalties, components]
    residuals = y - (inverse * (y @ components)) @ components.T
    if len(groups.unique()) == 1:
        return residuals[HEAVY] @ x / penalties[HEAVY]
    predictions = y.repeat(len(penalties), 1)
    for group in groups.unique():
        own = components[rows := groups == group]
        unexplained = torch.eye(len(own)) - (own * inverse[:, None]) @ own.T
        predictions[:, rows] -= torch.linalg.solve(unexplained, residuals[:, rows, None])[..., 0]
    factors = (predictions @ y / predictions.square().sum(dim=1)).nan_to_num().clamp(0, 1)
    best = (factors[:, None] * predictions - y).square().sum(dim=1).argmin()
    return factors[best] * residuals[best] @ x / penalties[best]
