"""`PPOTrainer` with the signature, the loss and the logs of `GRPOTrainer`."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from peft import PeftConfig
from torch import Tensor
from transformers import TrainerCallback

from ..modeling.loading import source_name
from ..modeling.parts import Model, Name
from ..reporting.completions import Record
from ..reporting.metrics import EvalMetrics, MetricWindow
from ..trainer.update import Metrics
from ..types import Experience, Rollout, RolloutEvaluation, Scores
from ..update.signal import all_alike
from ..update.terms import RouterBalancing
from ..utils.overrides import overriding
from . import completions
from .attributes import WithGRPOAttributes
from .config import PPOConfig
from .metrics import GRPOEvalMetrics, combined, episode_metrics, sampling_metrics, token_metrics
from .model import PolicyInFront
from .objective import GRPOObjective

# The methods of `GRPOTrainer` that subclasses override to change the algorithm, and that nothing here would call
GRPOS_METHODS = (
    *("compute_loss", "_compute_loss", "_prepare_inputs", "_calculate_rewards", "_generate_and_score_completions"),
    *("_generate", "_generate_single_turn", "_tool_call_loop", "_tokenize_prompts", "_get_train_sampler"),
    *("_get_per_token_logps", "_get_per_token_logps_and_entropies"),
)


def _refuse_overrides(trainer_class: type) -> None:
    if names := [
        name for name in GRPOS_METHODS if getattr(trainer_class, name, None) != getattr(PPOTrainer, name, None)
    ]:
        raise TypeError(
            f"{trainer_class.__name__} overrides {', '.join(names)}, which this trainer never calls. Pass a "
            "rollout_func, or override compute_rewards, compute_advantages or compute_policy_loss."
        )


class PPOTrainer(WithGRPOAttributes):
    """PPO for a script that was written for GRPO. `hf_ppo_ext.PPOTrainer` explains the arguments that both have.

    Args:
        quantization_config: For a `model` that is given by id.
    """

    def __init__(
        self,
        model: Model | Name,
        reward_funcs: Any = None,
        args: PPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: PeftConfig | None = None,
        tools: Sequence[Callable] | None = None,
        rollout_func: Callable | None = None,
        environment_factory: Callable | Mapping[str, Callable] | None = None,
        *,
        value_model: Any = None,
        value_peft_config: PeftConfig | None = None,
        gym_factory: Callable | None = None,
    ) -> None:
        if args is None:
            args = PPOConfig(f"{Path(model if isinstance(model, Name) else source_name(model)).name}-PPO")
        if not isinstance(args, PPOConfig):
            kind = f"{type(args).__module__}.{type(args).__name__}"
            raise TypeError(f"`args` is a {kind}. Import the config from hf_ppo_ext.from_grpo too.")
        _refuse_overrides(type(self))
        args.validate()  # the script may have changed the config since it built it
        with overriding() as override:
            if quantization_config is not None:
                keywords = args.model_init_kwargs or {}
                if not isinstance(model, Name) or "quantization_config" in keywords:
                    raise ValueError("quantization_config is for a `model` given by id, and only once. Remove it.")
                override(args, "model_init_kwargs", {**keywords, "quantization_config": quantization_config})
            super().__init__(
                args,
                processing_class,
                model,
                train_dataset=train_dataset,
                value_model=value_model,
                eval_dataset=eval_dataset,
                optimizers=optimizers,
                callbacks=callbacks,
                peft_config=peft_config,
                reward_funcs=reward_funcs,
                reward_processing_classes=reward_processing_classes,
                rollout_func=rollout_func,
                value_peft_config=value_peft_config,
                tools=tools,
                environment_factory=environment_factory,
                gym_factory=gym_factory,
            )
        self._run.watcher.accept(args)  # without the quantization, which another trainer with this config must not get
        self.model.__class__ = PolicyInFront
        self._set_attributes(tools, rollout_func)
        self._has_tools = self._run.rollouts.world.takes_turns and gym_factory is None
        self._new_rollout: tuple[Experience, Scores] | None = None  # until its metrics are logged
        self._step_objective: GRPOObjective | None = None  # likewise
        self._episode_records: list[Record] = []  # of the latest rollout, for `log_completions`
        self._grpo_names: set[str] = set()  # of the metrics so far that trl would log too
        self._shown_step: int | None = None

    def compute_advantages(self, rollout: Rollout, rewards: Tensor, old: RolloutEvaluation) -> tuple[Tensor, Tensor]:
        """Estimate advantages as the main trainer does. Equal returns give 0 under every `scale_rewards`."""
        advantages, returns = super().compute_advantages(rollout, rewards, old)
        if self.args.whiten_advantages:
            return advantages, returns
        has_no_signal = all_alike(rollout, rewards, self.args.gamma, self._run.backend.ranks, self._has_solved_head)
        return rollout.zeros() if has_no_signal else advantages, returns  # Adam would blow up the critic's rounding

    def _estimate_advantages(self, rollout: Rollout, scores: Scores, *outputs: Any) -> Experience:
        experience = super()._estimate_advantages(rollout, scores, *outputs)
        self._new_rollout = experience, scores
        return experience

    def _objective(self, experience: Experience, value_scale: float) -> GRPOObjective:
        coef = self.router_aux_loss_coef
        terms = [RouterBalancing(coef, self.model.policy, self._run.backend)] if coef else []
        self._step_objective = GRPOObjective(experience, self.args, self, terms, value_scale)
        return self._step_objective

    def _ppo_update(self, given: tuple[Rollout, Scores] | None) -> Metrics:
        """Take one step, and add GRPO's metrics to ours. Those of a rollout come with its first step, as in trl."""
        args, start = self.args, time.perf_counter()
        with overriding() as override:  # the log gets our metrics below, together with GRPO's
            override(self._run.reporter, "window", MetricWindow())
            ours = super()._ppo_update(given)
        objective, new_rollout = self._step_objective, self._new_rollout
        self._step_objective = self._new_rollout = None
        assert objective is not None
        theirs = token_metrics(objective.sums_by_batch(), args, self._run.backend.ranks)
        theirs |= self._describe_rollout(*new_rollout) if new_rollout else {}
        theirs |= {"entropy_coef": args.entropy_coef} if args.entropy_coef else {}
        theirs["step_time"] = time.perf_counter() - start
        metrics = combined(ours, theirs)
        self._run.reporter.window.add(metrics)
        self._grpo_names.update(theirs, new_rollout[1].logged if new_rollout else ())
        return metrics

    def _describe_rollout(self, experience: Experience, scores: Scores) -> Metrics:
        """Count a rollout's tokens, keep its episodes for `log_completions`, and return its metrics."""
        args, ranks, rollout = self.args, self._run.backend.ranks, experience.rollout
        if args.include_num_input_tokens_seen == "no":  # GRPO counts them anyway
            prompt_tokens = sum(len(each.prompt.ids) for each in rollout.episodes)
            self.state.num_input_tokens_seen += ranks.count(prompt_tokens + int(rollout.policy_mask.sum()))
        if args.log_completions:
            self._episode_records = completions.episode_records(experience, scores, self._run.rollouts.scorer, ranks)
        metrics = episode_metrics(rollout, scores, self._has_tools, ranks)
        if (cap := args.applied_weight_cap) is not None:
            metrics |= sampling_metrics(experience, cap, ranks)
        return metrics

    def _new_eval_metrics(self) -> EvalMetrics:
        return GRPOEvalMetrics(self._run, self._has_tools, self.state.num_input_tokens_seen)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Log as the main trainer does. With `log_completions`, also show the latest training episodes."""
        window = self._run.reporter.window
        if "reward" in window.history and ("loss" in logs or "train_loss" in logs):
            logs["num_tokens"] = self.state.num_input_tokens_seen
        if "train_loss" in logs:  # as in trl, the summary of the run gets the metrics since the last log line
            logs.update({name: value for name, value in window.drain().items() if name in self._grpo_names})
        super().log(logs, start_time)
        args, step = self.args, self.state.global_step
        if args.log_completions and self._episode_records and self._is_running and step != self._shown_step:
            self._shown_step = step
            if self.is_world_process_zero():
                completions.print_table(self._episode_records[: args.num_completions_to_print], step)
                records = [{"step": step} | each for each in self._episode_records]
                completions.write_table(records, args.output_dir, step)
                tracked = completions.first_of_each_prompt(records) if args.log_unique_prompts else records
                self._trackers.log_table("completions", tracked, step)
