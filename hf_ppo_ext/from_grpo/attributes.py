"""The attributes of `GRPOTrainer` that scripts read or assign. An assignment acts, or is refused."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from ..modeling.adapter import adapter_for
from ..rewards.models import RewardModel
from .config import PPOConfig
from .steps import WithOptimizerSteps

# The settings that `GRPOTrainer` copies to attributes of the same name
COPIED_SETTINGS = (
    *("beta", "loss_type", "num_iterations", "importance_sampling_level", "scale_rewards", "entropy_coef"),
    *("max_completion_length", "num_generations", "temperature", "top_p", "top_k", "min_p", "repetition_penalty"),
    *("mask_truncated_completions", "multi_objective_aggregation", "off_policy_mask_threshold", "shuffle_dataset"),
    *("top_entropy_quantile", "use_adaptive_entropy", "use_transformers_continuous_batching", "use_vllm"),
    *("log_completions", "log_multimodal", "log_unique_prompts", "num_completions_to_print"),
    *("vllm_mode", "vllm_gpu_memory_utilization", "vllm_tensor_parallel_size", "vllm_importance_sampling_correction"),
    *("vllm_importance_sampling_mode", "vllm_importance_sampling_clip_max", "vllm_importance_sampling_clip_min"),
)
FIXED_PARTS = ("tools", "rollout_func", "reward_func_names", "reward_processing_classes")


def _setting(name: str, read: Callable[[Any], Any] | None = None) -> Any:
    """Make an attribute that stands for the setting `name`. `read` gives its value, if that differs."""

    def assign(trainer: Any, value: Any) -> None:
        if "args" in vars(trainer):  # in trl the constructor overwrites what a subclass has assigned before it
            setattr(trainer.args, name, value)

    return property(read or (lambda trainer: getattr(trainer.args, name)), assign)


def _router_coef(trainer: Any) -> float:
    """Return the weight of the balancing loss. By default it is the model's, even with `output_router_logits` off."""
    if trainer.args.router_aux_loss_coef is not None:
        return trainer.args.router_aux_loss_coef
    adapter = adapter_for(trainer.model.policy)
    return 0.0 if adapter.experts_per_token is None else getattr(adapter.config, "router_aux_loss_coef", 0.0)


def _tool_iterations(args: PPOConfig) -> int:
    return sys.maxsize if args.max_tool_calling_iterations is None else args.max_tool_calling_iterations


class WithGRPOAttributes(WithOptimizerSteps):
    """Gives the trainer GRPO's attributes.

    Attributes:
        reward_funcs: The reward sources. A script may put a function in the place of another function.
        reward_weights: A tensor with the weight of each source, which a script may replace or change in place.
    """

    epsilon_low = _setting("epsilon")
    epsilon_high = _setting("epsilon_high", lambda trainer: trainer.args.upper_epsilon)
    num_generations_eval = _setting("num_generations_eval", lambda trainer: trainer.args.eval_group_size)
    chat_template_kwargs = _setting("chat_template_kwargs", lambda trainer: trainer.args.chat_template_kwargs or {})
    max_tool_calling_iterations = _setting(
        "max_tool_calling_iterations", lambda trainer: _tool_iterations(trainer.args)
    )
    router_aux_loss_coef = _setting("router_aux_loss_coef", _router_coef)

    _applied_weights: list[float] | None = None  # `reward_weights` when it last agreed with the setting

    def __setattr__(self, name: str, value: Any) -> None:
        if name in FIXED_PARTS and self._applied_weights is not None and vars(self)[name] != value:
            raise AttributeError(f"{name} cannot be replaced. Build a new trainer with it.")
        if name == "model" and isinstance(value, PreTrainedModel | PeftModel):
            if value is not self.model.policy:  # which it is after `trainer.model = trainer.model.merge_and_unload()`
                raise AttributeError(
                    "model cannot be replaced. Save that model itself, or build a new trainer with it."
                )
            return
        super().__setattr__(name, value)

    def _set_attributes(self, tools: Any, rollout_func: Callable | None) -> None:
        sources = self._run.rollouts.scorer.sources
        self.tools, self.rollout_func, self.reward_func_names = list(tools or ()), rollout_func, list(sources)
        self.reward_processing_classes = [
            each.tokenizer if isinstance(each, RewardModel) else None for each in sources.values()
        ]
        self.reward_funcs, self.tokenizer = self._reward_sources(), self.processing_class  # transformers 4's name
        self._show_reward_weights()

    def _reward_sources(self) -> list[Any]:
        sources = self._run.rollouts.scorer.sources.values()
        return [each.model if isinstance(each, RewardModel) else each for each in sources]

    def _show_reward_weights(self) -> None:
        self.reward_weights: Any = torch.tensor(self._run.rollouts.scorer.weights(), dtype=torch.float32)
        self._applied_weights = self.reward_weights.tolist()

    def _follow_settings(self) -> None:
        if self._applied_weights is None:  # the constructor is still running
            super()._follow_settings()
            return
        if self._run.exporter.policy is not self.model.policy:  # a merge has left the old policy with an empty adapter
            self._run.exporter.policy = self.model.policy
            self._run.use_critic(self.model.value_model)
        self._follow_reward_funcs()
        self._follow_reward_weights()
        super()._follow_settings()

    def _follow_reward_weights(self) -> None:
        before = self._run.rollouts.scorer.weights()
        if (assigned := torch.as_tensor(self.reward_weights).tolist()) != self._applied_weights:
            given = self._run.rollouts.scorer.given_sources
            if len(assigned) != len(before) or assigned[given:] != before[given:]:
                raise ValueError(
                    f"trainer.reward_weights is {assigned}. Give one weight for each of {self.reward_func_names}, and "
                    "keep the weight 1 for an environment's reward."
                )
            self.args.reward_weights, self._applied_weights = assigned[:given], assigned
        elif torch.tensor(before, dtype=torch.float32).tolist() != torch.tensor(assigned, dtype=torch.float32).tolist():
            self._show_reward_weights()  # the setting has changed

    def _follow_reward_funcs(self) -> None:
        sources, before = self._run.rollouts.scorer.sources, self._reward_sources()
        if self.reward_funcs == before:
            return
        now = self.reward_funcs if isinstance(self.reward_funcs, list | tuple) else [self.reward_funcs]
        changed = {name: (old, new) for name, old, new in zip(sources, before, now, strict=False) if old is not new}
        swapped = [each for pair in changed.values() for each in pair]
        if len(now) != len(before) or any(isinstance(each, nn.Module) or not callable(each) for each in swapped):
            raise ValueError(
                "In trainer.reward_funcs a function can only take the place of another function. Build a new trainer "
                "with the other sources, or give a source the weight 0 until it should count."
            )
        sources.update({name: new for name, (_, new) in changed.items()})


for _name in COPIED_SETTINGS:
    setattr(WithGRPOAttributes, _name, _setting(_name))
