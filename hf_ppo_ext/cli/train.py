"""`hf-ppo train`: a whole job from flags or a YAML file."""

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
from ..modeling.precision import trains_in_half_precision
from ..rollout.datasets import is_stream
from ..trainer.ppo import PPOTrainer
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


@dataclass
class JobConfig(PPOConfig):
    stop_token: str | None = setting("auto", "`eos`, or `none` for no stop token. Default: EOS.")  # type: ignore[assignment]
    sft_model_path: str | None = setting(None, "Another name for --model_name_or_path.")  # type: ignore[assignment]
    reward_model_path: str | None = setting(None, "A reward model's id or folder.")  # type: ignore[assignment]

    def __post_init__(self) -> None:
        default = "eos" if self.stop_token_id is None else None
        self.stop_token = {"auto": default, "none": "none"}.get(str(self.stop_token).lower(), self.stop_token)
        super().__post_init__()


def _word(value: Any) -> str:
    return ("yes" if value else "no") if isinstance(value, bool) else str(value)


class _Parser(TrlParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See hf-ppo train --help.")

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


def parse(arguments: list[str]) -> tuple[JobArguments, JobConfig, ModelConfig]:
    parser = _Parser((JobArguments, JobConfig, ModelConfig), prog="hf-ppo train", allow_abbrev=False)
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
        refuse_old_keywords("hf-ppo train", names)
        parser.error(f"Unknown settings: {', '.join(names or unknown)}")
    if job.ignore_bias_buffers:
        parser.error("--ignore_bias_buffers is not supported")
    if job.max_eval_samples is not None and job.max_eval_samples < 1:
        parser.error("--max_eval_samples must be at least 1")
    if isinstance(job.reward_funcs, dict):  # factories in a config file, without the dashes of a list
        job.reward_funcs = [{path: keywords} for path, keywords in job.reward_funcs.items()]
    return job, args, model


def _is_file(name: str) -> bool:
    return os.path.isfile(name) or name.lower().endswith(SUFFIXES + SPREADSHEET_SUFFIXES)


def load_prompts(name: str, split: str, job: JobArguments, processes: int | None, limit: int | None = None) -> Any:
    if processes and (job.dataset_streaming or _is_file(name)):
        warnings.warn("One process reads a file or a stream. Remove --dataset_num_proc.", stacklevel=1)
        processes = None
    renames = parse_renames(job.rename_columns)
    if _is_file(name):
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
    return RowStream(dataset) if job.dataset_streaming and _is_file(name) else dataset


def load_held_out(job: JobArguments, args: JobConfig) -> Any:
    if job.eval_dataset_name is None and not (args.do_eval or args.eval_on_start):
        if job.max_eval_samples is not None:
            raise ValueError("--max_eval_samples needs held-out prompts. Give --eval_dataset_name, or remove it.")
        return None
    if job.eval_dataset_name is None and _is_file(job.dataset_name):
        raise ValueError(f"{job.dataset_name} has no test split. Name the held-out file with --eval_dataset_name.")
    name = job.eval_dataset_name or job.dataset_name
    return load_prompts(name, job.dataset_test_split, job, args.dataset_num_proc, job.max_eval_samples)


def run(arguments: list[str]) -> None:
    job, args, model = parse(arguments)
    policy_name = model.model_name_or_path or args.sft_model_path
    if not policy_name or not job.dataset_name:
        raise ValueError("Give --model_name_or_path and --dataset_name. See hf-ppo train --help.")
    if args.sft_model_path not in (None, policy_name):
        raise ValueError("--model_name_or_path and --sft_model_path both name the policy. Keep one.")
    if not (job.reward_funcs or args.reward_model_path or job.environment_factory):
        raise ValueError("Give a reward: --reward_funcs module.function, or --reward_model_path.")
    rewards = [find_reward(path) for path in job.reward_funcs or []]
    tools = [find_function(path, "tools") for path in job.tools or []]
    environment = find_function(job.environment_factory, "environment_factory") if job.environment_factory else None
    with args.main_process_first():
        train_dataset = load_prompts(job.dataset_name, job.dataset_train_split, job, args.dataset_num_proc)
        eval_dataset = load_held_out(job, args)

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
    policy = load_policy(policy_name, adapted=adapter is not None, base_dtype=mixed_dtype(args), **keywords)
    if adapter is None and trains_in_half_precision(policy):  # which only an explicit dtype brings about
        args.keep_model_dtype = True
    trainer = PPOTrainer(
        args,
        find_tokenizer(policy_name, **source),
        policy,
        reward_model=args.reward_model_path,
        train_dataset=train_dataset,
        value_model=critic,
        eval_dataset=eval_dataset,
        peft_config=adapter,
        reward_funcs=rewards,
        value_peft_config=value_adapter,
        tools=tools,
        environment_factory=environment,
    )
    trainer.create_model_card(dataset_name=job.dataset_name)
    trainer.train()
    if args.do_eval and args.eval_strategy == "no":
        trainer.log_metrics("eval", trainer.evaluate())  # the progress bar, which would print them, has closed
    trainer.save_model()
