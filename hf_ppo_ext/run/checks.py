"""Early refusals of a run's parts that do not fit together."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from transformers import DataCollatorWithPadding

from ..config import PPOConfig
from ..data.datasets import count_rows, is_stream, rows_to_check
from ..data.prompts import PromptEncoder
from ..modeling.adapter import adapter_for
from ..modeling.parts import Model
from ..rollout.tools.toolbox import EMPTY_PROMPT, Toolbox
from ..types import Row


def check_wiring(args: PPOConfig, has_reward: bool, rollout_func: Any, train_dataset: Any, eval_dataset: Any) -> None:
    if not has_reward and (args.eval_strategy != "no" or args.eval_on_start):
        raise ValueError("Evaluation needs a reward_model or reward_funcs to score with.")
    if args.final_value_episodes and not has_reward:
        raise ValueError("final_value_episodes needs a reward_model or reward_funcs.")
    if args.eval_on_start and eval_dataset is None:
        raise ValueError("eval_on_start needs an eval_dataset.")
    if args.importance_weight_cap and not (rollout_func or args.has_outside_engine):
        raise ValueError(
            "importance_weight_cap corrects for an outside sampler. Remove it, or use an engine or a rollout_func."
        )
    if args.generate_completions_strategy in ("steps", "epoch") and train_dataset is None and eval_dataset is None:
        raise ValueError("Sampled completions need prompts. Pass an eval_dataset.")
    if args.kl_target is not None and args.kl_horizon <= args.batch_sizes()["batch_size"] / 5:
        raise ValueError("kl_horizon counts episodes, and one rollout would take kl_coef below 0. Raise it.")


def check_tools(toolbox: Toolbox, collator: Any, policy: Model, rollout_func: Any, args: PPOConfig) -> None:
    if not toolbox.is_empty and rollout_func is not None:
        raise ValueError("A rollout_func plays its own episodes. Remove it, or `tools` and environment_factory.")
    if not toolbox.is_empty and collator is not None and type(collator) is not DataCollatorWithPadding:
        raise ValueError("With tools or an environment, the trainer tokenizes the prompts. Remove data_collator.")
    if toolbox.template is None:
        for name in ("max_tool_calling_iterations", "tool_timeout", "tools_in_threads"):
            if getattr(args, name) != getattr(PPOConfig, name):
                raise ValueError(f"{name} acts only on tools. Pass `tools` or an environment with some, or remove it.")
    elif args.stop_token == "none":
        raise ValueError("A turn must end for its tool calls to run. Remove stop_token='none'.")
    elif adapter_for(policy).has_encoder:
        raise ValueError("An encoder-decoder cannot take turns with tools. Use a decoder-only model.")


def training_rows(dataset: Any, toolbox: Toolbox, args: PPOConfig) -> Any:
    """Return `dataset`, or without one a rollout's worth of empty prompts for an environment to fill."""
    if dataset is not None or toolbox.pool is None:
        return dataset
    if None not in toolbox.pool.factories:
        raise ValueError("A dict of environments needs a train_dataset with an `environment` column.")
    if args.max_steps < 0 and args.total_episodes is None:
        raise ValueError("An environment without a train_dataset has no epochs. Set max_steps or total_episodes.")
    return [{"prompt": EMPTY_PROMPT}] * (args.batch_sizes()["batch_size"] // args.num_generations)


def check_rows(encoder: PromptEncoder, toolbox: Toolbox, rows: Sequence[Row], dataset: str) -> None:
    """Raise if a row cannot be a prompt. Nothing is sampled."""
    encoder.encode(rows if toolbox.is_empty else toolbox.with_schemas(rows, dataset), dataset)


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
        check_rows(encoder, toolbox, rows_to_check(dataset), name)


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
