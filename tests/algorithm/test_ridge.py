"""The held-out ridge regression, against refitting without each fold."""

import pytest
import torch

from hf_ppo_ext.algorithm.ridge import LEAST_SPREAD, PENALTIES, Samples, fit_held_out


@pytest.mark.parametrize(("rows", "width"), [(40, 3), (20, 15)])
def test_each_folds_values_are_those_of_a_fit_that_never_saw_it(rows, width):
    torch.manual_seed(rows)
    states, prompts = torch.randn(2, rows, width).double() * torch.rand(width).add(0.5) + 3
    blocks = (torch.arange(rows) >= rows // 2).long()
    targets = states[:, 0] - prompts[:, 1] + 0.3 * torch.randn(rows) + 10 * blocks
    weights, folds = torch.rand(rows).double() + 0.2, torch.where(blocks == 1, torch.arange(rows) % 4, -1)
    fit = fit_held_out(Samples(states, prompts, targets, weights, blocks), folds, 4, torch.zeros(len(PENALTIES)))

    # The same model with explicit columns for the blocks' means, solved by the normal equations
    means = torch.stack([weights[blocks == b] @ states[blocks == b] / weights[blocks == b].sum() for b in (0, 1)])
    variances = weights @ (states - means[blocks]).square() / weights.sum() + (LEAST_SPREAD * means[1]).square()
    design = torch.cat([states, prompts, torch.eye(2)[blocks]], dim=1)

    def solve(kept, penalty):
        penalties = torch.cat([(penalty * width * variances).repeat(2), torch.zeros(2)])
        weighted = design[kept].T * weights[kept]
        return torch.linalg.solve(weighted @ design[kept] + penalties.diag(), weighted @ targets[kept])

    def error(penalty):
        held_out = [(design @ solve(folds != fold, penalty) - targets).square()[folds == fold] for fold in range(4)]
        return sum(weights[folds == fold] @ squares for fold, squares in enumerate(held_out))

    errors = torch.stack([error(penalty) for penalty in PENALTIES])
    torch.testing.assert_close(fit.errors, errors / errors[0], rtol=1e-5, atol=0)
    assert 0 < errors.argmin() < len(PENALTIES)
    for fold in range(4):
        expected = solve(folds != fold, PENALTIES[errors.argmin()])
        torch.testing.assert_close(fit.slopes[fold], expected[:-2], rtol=1e-5, atol=1e-7)
        assert fit.intercepts[fold].item() == pytest.approx(expected[-1].item(), abs=1e-5)
