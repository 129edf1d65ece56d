"""`hf-ppo fit-critic`: a critic's repo for any policy, from prompts and a reward or from scored responses."""

import copy
from dataclasses import fields, make_dataclass
from typing import Any

from ..config import PPOConfig
from ..config.bounds import setting
from ..critic.fitting.settings import FitSettings
from ..critic.standalone import SETTINGS, CriticJob
from .job import JobArguments, find_functions, is_file, load_models, load_prompts, parse_job
from .scored_files import scored_rows

OWN_FLAGS: dict[str, tuple[Any, Any]] = {
    "output_dir": (str | None, setting(None, "The critic's folder.")),
    "reward_model_path": (str | None, setting(None, "A reward model's id or folder.")),
    "stop_token": (str | None, setting(None, "`eos`, or `none` for no stop token. Default: EOS.")),
    "episodes": (int | None, setting(None, "How many episodes to sample. Default: 4,096.")),
    "learning_rate": (float | None, setting(None, "Default: 0.12 / the hidden size, and five times that for LoRA.")),
    "batch_size": (int, setting(FitSettings.batch_size, "Episodes in an optimizer step, over all processes.")),
    "max_epochs": (int, setting(FitSettings.max_epochs, "The most passes over the episodes.")),
    "held_out_share": (float, setting(FitSettings.held_out_share, "The share that decides when to stop.")),
    "exploration_temperature": (float | None, setting(None, "Start most episodes at this temperature, for variety.")),
    "layer_decay": (float, setting(FitSettings.layer_decay, "A layer's learning rate, as a share of the next one's.")),
    "use_context": (bool, setting(True, "Let the critic read the column critic_context.")),
}


def _flags() -> type:
    """Make the dataclass of this command's flags."""
    shared = {each.name: (each.type, each) for each in fields(PPOConfig) if each.name in SETTINGS}
    flags = shared | OWN_FLAGS
    return make_dataclass("FitFlags", [(name, kind, copy.copy(field)) for name, (kind, field) in flags.items()])


def run(arguments: list[str]) -> None:
    job, flags, model = parse_job(arguments, "fit-critic", _flags())
    settings = {each.name: value for each in fields(flags) if (value := getattr(flags, each.name)) != each.default}
    folder, reward_model = settings.pop("output_dir", None), settings.pop("reward_model_path", None)
    if not (model.model_name_or_path and (job.dataset_name or job.has_environment) and folder):
        raise ValueError("Give --model_name_or_path, --dataset_name and --output_dir. See hf-ppo fit-critic --help.")
    if model.use_peft:
        raise ValueError("The policy is not trained here. For an adapter on the critic, use --value_use_peft.")
    if job.max_eval_samples is not None and job.eval_dataset_name is None:
        raise ValueError("--max_eval_samples needs held-out prompts. Give --eval_dataset_name, or remove it.")
    if flags.stop_token:
        settings["stop_token"] = flags.stop_token.lower()
    fitting, parts = CriticJob(folder, settings), find_functions(job) | {"reward_model": reward_model}
    has_reward = bool(job.reward_funcs or reward_model or job.has_environment)
    with fitting.args.main_process_first():
        dataset = _load(job.dataset_name, job.dataset_train_split, job, None, has_reward)
        name = job.eval_dataset_name
        held_out = name and _load(name, job.dataset_test_split, job, job.max_eval_samples, has_reward)
    parts |= load_models(model.model_name_or_path, job, model, fitting.args, [dataset, held_out], trains=False)
    facts = fitting.run(parts.pop("model"), dataset, held_out, parts, job.dataset_name)
    if fitting.args.process_index == 0:
        print(*filter(None, [facts.critic_fit, facts.critic_report, f"The critic is in {folder}."]), sep="\n\n")


def _load(name: str | None, split: str, job: JobArguments, limit: int | None, has_reward: bool) -> Any:
    rows = load_prompts(name, split, job, None, limit)
    return scored_rows(rows, name) if name and is_file(name) and not has_reward else rows
