"""Estimators of KL(policy ‖ reference) from sampled tokens, and the controller of their coefficient."""

from torch import Tensor

KL_ESTIMATORS = ("k1", "k2", "k3")
MAX_CONTROL_ERROR = 0.2  # from Ziegler et al. 2019
MAX_LOG_RATIO = 20.0  # so that a ratio, and the square of its gradient, stay within fp32


def estimate_kl(logprobs: Tensor, ref_logprobs: Tensor, estimator: str) -> Tensor:
    """Estimate the KL per token, as in Schulman's "Approximating KL Divergence" (2020).

    With `d = ref − policy`, k1 is `−d`, k2 is `d² / 2` and k3 is `exp(d) − 1 − d`.
    """
    assert estimator in KL_ESTIMATORS
    gap = ref_logprobs - logprobs
    if estimator == "k1":
        return -gap
    if estimator == "k2":
        return gap.square() / 2
    gap = gap.clamp(max=MAX_LOG_RATIO)
    return gap.expm1() - gap


def adapt_kl_coef(coef: float, kl: float, target: float, episodes: int, horizon: float) -> float:
    """Return `coef × (1 + clip(kl / target − 1, ±0.2) × episodes / horizon)`, as in arXiv 1909.08593."""
    if episodes * MAX_CONTROL_ERROR >= horizon:  # the coefficient could fall below 0
        raise ValueError(f"The KL horizon {horizon} is too short for {episodes} episodes. Raise it.")
    error = min(max(kl / target - 1, -MAX_CONTROL_ERROR), MAX_CONTROL_ERROR)
    return coef * (1 + error * episodes / horizon)
