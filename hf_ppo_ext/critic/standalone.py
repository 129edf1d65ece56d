"""A critic for a policy that PPO does not train."""

import json
import os
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from torch import nn
from transformers import TrainerState

from ..config import PPOConfig
from ..data.datasets import each_row, is_stream, read_row
from ..data.parts import image_cells
from ..forward.cpu import freed_memory_kept
from ..modeling.critics import CRITIC_FOLDER
from ..modeling.loading import is_hub_id, own_name
from ..rollout.worlds import EMPTY_PROMPT
from ..run.build import assemble_run
from ..run.checks import WORLD_SETTINGS
from ..run.load import load_parts
from ..saving.card_facts import CardFacts
from ..saving.folders import holds_other_model
from ..saving.git import git_state
from ..saving.hub import CRITIC_SUFFIX, HubAccess, open_critic_repo
from ..saving.origins import WeightOrigin
from ..saving.repos import Repo
from ..utils.pictures import describe
from ..utils.rows import PlacedRow, place_of
from .fitting.fitter import CriticFitter
from .fitting.settings import FitSettings

# The fields of PPOConfig that affect a fit
SETTINGS = (
    *("response_length", "temperature", "top_p", "top_k", "min_p", "stop_token", "stop_token_id", "stop_strings"),
    *("max_prompt_length", "chat_template_kwargs", "model_init_kwargs", "seed", "disable_tqdm", "use_cpu"),
    *("reward_weights", "reward_label", "missing_eos_penalty"),
    *WORLD_SETTINGS,
    *("per_device_train_batch_size", "local_rollout_forward_batch_size", "local_rollout_sampling_batch_size"),
    *("max_tokens_per_micro_batch", "bf16", "fp16", "gradient_checkpointing", "fsdp", "fsdp_config", "max_shard_size"),
    *("push_to_hub", "hub_model_id", "hub_private_repo", "hub_token", "hub_revision", "model_card_prompt"),
    *(field.name for field in fields(PPOConfig) if "vllm" in field.name and "importance" not in field.name),
)
# The arguments of PPOTrainer that affect a fit
PARTS = (
    *("processing_class", "reward_model", "reward_funcs", "reward_processing_classes", "value_model"),
    *("value_peft_config", "tools", "environment_factory", "gym_factory"),
)
SAMPLING_SETTINGS = ("temperature", "top_p", "top_k", "min_p", "missing_eos_penalty", "use_vllm")
HELD_OUT_SHARE, MAX_HELD_OUT_PROMPTS, MIN_PROMPTS = 0.1, 200, 20


class CriticJob:
    """Fits a critic, measures it, and writes it as a repo of its own. `Critic.fit` has the arguments."""

    def __init__(self, output_dir: str | os.PathLike, settings: Mapping[str, Any]) -> None:
        own = {field.name for field in fields(FitSettings)} - {"target"}
        if unknown := sorted(settings.keys() - own - {*SETTINGS}):
            raise TypeError(f"Fitting a critic has no use for {', '.join(unknown)}. See docs/fitting-critic.md.")
        self.folder, self.given = Path(output_dir), settings.keys()
        _refuse_other_model(self.folder)
        self.fitting = FitSettings(**{name: settings[name] for name in own & settings.keys()}, target="score")
        config: dict[str, Any] = {"stop_token": "eos" if settings.get("stop_token_id") is None else None}
        config |= {name: value for name, value in settings.items() if name not in own}
        self.pushes = config.pop("push_to_hub", False)  # the trainer would push the policy
        if not self.pushes and (idle := [name for name in config if name.startswith("hub_")]):
            raise ValueError(f"{idle[0]} acts only with push_to_hub=True. Set that, or remove it.")
        self.args = PPOConfig(str(output_dir), kl_coef=0.0, save_value_model=True, report_to="none", **config)

    def run(
        self, model: Any, dataset: Any, eval_dataset: Any, parts: Mapping[str, Any], name: str | None = None
    ) -> CardFacts:
        """Fit, evaluate and save the critic, and return the facts for its card. `name` is the dataset's name."""
        args = self.args
        has_environment = any(parts.get(part) is not None for part in ("environment_factory", "gym_factory"))
        has_reward = has_environment or any(parts.get(part) is not None for part in ("reward_model", "reward_funcs"))
        if not has_reward and (idle := [name for name in SAMPLING_SETTINGS if name in self.given]):
            raise ValueError(f"{idle[0]} acts on sampling, and without a reward nothing is sampled. Remove it.")
        if isinstance(dataset, str | os.PathLike | Mapping):
            raise TypeError("dataset must be one dataset of rows, such as load_dataset(name, split='train').")
        if eval_dataset is None and dataset is None and has_environment:
            eval_dataset = [{"prompt": EMPTY_PROMPT}]  # the environment draws other tasks for the report
        if eval_dataset is None:
            dataset, eval_dataset = _hold_out_prompts(dataset, args.seed, has_environment)
        with ExitStack() as undo:  # the user's policy is frozen only while the run is built
            for weight in model.parameters() if isinstance(model, nn.Module) else ():
                undo.callback(weight.requires_grad_, weight.requires_grad)
            datasets = {"train_dataset": dataset, "eval_dataset": eval_dataset}
            run = assemble_run(load_parts(args, model=model, trains_policy=False, **datasets, **parts))
        if run.train_dataset is None:
            raise ValueError("A fit needs prompts. Pass a dataset.")
        policy, ranks, exporter = run.networks.policy, run.backend.ranks, run.exporter
        fitter = CriticFitter(run, TrainerState())
        fitter.state.episode = 0
        if eval_dataset is not None:
            fitter.check_held_out(eval_dataset)
        repo = ranks.run_on_first(lambda: self._open_repo(exporter.critic_origin)) if self.pushes else None

        facts = self._card_facts(own_name(policy), name, has_reward)
        facts.critic_repo, facts.critic_revision = repo.id if repo else None, args.hub_revision
        with freed_memory_kept(args.device), ExitStack() as undo:
            undo.callback(run.rollouts.world.close, also_training=True)
            facts.critic_fit = fitter.fit(run.train_dataset, self.fitting)
            files = exporter.export_critic(self.folder, facts)  # before the report, which may fail
            facts.critic_report = None if eval_dataset is None else fitter.evaluate(eval_dataset)
        files += exporter.write_critic_card(self.folder, facts)
        ranks.run_on_first(lambda: repo and repo.upload_model(self.folder, files, "Fit the critic"))
        return facts

    def _card_facts(self, policy: str, dataset: str | None, has_reward: bool) -> CardFacts:
        facts = CardFacts(policy if is_hub_id(policy) else None, git=git_state())
        facts.take_settings(self.args)
        shown = {*SETTINGS} - (set() if has_reward else {*SAMPLING_SETTINGS, "response_length"})
        facts.hyperparameters = {name: value for name, value in facts.hyperparameters.items() if name in shown}
        facts.hyperparameters |= {name: value for name, value in asdict(self.fitting).items() if name in self.given}
        facts.defaults -= self.given
        facts.update({"dataset_name": dataset, "model_name": None if facts.policy_repo else "A language model's"})
        return facts

    def _open_repo(self, origin: WeightOrigin) -> Repo:
        args, folder = self.args, self.folder.absolute()
        name = folder.parent.name + CRITIC_SUFFIX if folder.name == CRITIC_FOLDER else folder.name
        access = HubAccess(args.hub_token, args.hub_private_repo, args.hub_revision, "hub_private_repo", "hub_model_id")
        return open_critic_repo(args.hub_model_id or name, origin, access)


def _refuse_other_model(folder: Path) -> None:
    if folder.is_dir() and holds_other_model(os.listdir(folder), folder.joinpath):
        raise ValueError(
            f"{folder} holds a model that is no critic. Write to another, such as {folder / CRITIC_FOLDER}."
        )


class _Rows:
    """Some rows of a dataset, each with its place in the whole dataset. A row and its images are read on demand."""

    def __init__(self, dataset: Any, indices: list[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> Any:
        row = read_row(self.dataset, index := self.indices[position])
        return PlacedRow(row, place_of(index, row, "the dataset")) if isinstance(row, Mapping) else row


def _task_of(row: Any, has_environment: bool) -> str:
    """Return a text that is equal for rows of the same task: the prompt with its images, or an environment's row."""
    if isinstance(row, Mapping) and not has_environment:
        row = [row.get("prompt"), row.get("input_ids"), *image_cells(row).values()]
    return xxhash.xxh3_128_hexdigest(json.dumps(row, skipkeys=True, default=describe).encode())


def _hold_out_prompts(dataset: Any, seed: int, has_environment: bool) -> tuple[Any, Any]:
    """Set aside all rows of some tasks, for the report."""
    rows = () if dataset is None or is_stream(dataset) else each_row(dataset)
    keys = [_task_of(row, has_environment) for _, row in rows]
    if has_environment and len(set(keys)) == 1:  # so the tasks come from the seeds
        return dataset, dataset
    if len(prompts := list(dict.fromkeys(keys))) < MIN_PROMPTS:
        warnings.warn(
            f"The critic's card gets no report, which needs an eval_dataset or {MIN_PROMPTS} prompts or more.",
            stacklevel=4,
        )
        return dataset, None
    count = min(MAX_HELD_OUT_PROMPTS, int(len(prompts) * HELD_OUT_SHARE))
    held = {prompts[index] for index in np.random.default_rng(seed).permutation(len(prompts))[:count]}
    trained, held_out = ([n for n, key in enumerate(keys) if (key in held) == is_held] for is_held in (False, True))
    return _Rows(dataset, trained), _Rows(dataset, held_out)
