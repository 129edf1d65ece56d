"""Statistics over values that may be spread across processes."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Total = Callable[[Tensor], Tensor]  # sums a tensor over all processes
WHITENING_EPSILON = 1e-8
ROUNDING = 1e-6


def local(tensor: Tensor) -> Tensor:
    return tensor


class Moments(NamedTuple):
    """The count, mean and summed squared deviations of some numbers."""

    size: float = 0.0
    mean: float = 0.0
    squared_deviations: float = 0.0

    @classmethod
    def of(cls, values: Tensor, total: Total = local) -> "Moments":
        values = values.double()
        size, summed = total(torch.stack([values.new_tensor(values.numel()), values.sum()])).tolist()
        mean = summed / max(size, 1)
        return cls(size, mean, total((values - mean).square().sum()).item())

    @property
    def variance(self) -> float:
        """The unbiased variance, or 0 for fewer than two values."""
        return self.squared_deviations / max(self.size - 1, 1)

    @property
    def is_constant(self) -> bool:
        """Whether the values differ by no more than rounding in fp32 would make them."""
        return self.variance <= (ROUNDING * self.mean) ** 2

    def merge(self, other: "Moments") -> "Moments":
        size, gap = self.size + other.size, other.mean - self.mean
        if not size:
            return self
        between = gap**2 * self.size * other.size / size
        return Moments(
            size, self.mean + gap * other.size / size, self.squared_deviations + other.squared_deviations + between
        )


def whiten(
    values: Tensor, mask: Tensor, *, keep_mean: bool = False, total: Total = local, counted: Tensor | None = None
) -> Tensor:
    """Return `(x − mean) / sqrt(variance + 1e-8)` at the entries that `mask` keeps, and 0 elsewhere.

    The mean and variance are computed over `counted`, or by default over `mask`. If that is empty, nothing is whitened.
    """
    moments = Moments.of(values[mask if counted is None else counted], total)
    if not moments.size:
        return torch.where(mask, values, 0)
    whitened = (values - moments.mean) * (moments.variance + WHITENING_EPSILON) ** -0.5
    return torch.where(mask, whitened + moments.mean if keep_mean else whitened, 0)


def explained_variance(predictions: Tensor, targets: Tensor, total: Total = local) -> float | None:
    """Return `1 − Var(targets − predictions) / Var(targets)`, or None where the targets are constant."""
    moments = Moments.of(targets, total)
    return None if moments.is_constant else 1 - Moments.of(targets - predictions, total).variance / moments.variance


def correlation(first: Tensor, second: Tensor, total: Total = local) -> float | None:
    """Return Pearson's r, or None where either side is constant."""
    a, b = Moments.of(first, total), Moments.of(second, total)
    if a.is_constant or b.is_constant:
        return None
    covariance = total(((first.double() - a.mean) * (second.double() - b.mean)).sum()).item()
    return covariance / (a.squared_deviations * b.squared_deviations) ** 0.5


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """Estimate the chance that one of `k` responses passes (arXiv 2107.03374): `1 − C(n − c, k) / C(n, k)`."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)
