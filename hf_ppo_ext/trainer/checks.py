"""Early refusals of trainer arguments that do not fit together."""

import copy
import warnings
from collections.abc import Collection, Mapping
from dataclasses import fields
from types import SimpleNamespace
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import DataCollatorWithPadding, Trainer

from ..config import PPOConfig
from ..config_checks import check_ranges, refuse_old_keywords
from ..modeling.adapter import adapter_for
from ..modeling.parts import Model, has_trainable_weights
from ..models.wrapper import PolicyAndValueWrapper
from ..rollout.datasets import count_rows, is_stream, rows_to_check
from ..rollout.engine import Filters
from ..rollout.prompts import PromptEncoder
from ..rollout.toolbox import Toolbox


def refuse_keywords(args: Any, keywords: Mapping[str, Any]) -> None:
    refuse_old_keywords("PPOTrainer", keywords)
    if keywords:
        raise TypeError(f"PPOTrainer got unexpected keywords: {', '.join(sorted(keywords))}.")
    if not isinstance(args, PPOConfig):
        kind = f"{type(args).__module__}.{type(args).__name__}"
        raise TypeError(f"The first parameter, `args`, must be an hf_ppo_ext.PPOConfig, but is a {kind}.")


def warn_of_unused_overrides(trainer_class: type) -> None:
    for name in ("compute_loss", "prediction_step"):
        if getattr(trainer_class, name) is not getattr(Trainer, name):
            warnings.warn(
                f"{trainer_class.__name__}.{name} is never called, since PPO has no labels. Override compute_rewards, "
                "compute_advantages, compute_policy_loss or compute_value_loss instead.",
                stacklevel=3,
            )


def check_wiring(args: PPOConfig, has_reward: bool, rollout_func: Any, train_dataset: Any, eval_dataset: Any) -> None:
    if not has_reward and (args.eval_strategy != "no" or args.eval_on_start):
        raise ValueError("Evaluation needs a reward_model or reward_funcs to score with.")
    if args.final_value_episodes and not has_reward:
        raise ValueError("final_value_episodes needs a reward_model or reward_funcs.")
    if args.eval_on_start and eval_dataset is None:
        raise ValueError("eval_on_start needs an eval_dataset.")
    if args.importance_weight_cap and not (rollout_func or args._has_outside_engine):
        raise ValueError(
            "importance_weight_cap corrects for an outside sampler. Remove it, or use an engine or a rollout_func."
        )
    if args.generate_completions_strategy in ("steps", "epoch") and train_dataset is None and eval_dataset is None:
        raise ValueError("Sampled completions need prompts. Pass an eval_dataset.")
    if args.kl_target is not None and args.kl_horizon <= args._batch_sizes()["batch_size"] / 5:
        raise ValueError("kl_horizon counts episodes, and one rollout would take kl_coef below 0. Raise it.")


def check_tools(toolbox: Toolbox, encoder: PromptEncoder, policy: Model, rollout_func: Any, args: PPOConfig) -> None:
    if not toolbox.is_empty and rollout_func is not None:
        raise ValueError("A rollout_func plays its own episodes. Remove it, or `tools` and environment_factory.")
    if not toolbox.is_empty and encoder.collator is not None and type(encoder.collator) is not DataCollatorWithPadding:
        raise ValueError("With tools or an environment, the trainer tokenizes the prompts. Remove data_collator.")
    if toolbox.template is None:
        for name in ("max_tool_calling_iterations", "tool_timeout", "tools_in_threads"):
            if getattr(args, name) != getattr(PPOConfig, name):
                raise ValueError(f"{name} acts only on tools. Pass `tools` or an environment with some, or remove it.")
    elif args.stop_token == "none":
        raise ValueError("A turn must end for its tool calls to run. Remove stop_token='none'.")
    elif adapter_for(policy).has_encoder:
        raise ValueError("An encoder-decoder cannot take turns with tools. Use a decoder-only model.")


def check_datasets(
    encoder: PromptEncoder, toolbox: Toolbox, train_dataset: Any, eval_dataset: Any, args: PPOConfig
) -> None:
    if isinstance(train_dataset, str | Mapping):
        raise TypeError("train_dataset must be one dataset of rows, such as load_dataset(name, split='train').")
    if train_dataset is not None and is_stream(train_dataset) and args.dataloader_num_workers:
        raise ValueError("Workers would reorder or repeat a stream's prompts. Set dataloader_num_workers=0.")
    held_out = eval_dataset if isinstance(eval_dataset, dict) else {"": eval_dataset}
    named = {f"eval_dataset[{name!r}]" if name else "eval_dataset": dataset for name, dataset in held_out.items()}
    for name, dataset in {"train_dataset": train_dataset, **named}.items():
        if dataset is None:
            continue
        if count_rows(dataset) == 0:
            raise ValueError(f"{name} has no rows.")
        encoder.encode(toolbox.advertised(rows_to_check(dataset), name), name)


def check_optimizer(optimizer: Any, networks: PolicyAndValueWrapper, args: PPOConfig) -> None:
    if optimizer is None:
        return
    if args.deepspeed_plugin is not None:
        raise ValueError("DeepSpeed builds the optimizer itself. Remove `optimizers`, and set `optim`.")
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
    if args.num_generations > 1:
        raise ValueError("num_generations repeats the prompts of train(). Remove it, and repeat your queries yourself.")


def check_generation_keywords(
    keywords: Mapping[str, Any], max_new_tokens: int | None, args: PPOConfig, stop_ids: Collection[int]
) -> dict[str, Any]:
    """Return the filters among `keywords`. The rest may only spell out our own sampling, as old scripts do."""
    filters = {name: value for name, value in keywords.items() if name in Filters._fields}
    check_ranges(SimpleNamespace(**filters))
    if max_new_tokens is not None and max_new_tokens < 1:
        raise ValueError(f"max_new_tokens must be at least 1, but is {max_new_tokens}.")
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


def refuse_spent_schedule(scheduler: Any) -> None:
    """Raise if a user's schedule has brought the learning rate to 0, and keeps it there."""
    if not isinstance(scheduler, LambdaLR) or not scheduler.last_epoch:
        return
    before, *ahead = ([shape(scheduler.last_epoch + shift) for shape in scheduler.lr_lambdas] for shift in (-1, 0, 1))
    if any(before) and not any(map(any, ahead)):
        raise ValueError(
            f"Your scheduler ended after {scheduler.last_epoch} updates, so the learning rate is 0. "
            "Give it more steps, or assign a new one to trainer.lr_scheduler."
        )


class FixedSettings:
    """Remembers the settings that shape what the trainer builds. A callback or a script may change all the others."""

    NAMES = (
        *("reward_label", "reward_padding_side", "router_aux_loss_coef", "keep_model_dtype", "num_generations"),
        *("model_adapter_name", "ref_adapter_name", "use_vllm", "use_transformers_continuous_batching"),
        *("transformers_continuous_batching_config", "local_rollout_sampling_batch_size"),
        *(
            field.name
            for field in fields(PPOConfig)
            if field.name.startswith("vllm_") and "importance" not in field.name
        ),
    )

    def __init__(self, args: PPOConfig) -> None:
        self.values = {name: copy.deepcopy(getattr(args, name)) for name in self.NAMES}

    def check(self, args: PPOConfig) -> None:
        if changed := [name for name, value in self.values.items() if getattr(args, name) != value]:
            raise ValueError(f"{changed[0]} cannot change once the trainer is built. Build a new PPOTrainer with it.")
