"""Which of a run's weights are upcast, and what the user is told about it."""

import logging
import warnings

import torch

from ..backends import will_keep_master_weights
from ..config import PPOConfig
from ..modeling.keywords import current_keywords
from ..modeling.parts import Model, base_of, has_score_head
from ..modeling.precision import (
    MIXED_DTYPES,
    compute_in_fp32,
    half_trainable_weights,
    trains_in_half_precision,
    upcast_trainable_weights,
)

logger = logging.getLogger(__name__)

FP16_ADAM_EPSILON = 1e-4  # the usual 1e-8 is 0 in fp16, and Adam divides by it


def settle_precision(policy: Model, critic: Model, args: PPOConfig) -> None:
    """Upcast the trainable weights of both networks, unless the back end or a setting takes that over."""
    if has_score_head(critic) and isinstance(base_of(critic).score, torch.nn.Module):  # `score` may be a function
        compute_in_fp32(base_of(critic).score)
    if will_keep_master_weights(args):
        return
    keywords = args.model_init_kwargs if isinstance(args.model_init_kwargs, dict) else {}
    names_dtype = current_keywords(keywords).get("dtype") is not None
    if args.keep_model_dtype or (names_dtype and trains_in_half_precision(policy)):
        _accept_half_precision({weight.dtype for m in (policy, critic) for weight in half_trainable_weights(m)}, args)
        return
    counts = {"policy": upcast_trainable_weights(policy), "critic": upcast_trainable_weights(critic)}
    if any(counts.values()) and args.process_index == 0:
        logger.warning(
            "Upcast %s to fp32, since half precision rounds small steps away. keep_model_dtype=True turns this off.",
            " and ".join(f"{count:,} trainable weights of the {role}" for role, count in counts.items() if count),
        )


def _accept_half_precision(dtypes: set[torch.dtype], args: PPOConfig) -> None:
    if not dtypes:
        return
    remedy = "Leave out `dtype` and keep_model_dtype to train in fp32."
    if torch.float16 in dtypes and args.fp16:
        raise ValueError(f"fp16=True cannot scale the gradients of float16 weights. {remedy}")
    if torch.float16 in dtypes and args.adam_epsilon == PPOConfig.adam_epsilon:
        args.adam_epsilon = FP16_ADAM_EPSILON
        remedy = f"adam_epsilon is raised to {FP16_ADAM_EPSILON}, since the default is 0 in float16. {remedy}"
    names = " and ".join(sorted(str(dtype).removeprefix("torch.") for dtype in dtypes))
    warnings.warn(f"Weights are trained in {names}, which rounds most small steps away. {remedy}", stacklevel=1)


def mixed_dtype(args: PPOConfig) -> torch.dtype | None:
    """Return the mixed-precision dtype, or None. Frozen weights are loaded in it to save a cast at every use."""
    return MIXED_DTYPES.get(args.mixed_precision)
