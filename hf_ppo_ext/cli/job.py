"""What `hf-ppo train` and `hf-ppo fit-critic` share: flags, a YAML file, and loading what those name."""

import argparse
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import yaml
from datasets import load_dataset
from trl import ModelConfig, ScriptArguments, TrlParser, get_peft_config, get_quantization_config

from ..config import PPOConfig, setting
from ..config_checks import refuse_old_keywords
from ..modeling.loading import find_tokenizer, load_classifier, load_policy
from ..rollout.datasets import is_stream
from ..trainer.precision import mixed_dtype
from .columns import ChatRows, as_chat, parse_renames, renamed
from .imports import find_function, find_reward
from .prompt_files import SUFFIXES, RowStream, read_prompt_file

SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods")


@dataclass
class JobArguments(ScriptArguments):
    eval_dataset_name: str | None = setting(None, "A file or Hub id of held-out prompts.")
    max_eval_samples: int | None = setting(None, "Evaluate on this many of the first held-out prompts.")
    rename_columns: list[str] | None = setting(None, "Columns to rename, as old=new. In a config file, a mapping.")
    as_chat: bool = setting(False, "Make each text prompt the user's message in a chat.")
    system_prompt: str | None = setting(None, "A system message for every prompt. Implies --as_chat.")
    reward_funcs: list[str] | None = setting(
        None, "Dotted paths of functions, such as my_rewards.exact_match, or factories as {path: {name: value}}."
    )
    tools: list[str] | None = setting(None, "Dotted paths of functions that the policy may call.")
    environment_factory: str | None = setting(None, "The dotted path of an environment's class or factory.")
    value_model_path: str | None = setting(None, "Where to load the critic from. Default: a copy, as in PPOTrainer.")
    value_use_peft: bool = setting(False, "Train the critic through an adapter with the --lora_* settings.")
    trust_remote_code: bool = setting(False, "Run the code in the policy's repo.")


def _word(value: Any) -> str:
    return ("yes" if value else "no") if isinstance(value, bool) else str(value)


class _Parser(TrlParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See {self.prog} --help.")

    def set_defaults_with_config(self, **settings: Any) -> list[str]:
        """Read values as flags are read. YAML alone takes `no` for False, `1e-5` for text and `2` for no list."""
        actions = {action.dest: action for action in self._actions if action.type is not None}
        typed = {}
        for key, value in settings.items():
            name = key.replace("-", "_")
            if name in actions and value is not None and not isinstance(value, dict):
                action, values = actions[name], value if isinstance(value, list) else [value]
                try:
                    converted = [
                        item if isinstance(item, dict) else self._get_value(action, _word(item)) for item in values
                    ]
                except argparse.ArgumentError as error:
                    raise ValueError(f"In the config file, {error}.") from error
                value = converted if action.nargs == "+" or isinstance(value, list) else converted[0]
            typed[name] = value
        return super().set_defaults_with_config(**typed)


def parse_job(arguments: list[str], command: str, settings: type) -> tuple[JobArguments, Any, ModelConfig]:
    """Read the flags of a command, whose own are the fields of the dataclass `settings`."""
    parser = _Parser((JobArguments, settings, ModelConfig), prog=f"hf-ppo {command}", allow_abbrev=False)
    parser.set_defaults(dtype=None)  # trl's float32 would look like the user's choice
    arguments = [
        part for word in arguments for part in (word.split("=", 1) if word.startswith("--config=") else [word])
    ]
    if arguments[-1:] == ["--config"]:
        parser.error("--config needs the path of a YAML file")
    try:
        job, args, model, unknown = parser.parse_args_and_config(arguments, return_remaining_strings=True)
    except (yaml.YAMLError, UnicodeError) as error:
        raise ValueError(f"Cannot read {arguments[arguments.index('--config') + 1]} as UTF-8 YAML: {error}") from error
    if unknown:
        names = [word[2:].split("=")[0] for word in unknown if word.startswith("--")]
        refuse_old_keywords(parser.prog, names)
        parser.error(f"Unknown settings: {', '.join(names or unknown)}")
    if job.ignore_bias_buffers:
        parser.error("--ignore_bias_buffers is not supported")
    if job.max_eval_samples is not None and job.max_eval_samples < 1:
        parser.error("--max_eval_samples must be at least 1")
    if isinstance(job.reward_funcs, dict):  # factories in a config file, without the dashes of a list
        job.reward_funcs = [{path: keywords} for path, keywords in job.reward_funcs.items()]
    return job, args, model


def is_file(name: str) -> bool:
    return os.path.isfile(name) or name.lower().endswith(SUFFIXES + SPREADSHEET_SUFFIXES)


def load_prompts(name: str, split: str, job: JobArguments, processes: int | None, limit: int | None = None) -> Any:
    if processes and (job.dataset_streaming or is_file(name)):
        warnings.warn("One process reads a file or a stream. Remove --dataset_num_proc.", stacklevel=1)
        processes = None
    renames = parse_renames(job.rename_columns)
    if is_file(name):
        if job.dataset_config or job.dataset_train_split != "train":
            raise ValueError(f"{name} is one file. Remove --dataset_config and --dataset_train_split.")
        dataset: Any = read_prompt_file(Path(name), renames)
    else:
        options = {"split": split, "streaming": job.dataset_streaming, "num_proc": processes}
        dataset = load_dataset(name, job.dataset_config, **options)
        if renames:
            renamed(dataset.column_names or next(iter(dataset)), renames)
            dataset = dataset.rename_columns(renames)
        if dataset.column_names and not {"prompt", "input_ids"} & {*dataset.column_names}:
            raise ValueError(f"{name} has no `prompt` column, only {dataset.column_names}. Use --rename_columns.")
    if limit is not None:
        dataset = dataset.take(limit if is_stream(dataset) else min(limit, len(dataset)))
    if job.as_chat or job.system_prompt is not None:
        if is_stream(dataset):
            return dataset.map(as_chat, fn_kwargs={"system_prompt": job.system_prompt})
        dataset = ChatRows(dataset, job.system_prompt)
    return RowStream(dataset) if job.dataset_streaming and is_file(name) else dataset


def find_functions(job: JobArguments) -> dict[str, Any]:
    """Import the job's rewards, tools and environment, as arguments of `PPOTrainer`."""
    factory = job.environment_factory
    return {
        "reward_funcs": [find_reward(path) for path in job.reward_funcs or []] or None,
        "tools": [find_function(path, "tools") for path in job.tools or []],
        "environment_factory": find_function(factory, "environment_factory") if factory else None,
    }


def load_models(policy_name: str, job: JobArguments, model: ModelConfig, args: PPOConfig) -> dict[str, Any]:
    """Load the policy, its tokenizer and any critic, as arguments of `PPOTrainer`."""
    source = {"revision": model.model_revision, "trust_remote_code": job.trust_remote_code}
    loading = {"attn_implementation": model.attn_implementation} | ({"dtype": model.dtype} if model.dtype else {})
    if (quantization := get_quantization_config(model)) is not None:
        loading_policy = {**loading, "quantization_config": quantization, "device_map": {"": args.device}}
    else:
        loading_policy = loading
    extra, args.model_init_kwargs = args.model_init_kwargs, None
    critic = None
    if job.value_model_path:
        dtype = (job.value_use_peft and mixed_dtype(args)) or "float32"
        critic = load_classifier(job.value_model_path, "critic", new_head=True, **{"dtype": dtype, **loading})
    value_adapter = None
    if job.value_use_peft:
        value_adapter = get_peft_config(ModelConfig(**{**vars(model), "use_peft": True, "lora_task_type": "SEQ_CLS"}))
    adapter, keywords = (
        get_peft_config(model),
        {**source, **loading_policy, **(extra if isinstance(extra, dict) else {})},
    )
    is_frozen = adapter is not None or not args._trains_policy
    return {
        "model": load_policy(policy_name, adapted=is_frozen, base_dtype=mixed_dtype(args), **keywords),
        "processing_class": find_tokenizer(policy_name, **source),
        "peft_config": adapter,
        "value_model": critic,
        "value_peft_config": value_adapter,
    }
