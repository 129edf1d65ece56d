"""PPOTrainer: one update, and the hooks that change it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from torch import Tensor
from transformers import PreTrainedTokenizerBase, TrainerCallback, set_seed
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from ..algorithm.advantages import at_last_token, generalized_advantages, length_adaptive_lambda, move_to_unmasked
from ..algorithm.losses import policy_loss, probability_ratio, value_loss
from ..algorithm.statistics import Moments, whiten
from ..backends import choose_backend
from ..config import PPOConfig
from ..forward.runner import BatchLimits
from ..modeling.critics import critic_metadata
from ..modeling.parts import Model, Name, ScoreModule
from ..models.value_head import PreTrainedModelWrapper
from ..models.wrapper import PolicyAndValueWrapper
from ..reporting import completions
from ..reporting.metrics import OUTSIDE, EvalMetrics, LengthCheck, MetricWindow, PhaseTimer, RatioCheck, rollout_metrics
from ..reporting.trackers import Trackers
from ..rewards.scorer import Scorer
from ..rewards.scores import ScoreScaler, check_scores, refuse_huge_scores
from ..rollout.collector import Collector
from ..rollout.datasets import Row, count_rows
from ..rollout.stopping import StopRules
from ..rollout.toolbox import Toolbox
from ..saving.exports import Exporter
from ..types import Experience, PolicyBatch, Rollout, RolloutEvaluation, Scores, TokenLoss, ValueBatch
from . import assembly
from .balancing import RouterBalancing, balancing_coef
from .checks import (
    check_datasets,
    check_generation_keywords,
    check_optimizer,
    check_step,
    check_tools,
    check_wiring,
    refuse_keywords,
    warn_of_unused_overrides,
)
from .critic_choice import choose_critic
from .critic_methods import CriticMethods
from .critic_work import CriticWork
from .devices import apply_liger, choose_engine, use_one_device
from .evaluator import RolloutEvaluator, check_per_token
from .held_out import HeldOutSampler
from .objective import Objective
from .optimizer_loop import OptimizerLoop
from .precision import settle_precision
from .storage import Storage

FIXED_MODELS = ("policy_model", "value_model", "ref_model", "reward_model")


class PPOTrainer(CriticMethods):
    """Proximal Policy Optimization for language models. The positional parameters are TRL 1.12's.

    Each model may also be given by its Hub id or its folder.

    Args:
        args: The settings.
        processing_class: The policy's tokenizer. Default: the one stored with the policy.
        model: The policy: a language model, with or without a value head.
        ref_model: The reference of the KL penalty. Default: the policy as it is now.
        reward_model: A sequence classifier, or a module with `base_model_prefix` and `score`.
        train_dataset: Rows with `input_ids`, or with a `prompt` of text or chat messages.
        value_model: The critic. Default: a copy of the reward model if that shares the tokenizer, else of the
            policy's backbone with a zeroed head.
        data_collator: Makes `input_ids`, and optionally `attention_mask`, from a list of rows.
        eval_dataset: Held-out rows, or a dict of such sets.
        optimizers: An optimizer over the policy and the critic, and a scheduler.
        callbacks: Trainer callbacks.
        peft_config: An adapter to put on the policy.
        reward_funcs: One or a list of reward functions, models or model ids, as for `GRPOTrainer`.
        reward_processing_classes: For each reward source, its own tokenizer or None.
        rollout_func: `rollout_func(prompts, trainer)` samples in the trainer's place, as for `GRPOTrainer`.
        value_peft_config: An adapter to put on the critic.
        tools: Functions, sync or async, that the policy may call. They need type hints and a docstring.
        environment_factory: Builds an environment, whose public methods are tools, or is a dict of such factories.
    """

    def __init__(
        self,
        args: PPOConfig | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        model: Model | PreTrainedModelWrapper | Name | None = None,
        ref_model: Model | Name | None = None,
        reward_model: Model | ScoreModule | Name | None = None,
        train_dataset: Any = None,
        value_model: Model | ScoreModule | Name | None = None,
        data_collator: Callable | None = None,
        eval_dataset: Any = None,
        optimizers: tuple[Any, Any] = (None, None),
        callbacks: list[TrainerCallback] | None = None,
        peft_config: PeftConfig | None = None,
        *,
        reward_funcs: Any = None,
        reward_processing_classes: Any = None,
        rollout_func: Callable | None = None,
        value_peft_config: PeftConfig | None = None,
        tools: Sequence[Callable] | None = None,
        environment_factory: Callable | Mapping[str, Callable] | None = None,
        **old_keywords: Any,
    ) -> None:
        args = PPOConfig() if args is None else args
        refuse_keywords(args, old_keywords)
        warn_of_unused_overrides(type(self))
        set_seed(args.seed)

        # Check what can be checked before an adapter is put into the user's model.
        policy, shared_head, tokenizer = assembly.open_policy(
            model, processing_class, args, adapted=peft_config is not None
        )
        value_model = assembly.load_critic(value_model, args, adapted=value_peft_config is not None)
        use_one_device(args, [policy, value_model])
        assembly.check_adapters(policy, peft_config, value_peft_config, args)
        ref_model = assembly.check_reference(ref_model, policy, tokenizer, args)
        toolbox = Toolbox(tools, environment_factory, tokenizer, args)
        train_dataset = assembly.training_rows(train_dataset, toolbox, args)
        self.scorer = Scorer(reward_model, reward_funcs, reward_processing_classes, policy, tokenizer, toolbox, args)
        check_wiring(args, bool(self.scorer.sources), rollout_func, train_dataset, eval_dataset)
        readers = [value_model, ref_model, *(source.model for source in self.scorer.models if source.reads_ids)]
        encoder = assembly.prompt_encoder(tokenizer, policy, readers, data_collator, toolbox, args)
        stops = StopRules(tokenizer, policy, args)
        check_tools(toolbox, encoder, policy, rollout_func, args)
        check_datasets(encoder, toolbox, train_dataset, eval_dataset, args)
        aux_coef = balancing_coef(policy, args.router_aux_loss_coef)
        args._derive(None if train_dataset is None else count_rows(train_dataset))
        adapters = peft_config, value_peft_config
        critic = choose_critic(value_model, shared_head, adapters, policy, tokenizer, self.scorer.models, args)
        policy = assembly.adapt_policy(policy, peft_config, args)
        settle_precision(policy, critic, args)

        networks = PolicyAndValueWrapper(policy, critic, tokenizer)
        check_optimizer(optimizers[0], networks, args)
        super().__init__(
            networks, args, data_collator, None, eval_dataset, tokenizer, callbacks=callbacks, optimizers=optimizers
        )
        self.train_dataset = train_dataset  # Trainer would demand max_steps of a stream, and total_episodes will do

        frozen = [source.model for source in self.scorer.models]
        backend = choose_backend(self.accelerator, args, [policy, critic, *frozen, ref_model])
        exporter = Exporter(policy, critic, tokenizer, backend.ranks, args.save_value_model, args.max_shard_size)
        reference = assembly.choose_reference(ref_model, policy, args, sharded=backend.sharded)
        apply_liger(args, [*networks.networks, reference])
        backend.adopt(networks)
        for frozen_model in dict.fromkeys(m for m in (reference, *frozen) if m is not None):
            backend.place_frozen(frozen_model)

        outside = None if rollout_func is None else lambda prompts: rollout_func(prompts, self)
        self.balancing = RouterBalancing(policy, aux_coef, backend) if aux_coef else None
        engine = choose_engine(policy, tokenizer, backend, args)
        self.collector = Collector(engine, encoder, stops, backend.ranks, args, outside, toolbox)
        self.evaluator = RolloutEvaluator(networks, reference, backend, args)
        self._held_out = HeldOutSampler(self.collector, self.scorer, backend, args)
        self.scaler = ScoreScaler(args.normalize_scores, args.score_clip)
        self._window, self._timer, self._ratio_check = MetricWindow(), PhaseTimer(), RatioCheck()
        self._length_check = LengthCheck(args)
        self.attach(backend, Storage(args, exporter, reference if ref_model is None else None, backend))
        self._follow_settings()
        self._trackers = Trackers(self.callback_handler, self.storage.facts.git)
        self.add_callback(self._trackers)
        self.add_callback(completions.CompletionsSchedule(lambda: self.generate_completions(sampling=True)))
        set_seed(args.seed + args.process_index)  # for users' functions that draw random numbers

        self.policy_model, self.value_model = policy, critic
        self.is_peft_model = isinstance(policy, PeftModel)
        self.ref_model = None if self.is_peft_model and ref_model is None else reference
        self.reward_model = frozen[0] if frozen else None
        self.stop_token_id = tokenizer.eos_token_id if args.stop_token == "eos" else args.stop_token_id
        self._finish_construction()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in FIXED_MODELS and vars(self).get(name, value) is not value:  # the new model would be ignored
            raise AttributeError(f"{name} cannot be replaced. Build a new PPOTrainer with it.")
        if name == "stop_token_id" and vars(self).get(name, value) != value:  # which TRL's loop read anew each time
            self.args.stop_token, self.args.stop_token_id = None, value
        super().__setattr__(name, value)

    def _follow_settings(self) -> None:
        super()._follow_settings()
        args, tokenizer, exporter = self.args, self.processing_class, self.storage.exporter
        self.scaler.normalize, self.scaler.clip = args.normalize_scores, args.score_clip
        self.backend.limits = BatchLimits(args.local_rollout_forward_batch_size, args.max_tokens_per_micro_batch)
        toolbox, encoder = self.collector.toolbox, self.collector.encoder
        toolbox.caller.timeout, toolbox.caller.in_threads = args.tool_timeout or None, args.tools_in_threads
        encoder.response_length, encoder.max_length = args.response_length, args.max_prompt_length
        encoder.template_keywords = assembly.template_keywords(toolbox, args)
        if (transform := self.evaluator.kl_transform) is not None:
            transform.estimator, transform.target, transform.horizon = (
                args.kl_estimator,
                args.kl_target,
                args.kl_horizon,
            )
        exporter.with_critic, exporter.max_shard_size = args.save_value_model, args.max_shard_size
        self.collector.stops = StopRules(tokenizer, self.model.policy, args)
        end = asdict(self.collector.stops.response_end(tokenizer))
        critic_metadata(self.model.value_model).update(response_end=end, value_offset=0.0)  # no offset is trained

    # One update

    def run_update(self, rows: list[Row]) -> Mapping[str, float]:
        """Generate, score and learn from one rollout. Trainer's loop calls this once per step.

        Args:
            rows: This process's dataset rows, each with its index.

        Returns:
            The update's metrics.
        """
        self.collector.begin_update(self.state.global_step)
        with self._timer("sample"):
            rollout = self.collector.collect(rows, "train_dataset")
        with self._timer("score"):
            scores = self.scorer.score(rollout, self.state, self.backend)
        return self._learn(rollout, scores)

    def _learn(self, rollout: Rollout, scores: Scores) -> dict[str, float]:
        args, ranks, update = self.args, self.backend.ranks, self.state.global_step
        with self._timer("appraise"):
            old = self.evaluator.evaluate(rollout)
            self.scaler.observe(scores, ranks.sum)
            rewards = self._rewards(rollout, self.scaler.scale(scores), old)
            advantages, returns = self.compute_advantages(rollout, rewards, old)
            check_per_token({"compute_advantages": advantages, "compute_advantages (returns)": returns}, rollout, ranks)
            refuse_huge_scores(scores, returns, rollout, ranks)
        with self._timer("optimise"):
            experience = Experience(rollout, old, advantages, returns)
            loop = OptimizerLoop(self.model, self.model_wrapped, self.backend, args, self.optimizer_step, update)
            metrics = loop.run(
                Objective(experience, args, self.compute_policy_loss, self.compute_value_loss, self.balancing)
            )
        return self._report(experience, scores, metrics)

    def _rewards(self, rollout: Rollout, scores: Scores, old: RolloutEvaluation) -> Tensor:
        rewards = self.compute_rewards(rollout, scores, old)
        check_per_token({"compute_rewards": rewards}, rollout, self.backend.ranks)
        mask = rollout.value_mask & rollout.trained
        return self.whiten(rewards, mask, keep_mean=True) if self.args.whiten_rewards else rewards

    def _report(self, experience: Experience, scores: Scores, metrics: dict[str, float]) -> dict[str, float]:
        rollout, ranks = experience.rollout, self.backend.ranks
        metrics = metrics | rollout_metrics(experience, scores, self.processing_class.eos_token_id, ranks)
        counts = [len(rollout), int(rollout.lengths.sum()), sum(len(sequence.tokens) for sequence in rollout.sequences)]
        episodes, response_tokens, tokens = ranks.sum(torch.tensor(counts)).tolist()
        self.state.episode += episodes
        if self.args.include_num_input_tokens_seen != "no":
            self.state.num_input_tokens_seen += tokens
        if self.evaluator.kl_transform is not None:
            self.evaluator.kl_transform.update(metrics["objective/kl"], episodes)
        self.collector.begin_update(self.state.global_step + 1)
        self._ratio_check.check(metrics.get(OUTSIDE, 0))
        self._length_check.check(rollout, ranks)
        metrics |= self._timer.drain(episodes, response_tokens)
        self._window.add(metrics)
        return metrics

    # Hooks. docs/extending.md has examples.

    def compute_rewards(self, rollout: Rollout, scores: Scores, old: RolloutEvaluation) -> Tensor:
        """Turn scores into per-token rewards: the score at the last position, less the KL penalty at each token.

        Evaluation calls this too. `whiten_rewards` acts on the result.

        Args:
            rollout: This process's episodes.
            scores: Their scores, after `normalize_scores` and `score_clip`.
            old: Their log-probabilities, KL and values.

        Returns:
            `[episodes, tokens]` rewards. Those outside `rollout.value_mask` are ignored.
        """
        along_the_way = move_to_unmasked(scores.per_token, rollout.policy_mask)
        return along_the_way + at_last_token(scores.final, rollout.value_mask) - old.kl_coef * old.kl

    def compute_advantages(self, rollout: Rollout, rewards: Tensor, old: RolloutEvaluation) -> tuple[Tensor, Tensor]:
        """Estimate advantages and returns with GAE(γ, λ), and whiten the advantages.

        Args:
            rollout: This process's episodes.
            rewards: `[episodes, tokens]`, with the KL penalty already subtracted.
            old: Their log-probabilities, KL and values.

        Returns:
            The policy's advantages and the critic's targets, `[episodes, tokens]` each.
        """
        args, alpha = self.args, self.args.lam_length_alpha
        gae = partial(generalized_advantages, rewards, old.values, rollout.value_mask, args.gamma)
        advantages = gae(args.lam if alpha is None else length_adaptive_lambda(rollout.policy_mask.sum(dim=1), alpha))
        returns = gae(args.lam if args.lam_value is None else args.lam_value) + old.values
        return self.whiten(advantages, rollout.policy_mask & rollout.trained), returns

    def compute_policy_loss(self, batch: PolicyBatch) -> TokenLoss | Tensor:
        """Compute PPO's clipped surrogate loss for each token.

        The trainer adds the entropy bonus, the KL loss and importance weights, and averages over the minibatch.

        Args:
            batch: A micro-batch of whole episodes.

        Returns:
            The `[episodes, tokens]` loss, alone or in a `TokenLoss` with metrics.
        """
        args, ratio = self.args, probability_ratio(batch.logprobs, batch.old_logprobs)
        loss, clipped = policy_loss(ratio, batch.advantages, args.cliprange, args._clip_high, args.dual_clip)
        return TokenLoss(loss, {"policy/clipfrac_avg": clipped})

    def compute_value_loss(self, batch: ValueBatch) -> TokenLoss | Tensor:
        """Compute the critic's clipped squared error for each position.

        The trainer averages it over the minibatch, and weighs it by `vf_coef`.

        Args:
            batch: A micro-batch of whole episodes.

        Returns:
            The `[episodes, tokens]` loss, alone or in a `TokenLoss` with metrics.
        """
        loss, clipped = value_loss(batch.values, batch.old_values, batch.returns, self.args.cliprange_value)
        return TokenLoss(loss, {"val/clipfrac_avg": clipped})

    def whiten(self, values: Tensor, mask: Tensor, keep_mean: bool = False) -> Tensor:
        """Standardise over the whole rollout, on all processes. For `compute_rewards` and `compute_advantages`.

        Args:
            values: This process's numbers.
            mask: True at those that count.
            keep_mean: Whether to add the mean back.

        Returns:
            The standardised values, and 0 where masked.
        """
        return whiten(values, mask, keep_mean=keep_mean, total=self.backend.ranks.sum)

    # Running

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, ignore_keys_for_eval: Any = None
    ) -> TrainOutput:
        """Run the whole job.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or True for the newest whole one in `output_dir`.
                `"auto"` is that too, but starts afresh if there is none.
            trial: As in Trainer.
            ignore_keys_for_eval: As in Trainer.

        Returns:
            The number of updates, the mean loss and the run's speed.
        """
        if not self.scorer.sources:
            raise ValueError("train() needs a reward_model or reward_funcs. Without one, pass scores to step().")
        return super().train(resume_from_checkpoint, trial, ignore_keys_for_eval)

    def generate(
        self, queries: Sequence[Any], *, max_new_tokens: int | None = None, return_prompt: bool = False, **kwargs: Any
    ) -> list[Tensor]:
        """Sample a response to each prompt.

        Args:
            queries: The token ids of each prompt.
            max_new_tokens: The most tokens in a response. Default: `response_length`.
            return_prompt: Whether each result starts with its prompt.
            kwargs: `top_k`, `top_p` and `min_p` replace the config's. Other keywords of transformers' `generate` are
                accepted only where they repeat the config.

        Returns:
            The ids of each response, with its stop token and without padding.
        """
        filters = check_generation_keywords(kwargs, max_new_tokens, self.args, self.collector.stop_ids)
        self.prepare_models()
        with self._timer("sample") if not self.is_in_train else nullcontext():
            responses = self.collector.generate(queries, max_new_tokens or self.args.response_length, filters)
        results = []
        for query, response in zip(map(torch.as_tensor, queries), responses, strict=True):
            tokens = torch.tensor(response, device=query.device)
            results.append(torch.cat([query, tokens]) if return_prompt else tokens)
        return results

    def step(
        self,
        queries: Sequence[Any],
        responses: Sequence[Any],
        scores: Sequence[Any],
        response_masks: Sequence[Any] | None = None,
    ) -> dict[str, float]:
        """Run one update on the given episodes. It counts, logs, evaluates and saves like one of `train()`.

        Args:
            queries: The token ids of each prompt.
            responses: The token ids of each response, without its prompt or padding.
            scores: For each response a number, or one for each of its tokens.
            response_masks: For each response, 0 at the tokens that came from a tool or an environment, else 1.

        Returns:
            The update's metrics.
        """
        self.prepare_models()
        with self.backend.ranks.together():
            check_step(self.args, len(queries))
            rollout = self.collector.from_tensors(queries, responses, response_masks)
            checked = self.scorer.finish(check_scores(scores, rollout, "`scores`"), rollout)
        return self.step_loop.step(lambda: self._learn(rollout, checked)) | {"episode": self.state.episode}

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Log as Trainer does, and add PPO's metrics to its line for the latest updates."""
        if "learning_rate" in logs and "loss" in logs:
            logs.update(self._window.drain(), lr=logs["learning_rate"], episode=self.state.episode)
        super().log(logs, start_time)

    def weights_changed(self) -> None:
        """Have the engine take up the policy's weights again. Call it if you change them between updates yourself."""
        self.collector.weights_changed()

    def critic_work(self) -> CriticWork:
        """Return what fits and measures the critic, with the run's present state."""
        return CriticWork(self._held_out, self.evaluator, self._rewards, self.scaler, self.state)

    def run_state(self) -> dict[str, Any]:
        """Return the counters and running statistics that a checkpoint keeps, as JSON values."""
        transform = self.evaluator.kl_transform
        return {
            "episode": self.state.episode,
            "kl_transform": transform and transform.state_dict(),
            "score_moments": list(self.scaler.moments),
            "unlogged_metrics": self._window.history,
        }

    def load_run_state(self, state: dict[str, Any] | None) -> None:
        """Take up `state`, which `run_state` returned, or with None start afresh."""
        args, state = self.args, state or {}
        self.state.episode, self._window.history = state.get("episode", 0), state.get("unlogged_metrics", {})
        self.scaler = ScoreScaler(args.normalize_scores, args.score_clip)
        if state:
            self.collector.begin_update(self.state.global_step)
            self.scaler.moments = Moments(*state["score_moments"] if args.normalize_scores else ())
        if self.evaluator.kl_transform is not None:
            self.evaluator.kl_transform.load_state_dict(state.get("kl_transform") or {"coef": args.kl_coef})

    # Evaluation and sampled completions

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Sample and score responses to every row of `dataloader`, for Trainer's `evaluate`. Returns their metrics."""
        if not self.scorer.sources:
            raise ValueError("evaluate() needs a reward_model or reward_funcs to score with.")
        self.prepare_models()
        self.callback_handler.eval_dataloader = dataloader
        evaluation = EvalMetrics(self.args, self.backend.ranks)
        for rollout, scores in self._held_out.for_evaluation(dataloader, self.state):
            assert scores is not None
            old = self.evaluator.evaluate(rollout)
            evaluation.add(rollout, scores, old, self.compute_rewards(rollout, self.scaler.scale(scores), old))
            self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        if not (count := evaluation.count()):
            raise ValueError("eval_dataset has no rows.")
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in evaluation.metrics().items()}
        return EvalLoopOutput(predictions=None, label_ids=None, metrics=metrics, num_samples=count)

    def generate_completions(self, sampling: bool = False) -> list[dict[str, Any]]:
        """Print, save and track nearly greedy completions of the eval set.

        Without an eval set they are of the first batch of training prompts.

        Args:
            sampling: Whether to take only the first batch of each set.

        Returns:
            One row for each prompt, with its `step`, `query`, `model response` and `score`.
        """
        self.prepare_models()
        args, step = self.args, self.state.global_step
        records = self._held_out.completions(self.train_dataset, self._eval_rows, self.state, sampling)
        if records and self.is_world_process_zero():
            completions.print_records(records[: args.num_completions_to_print], step)
            completions.write_records(records, args.output_dir, step)
            self._trackers.log_completions(records, step)
        return records
