"""Up-front checks that the parts of a run fit together."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from transformers import DataCollatorWithPadding

from ..config import PPOConfig
from ..data.datasets import count_rows, is_stream, rows_to_check, unchecked_image_cells
from ..data.parts import as_images, image_cells
from ..data.prompts import PromptEncoder
from ..modeling.adapter import adapter_for
from ..modeling.parts import Model
from ..rewards.models import RewardModel
from ..rollout.worlds import EMPTY_PROMPT, World
from ..types import Row
from ..utils.pictures import open_picture
from ..utils.rows import place_of


def check_wiring(args: PPOConfig, train_dataset: Any, eval_dataset: Any) -> None:
    """Raise if a setting needs a dataset that the trainer was not given."""
    if args.eval_on_start and eval_dataset is None:
        raise ValueError("eval_on_start needs an eval_dataset.")
    if args.generate_completions_strategy in ("steps", "epoch") and train_dataset is None and eval_dataset is None:
        raise ValueError("Sampled completions need prompts. Pass an eval_dataset.")


# The settings that act only with tools or a gym, and what each needs
WORLD_SETTINGS = {
    **dict.fromkeys(("max_tool_calling_iterations", "tools_in_threads"), "`tools`, or an environment with some"),
    "tool_timeout": "`tools`, an environment with some, or a gym_factory",
    **dict.fromkeys(("max_turns", "max_turn_length"), "a gym_factory"),
}


def check_world(world: World, collator: Any, policy: Model, rollout_func: Any) -> None:
    if world.takes_turns or world.pool is not None:
        if rollout_func is not None:
            raise ValueError("A rollout_func plays its own episodes. Remove it, or the tools and the environment.")
        if collator is not None and type(collator) is not DataCollatorWithPadding:
            raise ValueError("With tools or an environment, the trainer tokenizes the prompts. Remove data_collator.")
    if world.takes_turns and adapter_for(policy).has_encoder:
        raise ValueError("An encoder-decoder cannot take turns. Use a decoder-only model.")


def check_settings_have_parts(args: PPOConfig, world: World, has_reward: bool, has_rollout_func: bool) -> None:
    """Raise if a setting has nothing to act on in this run. This is checked again whenever a setting changes."""
    if not has_reward and (args.eval_strategy != "no" or args.eval_on_start):
        raise ValueError("Evaluation needs a reward_model or reward_funcs to score with.")
    if args.final_value_episodes and not has_reward:
        raise ValueError("final_value_episodes needs a reward_model or reward_funcs.")
    if args.importance_weight_cap and not (has_rollout_func or args.has_outside_engine or args.max_staleness):
        raise ValueError(
            "importance_weight_cap corrects for a sampler that differs from the policy. Remove it, or use an engine, "
            "a rollout_func or max_staleness=1."
        )
    if args.kl_target is not None and args.kl_horizon <= args.batch_sizes()["batch_size"] / 5:
        raise ValueError("kl_horizon counts episodes, and one rollout would take kl_coef below 0. Raise it.")
    for name, need in WORLD_SETTINGS.items():
        if name not in world.settings and getattr(args, name) != getattr(PPOConfig, name):
            raise ValueError(f"{name} acts only with {need}. Pass that, or remove it.")
    if world.takes_turns and args.stop_token == "none":
        raise ValueError("A turn must end for it to be answered. Remove stop_token='none'.")


def training_rows(dataset: Any, world: World, args: PPOConfig, trains: bool) -> Any:
    """Return `dataset`, or without one a rollout's worth of empty prompts for an environment to fill."""
    if dataset is not None or world.pool is None:
        return dataset
    if None not in world.pool.factories:
        raise ValueError("A dict of environments needs a train_dataset with an `environment` column.")
    if trains and args.max_steps < 0 and args.total_episodes is None:
        raise ValueError("An environment without a train_dataset has no epochs. Set max_steps or total_episodes.")
    return [{"prompt": EMPTY_PROMPT}] * (args.batch_sizes()["batch_size"] // args.num_generations)


def check_rows(
    encoder: PromptEncoder, world: World, judges: Sequence[RewardModel], rows: Sequence[Row], dataset: str
) -> None:
    """Raise if a row cannot be a prompt, for the policy or for a reward model. Nothing is sampled."""
    prompts = encoder.with_images(tower=None).encode(world.shown_rows(rows, dataset), dataset)
    by_roles = {tuple(m.get("role") for m in each.content): each for each in prompts if isinstance(each.content, list)}
    for judge, prompt in itertools.product(judges, by_roles.values()):
        judge.check(prompt)


def check_datasets(
    check: Callable[[Sequence[Row], str], None], train_dataset: Any, eval_dataset: Any, args: PPOConfig
) -> None:
    """Refuse datasets of the wrong kind, and `check` some rows of each."""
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
        for rows in rows_to_check(dataset):
            check(rows, name)
        for index, row in unchecked_image_cells(dataset):
            for source in itertools.chain(*map(as_images, image_cells(row).values())):
                open_picture(source, f"The prompt in {place_of(index, row, name)}", only_header=True)
