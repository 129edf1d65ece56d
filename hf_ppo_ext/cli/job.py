"""What `hf-ppo train` and `hf-ppo fit-critic` share: parsing flags and YAML, and loading models and datasets."""

import argparse
import os
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import yaml
from datasets import load_dataset
from trl import ModelConfig, ScriptArguments, TrlParser, get_peft_config, get_quantization_config

from ..config import PPOConfig
from ..config.advice import refuse_old_keywords
from ..config.bounds import setting
from ..config.recipes import load_recipe
from ..data.datasets import count_rows, is_stream
from ..modeling.loading import as_critic, hub_keywords, load_policy, shared_keywords
from ..run.policy import default_processing_class
from ..run.precision import mixed_dtype
from ..utils.text import quote
from .columns import ChatRows, as_chat, parse_renames, renamed
from .imports import find_function, find_reward
from .prompt_files import SUFFIXES, RowStream, read_prompt_file
from .yaml_files import Unquoted, load_yaml, typed

SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods")
DATASET_FLAGS = ("dataset_config", "dataset_streaming", "rename_columns", "as_chat", "system_prompt")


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
    gym_factory: str | None = setting(
        None, "The dotted path of a class or factory of environments that answer each turn."
    )
    value_model_path: str | None = setting(
        None, "Where to load the critic from. Default: a copy of the reward model, or a probe on the policy."
    )
    value_use_peft: bool = setting(False, "Train the critic through an adapter with the --lora_* settings.")
    trust_remote_code: bool = setting(False, "Run the code in the models' repos.")
    config_path: str | None = field(default=None, init=False)

    @property
    def has_environment(self) -> bool:
        return bool(self.environment_factory or self.gym_factory)

    @property
    def input_files(self) -> list[Path]:
        return [Path(name) for name in (self.config_path, self.dataset_name, self.eval_dataset_name) if name]


class _Parser(TrlParser):
    configured: Collection[str] = ()  # the settings that a config file gave

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See {self.prog} --help.")

    def read_config(self, path: str) -> list[str]:
        """Parse a YAML file's values like flags, and make them the defaults. Returns its unknown keys, as flags."""
        try:
            settings = load_yaml(Path(path).read_text(encoding="utf-8-sig"))
            if not isinstance(settings, dict) or not isinstance(settings.get("env", {}), dict):
                raise ValueError("it must be a mapping of settings to values, and so must its `env`")
            os.environ.update({name: str(value) for name, value in settings.pop("env", {}).items()})
            values = {name.replace("-", "_"): value for name, value in settings.items()}
            if len(values) < len(settings):
                raise ValueError("a setting is given twice, with `-` and with `_`. Keep one")
            self.configured = values.keys()
            return self.set_defaults_with_config(**{name: self._convert(name, value) for name, value in values.items()})
        except (ValueError, yaml.YAMLError, argparse.ArgumentError) as error:
            advice = " Save it as UTF-8." if isinstance(error, UnicodeError) else ""
            raise ValueError(f"Cannot read {path}: {str(error).rstrip('.')}.{advice}") from error

    def read_recipe(self, arguments: list[str]) -> None:
        """Make a recipe's values the defaults of the settings that the config file does not give."""
        peek = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        peek.add_argument("--recipe", nargs="?", default=self.get_default("recipe"))
        if name := peek.parse_known_args(arguments)[0].recipe:
            self.set_defaults_with_config(**{k: v for k, v in load_recipe(name).items() if k not in self.configured})

    def _convert(self, name: str, value: Any) -> Any:
        action = next((action for action in self._actions if action.dest == name and action.type is not None), None)
        if action is None or isinstance(value, dict):
            return value if name == "rename_columns" or action is None else typed(value)
        if isinstance(value, Unquoted) and value.is_null:
            return None
        items = [
            self._get_value(action, str(item)) if isinstance(item, str) else typed(item)
            for item in (value if isinstance(value, list) else [value])
        ]
        return items if action.nargs == "+" or isinstance(value, list) else items[0]


def parse_job(arguments: list[str], command: str, settings: type) -> tuple[JobArguments, Any, ModelConfig]:
    """Parse a command's flags: the shared ones, and the fields of the dataclass `settings`."""
    parser = _Parser((JobArguments, settings, ModelConfig), prog=f"hf-ppo {command}", allow_abbrev=False)
    parser.set_defaults(dtype=None)  # trl's default of float32 could not be told from the user's choice
    arguments = [
        part for word in arguments for part in (word.split("=", 1) if word.startswith("--config=") else [word])
    ]
    if arguments[-1:] == ["--config"]:
        parser.error("--config needs the path of a YAML file")
    path, unknown = None, []
    if arguments.count("--config") > 1:
        parser.error("--config is given twice")
    if "--config" in arguments:
        place = arguments.index("--config")
        path, arguments = arguments[place + 1], arguments[:place] + arguments[place + 2 :]
        unknown = parser.read_config(path)
    if hasattr(settings, "recipe"):
        parser.read_recipe(arguments)
    job, args, model, unknown_flags = parser.parse_args_into_dataclasses(arguments, return_remaining_strings=True)
    job.config_path = path
    if unknown := unknown + unknown_flags:
        names = [word[2:].split("=")[0] for word in unknown if word.startswith("--")]
        refuse_old_keywords(parser.prog, names)
        parser.error(f"Unknown settings: {', '.join(names or unknown)}")
    if job.ignore_bias_buffers:
        parser.error("--ignore_bias_buffers is not supported")
    if job.max_eval_samples is not None and job.max_eval_samples < 1:
        parser.error("--max_eval_samples must be at least 1")
    if isinstance(job.reward_funcs, dict):  # a config file may give factories as a mapping, and not as a list
        job.reward_funcs = [{path: keywords} for path, keywords in job.reward_funcs.items()]
    return job, args, model


def is_file(name: str) -> bool:
    return os.path.isfile(name) or name.lower().endswith(SUFFIXES + SPREADSHEET_SUFFIXES)


def load_prompts(
    name: str | None, split: str, job: JobArguments, processes: int | None, limit: int | None = None
) -> Any:
    if name is None:  # an environment gives the prompts
        if unused := [flag for flag in DATASET_FLAGS if getattr(job, flag)]:
            raise ValueError(f"--{unused[0]} acts on a dataset. Give --dataset_name, or remove it.")
        return None
    if processes and (job.dataset_streaming or is_file(name)):
        warnings.warn("One process reads a file or a stream. Remove --dataset_num_proc.", stacklevel=1)
        processes = None
    renames = parse_renames(job.rename_columns)
    if is_file(name):
        if job.dataset_config or job.dataset_train_split != "train":
            raise ValueError(f"{name} is one file. Remove --dataset_config and --dataset_train_split.")
        dataset: Any = read_prompt_file(Path(name), renames, needs_prompts=not job.has_environment)
    else:
        options = {"split": split, "streaming": job.dataset_streaming, "num_proc": processes}
        dataset = load_dataset(name, job.dataset_config, **options)
        if renames:
            renamed(dataset.column_names or next(iter(dataset)), renames)
            dataset = dataset.rename_columns(renames)
        if dataset.column_names and not job.has_environment and not {"prompt", "input_ids"} & {*dataset.column_names}:
            raise ValueError(
                f"{name} has no `prompt` column, only {quote(dataset.column_names)}. Use --rename_columns."
            )
    if limit is not None:
        dataset = dataset[:limit] if is_file(name) else dataset.take(min(limit, count_rows(dataset) or limit))
    if job.as_chat or job.system_prompt is not None:
        if is_stream(dataset):
            return dataset.map(as_chat, fn_kwargs={"system_prompt": job.system_prompt})
        is_list = isinstance(dataset, list)
        dataset = (
            [as_chat(row, job.system_prompt) for row in dataset] if is_list else ChatRows(dataset, job.system_prompt)
        )
    return RowStream(dataset) if job.dataset_streaming and is_file(name) else dataset


def find_functions(job: JobArguments) -> dict[str, Any]:
    """Import the job's rewards, tools and environment, as arguments of `PPOTrainer`."""
    factories = {"environment_factory": job.environment_factory, "gym_factory": job.gym_factory}
    return {
        "reward_funcs": [find_reward(path) for path in job.reward_funcs or []] or None,
        "tools": [find_function(path, "tools") for path in job.tools or []],
        **{name: find_function(path, name) for name, path in factories.items() if path},
    }


def load_models(
    policy_name: str, job: JobArguments, model: ModelConfig, args: PPOConfig, datasets: list[Any], *, trains: bool
) -> dict[str, Any]:
    """Load the policy, its tokenizer or processor, and any critic, as arguments of `PPOTrainer`."""
    source = {
        "revision": model.model_revision,
    } | ({"trust_remote_code": True} if job.trust_remote_code else {})
    loading = {"attn_implementation": model.attn_implementation} | ({"dtype": model.dtype} if model.dtype else {})
    if (quantization := get_quantization_config(model)) is not None:
        loading_policy = {**loading, "quantization_config": quantization, "device_map": {"": args.device}}
    else:
        loading_policy = loading
    extra = args.model_init_kwargs if isinstance(args.model_init_kwargs, dict) else {}
    args.model_init_kwargs = access = shared_keywords(source | extra)  # the trainer loads reward models with these
    dtype = (job.value_use_peft and mixed_dtype(args)) or "float32"
    critic = as_critic(job.value_model_path, new_head=True, **{"dtype": dtype, **loading, **access})
    value_adapter = None
    if job.value_use_peft:
        value_adapter = get_peft_config(ModelConfig(**{**vars(model), "use_peft": True, "lora_task_type": "SEQ_CLS"}))
    adapter, keywords = get_peft_config(model), {"trust_remote_code": False, **source, **loading_policy, **extra}
    is_frozen = adapter is not None or not trains
    policy = load_policy(policy_name, adapted=is_frozen, base_dtype=mixed_dtype(args), **keywords)
    files = hub_keywords(keywords) | {"trust_remote_code": keywords["trust_remote_code"]}
    has_replies = bool(job.has_environment or job.tools)
    return {
        "model": policy,
        "processing_class": default_processing_class(policy_name, policy, datasets, has_replies, **files),
        "peft_config": adapter,
        "value_model": critic,
        "value_peft_config": value_adapter,
    }
