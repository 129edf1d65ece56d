"""`hf-ppo train`: a whole job from flags or a YAML file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trl import ModelConfig

from ..config import PPOConfig
from ..config.bounds import setting
from ..modeling.precision import trains_in_half_precision
from ..rollout.worlds import EMPTY_PROMPT
from ..saving.records import belongs_to_run, checkpoint_folders, has_checkpoint
from ..trainer.ppo import PPOTrainer
from .job import JobArguments, find_functions, is_file, load_models, load_prompts, parse_job

ENVIRONMENT_EVAL_TASKS = 64


@dataclass
class JobConfig(PPOConfig):
    stop_token: str | None = setting("auto", "`eos`, or `none` for no stop token. Default: EOS.")  # type: ignore[assignment]
    sft_model_path: str | None = setting(None, "Another name for --model_name_or_path.")  # type: ignore[assignment]
    reward_model_path: str | None = setting(None, "A reward model's id or folder.")  # type: ignore[assignment]
    recipe: str | None = setting(None, "Start from the settings of `rlhf`, `verifiable`, `sao` or `bpco`.")

    def __post_init__(self) -> None:
        default = "eos" if self.stop_token_id is None else None
        self.stop_token = {"auto": default, "none": "none"}.get(str(self.stop_token).lower(), self.stop_token)
        super().__post_init__()


def parse(arguments: list[str]) -> tuple[JobArguments, JobConfig, ModelConfig]:
    return parse_job(arguments, "train", JobConfig)


def load_held_out(job: JobArguments, args: JobConfig) -> Any:
    if job.eval_dataset_name is None and not (args.do_eval or args.eval_on_start):
        if job.max_eval_samples is not None:
            raise ValueError("--max_eval_samples needs held-out prompts. Give --eval_dataset_name, or remove it.")
        return None
    if job.eval_dataset_name is None and job.dataset_name is None:  # an environment gives each task
        return [{"prompt": EMPTY_PROMPT}] * (job.max_eval_samples or ENVIRONMENT_EVAL_TASKS)
    if job.eval_dataset_name is None and is_file(job.dataset_name):
        raise ValueError(f"{job.dataset_name} has no test split. Name the held-out file with --eval_dataset_name.")
    name = job.eval_dataset_name or job.dataset_name
    return load_prompts(name, job.dataset_test_split, job, args.dataset_num_proc, job.max_eval_samples)


def run(arguments: list[str]) -> None:
    job, args, model = parse(arguments)
    policy_name = model.model_name_or_path or args.sft_model_path
    if not policy_name or not (job.dataset_name or job.has_environment):
        raise ValueError("Give --model_name_or_path and --dataset_name. See hf-ppo train --help.")
    if args.sft_model_path not in (None, policy_name):
        raise ValueError("--model_name_or_path and --sft_model_path both name the policy. Keep one.")
    if not (job.reward_funcs or args.reward_model_path or job.has_environment):
        raise ValueError("Give a reward: --reward_funcs module.function, or --reward_model_path.")
    functions = find_functions(job)
    with args.main_process_first():
        train_dataset = load_prompts(job.dataset_name, job.dataset_train_split, job, args.dataset_num_proc)
        eval_dataset = load_held_out(job, args)
    models = load_models(policy_name, job, model, args, [train_dataset, eval_dataset], trains=True)
    if models["peft_config"] is None and trains_in_half_precision(models["model"]):  # the user gave a 16-bit --dtype
        args.keep_model_dtype = True
    datasets = {"train_dataset": train_dataset, "eval_dataset": eval_dataset}
    trainer = PPOTrainer(args, reward_model=args.reward_model_path, **models, **functions, **datasets)
    trainer._storage.facts.update({"dataset_name": job.dataset_name})  # for the cards, once the model is saved
    trainer._storage.publisher.inputs = job.input_files
    try:
        resumes = (
            has_checkpoint(Path(args.output_dir))
            if args.resume_from_checkpoint == "auto"
            else args.resume_from_checkpoint
        )
        if args.do_eval and not (args.eval_on_start or resumes):
            trainer.evaluate()  # the card shows the score before and after training
        trainer.train()
    except KeyboardInterrupt:
        raise KeyboardInterrupt(_how_to_resume(Path(args.output_dir), trainer._storage.run_id)) from None
    if args.do_eval and args.eval_strategy == "no":
        trainer.save_pretrained(args.output_dir)  # save first, since evaluation may fail
        trainer.log_metrics("eval", trainer.evaluate())  # the progress bar has closed, and prints no metrics
    trainer.save_model()


def _how_to_resume(output_dir: Path, run_id: str | None) -> str:
    newest = next((folder for folder in checkpoint_folders(output_dir) if belongs_to_run(folder, run_id)), None)
    if newest is None:
        return "This run has saved no checkpoint. Set --save_steps to save sooner."
    return f"The newest checkpoint is {newest}. To go on from it, add --resume_from_checkpoint true."
