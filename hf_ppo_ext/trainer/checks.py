"""Up-front checks of the arguments of the trainer and of its methods."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

from transformers import Trainer

from ..backends import refuse_users_optimizer
from ..config import PPOConfig
from ..config.advice import CLASSIC_ADVICE, FROM_GRPO_ADVICE, refuse_old_keywords
from ..config.bounds import COUNT, check_bounds
from ..modeling.parts import has_trainable_weights
from ..sampling.engine import Filters
from ..wrappers.wrapper import PolicyAndValueWrapper

RENAMED_SINCE_TRL_0_12 = {
    "config": "args",
    "tokenizer": "processing_class",
    "policy": "model",
    "ref_policy": "ref_model",
}
SCHEDULES = ("logging", "eval", "save", "generate_completions")


def take_older_names(keywords: dict[str, Any], **current: Any) -> list[Any]:
    """Return the values of the `current` arguments. One that came under an older name is taken out of `keywords`."""
    for old, new in RENAMED_SINCE_TRL_0_12.items():
        if (value := keywords.pop(old, None)) is not None:
            if current[new] is not None and current[new] is not value:
                raise TypeError(f"PPOTrainer got both `{new}` and its older name `{old}`. Keep `{new}`.")
            current[new] = value
    return list(current.values())


def refuse_keywords(args: Any, keywords: Mapping[str, Any]) -> None:
    refuse_old_keywords("PPOTrainer", keywords)
    if keywords:
        raise TypeError(f"PPOTrainer got unexpected keywords: {', '.join(sorted(keywords))}.")
    if not isinstance(args, PPOConfig):
        kind = f"{type(args).__module__}.{type(args).__name__}"
        advice = (
            FROM_GRPO_ADVICE if hasattr(args, "max_completion_length") else CLASSIC_ADVICE * hasattr(args, "ppo_epochs")
        )
        raise TypeError(
            f"The first parameter, `args`, must be an hf_ppo_ext.PPOConfig, but is a {kind}. {advice}".strip()
        )


def warn_of_unused_overrides(trainer_class: type) -> None:
    for name in ("compute_loss", "prediction_step"):
        if getattr(trainer_class, name) is not getattr(Trainer, name):
            warnings.warn(
                f"{trainer_class.__name__}.{name} is never called, since PPO has no labels. Override compute_rewards, "
                "compute_advantages, compute_policy_loss or compute_value_loss instead.",
                stacklevel=3,
            )


def check_optimizer(optimizer: Any, networks: PolicyAndValueWrapper, args: PPOConfig) -> None:
    if optimizer is None:
        return
    refuse_users_optimizer(args)
    if args.value_learning_rate is not None:
        raise ValueError("Set the critic's rate in a parameter group of your optimizer, not in value_learning_rate.")
    held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    trained = {
        role: any(id(weight) in held for weight in model.parameters() if weight.requires_grad)
        for role, model in (("policy", networks.policy), ("critic", networks.value_model))
        if has_trainable_weights(model)
    }
    advice = "Build the models and their adapters before the optimizer, and pass them in"
    if not any(trained.values()):
        raise ValueError(f"The optimizer holds no weight that is trained. {advice}.")
    for role in (role for role in trained if not trained[role]):
        warnings.warn(f"The optimizer holds no weight of the {role}, which will not train. {advice}.", stacklevel=1)


def check_step(args: PPOConfig, episodes: int) -> None:
    if episodes < args.num_mini_batches:
        raise ValueError(f"step() got {episodes} episodes for {args.num_mini_batches} minibatches.")
    if args.max_staleness:
        raise ValueError("max_staleness acts on the rollouts of train(). Remove it for a loop of step() calls.")
    if args.num_generations > 1:
        raise ValueError("num_generations repeats the prompts of train(). Remove it, and repeat your queries yourself.")


def check_generation_keywords(
    keywords: Mapping[str, Any], max_new_tokens: int | None, args: PPOConfig, stop_ids: Collection[int]
) -> dict[str, Any]:
    """Return `top_k`, `top_p` and `min_p` from `keywords`. Raises if another keyword would change the sampling."""
    filters = {name: value for name, value in keywords.items() if name in Filters._fields}
    check_bounds(filters, PPOConfig)
    COUNT.check("max_new_tokens", max_new_tokens)
    ours: dict[str, list[Any]] = {"do_sample": [True], "min_length": [-1, 0]}
    ours |= {"temperature": [args.temperature], "eos_token_id": [*stop_ids] if stop_ids else [None, -1]}
    if isinstance(given := keywords.get("eos_token_id"), list) and {*given} == {*stop_ids}:
        ours["eos_token_id"].append(given)
    instead = {
        "temperature": "Set `temperature` in PPOConfig",
        "eos_token_id": "Set `stop_token_id` in PPOConfig",
        "stop_strings": "Set `stop_strings` in PPOConfig",
        "batch_size": "Set `local_rollout_forward_batch_size` in PPOConfig",
        "length_sampler": "Pass `max_new_tokens`",
    }
    for name, value in keywords.items():
        if name not in (*filters, "pad_token_id") and value not in ours.get(name, ()):  # responses come without padding
            advice = instead.get(name, "Only top_k, top_p and min_p can change the sampling, so remove it")
            raise TypeError(f"generate() does not take {name}={value!r}. {advice}.")
    return filters


def check_step_loop(args: PPOConfig, has_prompts: bool) -> None:
    """Raise if the settings need what a user's loop of `step` calls does not have."""
    if args.final_value_episodes and not has_prompts:
        raise ValueError("final_value_episodes needs prompts. Pass a train_dataset.")
    for name in SCHEDULES:
        if getattr(args, f"{name}_strategy") == "epoch":
            raise ValueError(f"A loop of step() calls has no epochs. Set {name}_strategy='steps'.")
    for name in (*SCHEDULES, "warmup"):
        if args.num_total_batches is None and 0 < (getattr(args, f"{name}_steps") or 0) < 1:
            raise ValueError(f"{name}_steps is a ratio of a run of unknown length. Set max_steps.")
