"""The facts about a run that go on its model cards."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from transformers import TrainingArguments

from ..config import PPOConfig
from ..config.advice import WHY_REMOVED
from ..config.checks import read_card_prompt
from ..config.transformers4 import Transformers4Fields
from ..reports import CriticFit, CriticReport
from ..utils.secrets import redact
from .git import GitState
from .plots import Points

# The fields of TrainingArguments that a card shows, in addition to PPO's own settings
CARD_SETTINGS = (
    *("learning_rate", "lr_scheduler_type", "warmup_steps", "optim", "weight_decay", "max_grad_norm"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "bf16", "fp16", "seed"),
)
# A setting is left off the cards if its name contains any of these
LEFT_OFF_CARDS = (
    *("_path", "_kwargs", "completions", "sample_generations", "value_model", "shard_size", "num_proc"),
    *("vllm_server", "vllm_group", "model_card_prompt"),
)


def score_metric(eval_set: str) -> str:
    return f"eval_{eval_set}_score" if eval_set else "eval_score"


def _unused_settings(args: PPOConfig) -> tuple[str, ...]:
    """Return the prefixes of the settings that have no effect under `args`."""
    is_used = {
        "vllm_": args.use_vllm,
        "ds3_": args.deepspeed,
        "fsdp_": args.fsdp,
        "tool": False,  # the config does not know whether there were tools
        "kl_estimator": args.kl_coef,
        "kl_horizon": args.kl_target,
        "pass_threshold": args.reports_pass_rates,
    }
    return (
        *(prefix for prefix, used in is_used.items() if not used),
        *WHY_REMOVED,
    )


@dataclass
class CardFacts:
    """The information for the model cards that cannot be read from the models themselves.

    Attributes:
        scores_before: Each eval set's score before the first update, or None, by name. A single set has the name "".
        defaults: The names of the `hyperparameters` that have their default values.
        logged_step: The update that the training `metrics` are from.
        curves: For some logged metrics, the update and the value of each entry.
        critic_revision: The critic's branch, if it is not the policy's `revision`.
        critic_fit: The result of fitting the critic, or None if the critic has been trained since.
        critic_report: The result of measuring the critic, or None if the critic has been trained since.
        resumed_rewards: The rewards that trained a resumed checkpoint, by name, until this run makes an update.
        prompt: A `model_card_prompt` that takes the place of the one that the critic has recorded.
    """

    policy_repo: str | None = None
    critic_repo: str | None = None
    revision: str | None = None
    model_name: str | None = None
    datasets: list[str] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)
    language: str | None = None
    license: str | None = None
    finetuned_from: str | None = None
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    logged_step: int = 0
    git: GitState | None = None
    dataset_args: list[str] = field(default_factory=list)
    defaults: set[str] = field(default_factory=set)
    curves: dict[str, Points] = field(default_factory=dict)
    critic_revision: str | None = None
    critic_fit: CriticFit | None = None
    critic_report: CriticReport | None = None
    resumed_rewards: dict[str, float] | None = None
    scores_before: dict[str, float | None] = field(default_factory=dict)
    prompt: str | list | None = None

    def with_prompt(self, model_card_prompt: str | list | None) -> Self:
        """Check and take a prompt for the cards, unless it is None, and return these facts."""
        self.prompt = redact(read_card_prompt(model_card_prompt)) or self.prompt
        return self

    def take_settings(self, args: PPOConfig, saved: Mapping[str, Any] | None = None) -> None:
        """Copy the settings that belong on a card from `args`, and note which have their default values.

        `saved` are a checkpoint's settings, whose values take the place of those in `args`.
        """
        settings = {name: (saved or {}).get(name, value) for name, value in args.to_dict().items()}
        stock = {field.name for kind in (TrainingArguments, Transformers4Fields) for field in fields(kind)}
        own = [name for name in settings if name not in stock and not any(part in name for part in LEFT_OFF_CARDS)]
        self.defaults = {
            field.name
            for field in fields(args)
            if settings.get(field.name) == field.default or field.metadata.get("help", "").startswith("Derived")
        }
        prefixes = _unused_settings(args)
        unused = {name for name in self.defaults if name.startswith(prefixes)}
        shown = [name for name in (*CARD_SETTINGS, *own) if name not in unused and settings[name] is not None]
        self.hyperparameters = {name: settings[name] for name in shown}

    def take_evaluation(self, metrics: Mapping[str, float], sets: list[str], is_untrained: bool) -> None:
        """Record the scores before training. `sets` names the trainer's eval sets, and is empty for a single set."""
        for name in sets or [""]:
            self.scores_before[name] = metrics.get(score_metric(name)) if is_untrained else self.scores_before.get(name)

    def update(self, keywords: Mapping[str, Any]) -> None:
        """Apply the keywords of Trainer's `create_model_card`, and TRL's `dataset_name`."""
        for name, value in keywords.items():
            if value is None:
                continue
            values = redact([value] if isinstance(value, str) else list(value))
            if name in ("dataset_name", "dataset", "dataset_tags"):
                self.datasets = list(dict.fromkeys(self.datasets + values))
            elif name == "dataset_args":
                self.dataset_args = values
            elif name in ("tags", "tasks"):
                self.tags = list(dict.fromkeys(self.tags + values))
            elif name in ("model_name", "language", "license", "finetuned_from"):
                setattr(self, name, value)
            else:
                raise TypeError(f"A model card has no {name!r}. It takes dataset_name, tags, license and language.")
