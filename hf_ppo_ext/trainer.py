"""PPOTrainer: the wiring, and the order of the phases."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import TrainerCallback, set_seed
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from .algorithm.statistics import Moments
from .config import PPOConfig
from .distributed.backends import choose_backend
from .models import assembly
from .models.architectures import Model, context_window, vocabulary_size
from .models.wrapper import PolicyAndValueWrapper
from .reporting import completions
from .reporting.metrics import Evaluation, MetricWindow, PhaseClock, RatioWatch, rollout_metrics
from .reporting.trackers import Trackers
from .rewards.scorer import Scorer
from .rewards.scores import Scores, check_scores
from .rollout.collector import Collector
from .rollout.datasets import Row, count_rows, evaluation_loader
from .rollout.episodes import Episodes
from .rollout.prompts import PromptEncoder
from .saving.exports import Exporter
from .trainer_checks import check_datasets, check_generation_keywords, check_optimizer, check_wiring, refuse_keywords
from .trainer_loop import OnPolicyTrainer
from .update.experience import Appraiser
from .update.objective import DEVIATION, Objective
from .update.optimise import Epochs


class _Wired:
    """A model that the trainer is built around. Assigning another would have no effect, so that is refused."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, trainer: Any, owner: type) -> Model:
        return self if trainer is None else vars(trainer).get(self.name)

    def __set__(self, trainer: Any, model: Model) -> None:
        if vars(trainer).setdefault(self.name, model) is not model:
            raise AttributeError(f"{self.name} cannot be replaced. Build a new PPOTrainer with it.")


class PPOTrainer(OnPolicyTrainer):
    """Proximal Policy Optimization for causal language models. The positional parameters are TRL 1.12's.

    Args:
        args: The settings.
        processing_class: The policy's tokenizer. Default: the one stored with the policy.
        model: The policy: a causal language model, its id, or an `AutoModelForCausalLMWithValueHead`.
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
    """

    policy_model, value_model, ref_model, reward_model = _Wired(), _Wired(), _Wired(), _Wired()

    def __init__(
        self,
        args: PPOConfig | None = None,
        processing_class: Any = None,
        model: Any = None,
        ref_model: Model = None,
        reward_model: Model = None,
        train_dataset: Any = None,
        value_model: Model = None,
        data_collator: Callable | None = None,
        eval_dataset: Any = None,
        optimizers: tuple[Any, Any] = (None, None),
        callbacks: list[TrainerCallback] | None = None,
        peft_config: Any = None,
        *,
        reward_funcs: Any = None,
        reward_processing_classes: Any = None,
        rollout_func: Callable | None = None,
        value_peft_config: Any = None,
        **old_keywords: Any,
    ) -> None:
        args = PPOConfig() if args is None else args
        refuse_keywords(args, old_keywords)
        set_seed(args.seed)

        # Check what can be checked before an adapter is put into the user's model.
        policy, shared_head, tokenizer = assembly.open_policy(model, processing_class, args)
        assembly.check_adapters(policy, peft_config, value_peft_config, args)
        ref_model = assembly.check_reference(ref_model, policy, tokenizer, args)
        self.scorer = Scorer(reward_model, reward_funcs, reward_processing_classes, policy, tokenizer, args)
        check_wiring(args, bool(self.scorer.sources), rollout_func, train_dataset, eval_dataset)
        id_readers = [source.model for source in self.scorer.models if source.reads_ids]
        windows = [context_window(m) for m in (policy, value_model, ref_model, *id_readers) if m is not None]
        encoder = PromptEncoder(
            tokenizer,
            vocabulary_size(policy),
            min(filter(None, windows), default=None),
            args.response_length,
            args.max_prompt_length,
            data_collator,
            args.chat_template_kwargs if isinstance(args.chat_template_kwargs, dict) else {},
        )
        check_datasets(encoder, train_dataset, eval_dataset, args)
        args._derive(None if train_dataset is None else count_rows(train_dataset))
        critic = assembly.choose_critic(
            value_model, shared_head, value_peft_config, policy, tokenizer, self.scorer.models
        )
        policy = assembly.adapt_policy(policy, peft_config, args)

        networks = PolicyAndValueWrapper(policy, critic, tokenizer)
        check_optimizer(optimizers[0], networks, args)
        super().__init__(
            networks, args, data_collator, None, eval_dataset, tokenizer, callbacks=callbacks, optimizers=optimizers
        )
        self.train_dataset = train_dataset  # Trainer would demand max_steps of a stream, and total_episodes will do

        frozen = [source.model for source in self.scorer.models]
        self.backend = choose_backend(self.accelerator, args, [policy, critic, *frozen, ref_model])
        exporter = Exporter(policy, critic, tokenizer, self.backend.ranks, args.save_value_model, args.max_shard_size)
        reference = assembly.choose_reference(ref_model, policy, args, sharded=self.backend.sharded)
        self.backend.adopt(networks)
        for frozen_model in dict.fromkeys(m for m in (reference, *frozen) if m is not None):
            self.backend.place_frozen(frozen_model)

        outside = None if rollout_func is None else lambda prompts: rollout_func(prompts, self)
        self.collector = Collector(policy, encoder, self.backend, args, outside)
        self.appraiser = Appraiser(networks, reference, self.backend, args)
        self._window, self._clock, self._ratio_watch = MetricWindow(), PhaseClock(), RatioWatch()
        self._set_up_loop()
        self._set_up_saving(exporter, reference if ref_model is None else None)
        self._trackers = Trackers(self.callback_handler, self._facts.git)
        self.add_callback(self._trackers)
        self.add_callback(completions.CompletionsSchedule(lambda: self.generate_completions(sampling=True)))
        set_seed(args.seed + args.process_index)  # for users' functions that draw random numbers

        self.policy_model, self.value_model = policy, critic
        self.is_peft_model = isinstance(policy, PeftModel)
        self.ref_model = None if self.is_peft_model and ref_model is None else reference
        self.reward_model = frozen[0] if frozen else None
        self.stop_token_id = tokenizer.eos_token_id if args.stop_token == "eos" else args.stop_token_id

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, ignore_keys_for_eval: Any = None
    ) -> TrainOutput:
        """Run the whole job. `resume_from_checkpoint` is a folder, or True for the newest whole checkpoint."""
        if not self.scorer.sources:
            raise ValueError("train() needs a reward_model or reward_funcs. Without one, pass scores to step().")
        return super().train(resume_from_checkpoint, trial, ignore_keys_for_eval)

    # One update

    def _update_on(self, rows: list[Row]) -> tuple[float, int]:
        self.collector.begin_update(self.state.global_step)
        with self._clock("sample"):
            episodes = self.collector.collect(rows, "train_dataset")
        with self._clock("score"):
            scores = self.scorer.score(episodes, self.state, self.backend)
        return self._learn_from(episodes, scores)

    def _learn_from(self, episodes: Episodes, scores: Scores) -> tuple[float, int]:
        args, ranks, update = self.args, self.backend.ranks, self.state.global_step
        epochs = Epochs(episodes, self.model, self.model_wrapped, self.backend, args, update)
        with self._clock("appraise"):  # values and the KL penalty
            self.appraiser.scaler.observe(scores, ranks.sum)
            experience = self.appraiser.appraise(episodes, scores, unvalued=epochs.rows_valued_here)
        with self._clock("optimise"):
            objective = Objective(experience, args, ranks.sum)
            metrics = epochs.run(objective, self._optimizer_step)

        metrics |= rollout_metrics(experience, objective.returns, self.processing_class.eos_token_id, ranks)
        count, response_tokens, all_tokens = ranks.sum(episodes.counts()).tolist()
        if self.appraiser.kl_transform is not None:
            self.appraiser.kl_transform.update(metrics["objective/kl"], count)
        self.state.episode += count
        self.collector.begin_update(update + 1)
        self._ratio_watch.check(metrics.get(DEVIATION, 0), self.model, self.accelerator.mixed_precision)
        self._latest_metrics = metrics | self._clock.drain(count, response_tokens)
        self._window.add(self._latest_metrics)
        return metrics["loss"], all_tokens

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "learning_rate" in logs and "loss" in logs:  # Trainer's line for the latest updates
            logs.update(self._window.drain(), lr=logs["learning_rate"], episode=self.state.episode)
        super().log(logs, start_time)

    def _run_state(self) -> dict[str, Any]:
        transform = self.appraiser.kl_transform
        return {
            "episode": self.state.episode,
            "kl_transform": transform and transform.state_dict(),
            "score_moments": list(self.appraiser.scaler.moments),
            "unlogged_metrics": self._window.history,
        }

    def _restore_run_state(self, state: dict[str, Any] | None) -> None:
        self.appraiser.reset()
        self.state.episode, self._window.history = (state["episode"], state["unlogged_metrics"]) if state else (0, {})
        if state is None:
            return
        self.collector.begin_update(self.state.global_step)
        if self.args.normalize_scores:
            self.appraiser.scaler.moments = Moments(*state["score_moments"])
        if self.args.kl_target is not None and self.appraiser.kl_transform is not None and state["kl_transform"]:
            self.appraiser.kl_transform.load_state_dict(state["kl_transform"])

    # A user's own loop

    def generate(
        self, queries: Sequence[Any], *, max_new_tokens: int | None = None, return_prompt: bool = False, **kwargs: Any
    ) -> list[Tensor]:
        """Sample a response, with its stop token, to each sequence of token ids."""
        check_generation_keywords(kwargs, max_new_tokens, self.args, self.collector.stop_ids)
        self._ready_to_run()
        with self._clock("sample") if not self.is_in_train else nullcontext():
            responses = self.collector.generate(queries, max_new_tokens or self.args.response_length)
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
        """One update on the given episodes. It counts, logs, evaluates and saves like one of `train()`.

        Args:
            queries: The token ids of each prompt.
            responses: The token ids of each response, without its prompt or padding.
            scores: For each response a number, or one for each of its tokens.
            response_masks: For each response, 0 at the tokens that came from a tool or an environment, else 1.

        Returns:
            The update's metrics.
        """
        self._ready_to_run()
        with self.backend.ranks.together():
            episodes = self.collector.from_tensors(queries, responses, response_masks)
            checked = self.scorer.finish(check_scores(scores, episodes, "`scores`"), episodes)
            if len(episodes) < self.args.num_mini_batches:
                raise ValueError(f"step() got {len(episodes)} episodes for {self.args.num_mini_batches} minibatches.")
        self._enter_own_loop()
        optimizer_metrics = self._own_step(lambda: self._learn_from(episodes, checked))
        return {**self._latest_metrics, **optimizer_metrics, "episode": self.state.episode}

    # Watching

    def _watch(
        self, batches: Iterable[list[Row]], source: str, temperature: float
    ) -> Iterator[tuple[Episodes, Scores | None]]:
        """Sample and score batches of rows without a trace in training."""
        self._ready_to_run()
        rows_per_batch = self.args.per_device_eval_batch_size * self.backend.ranks.size
        for number, rows in enumerate(batches):
            with self.collector.watching(number * rows_per_batch, temperature):
                episodes = self.collector.collect(rows, source)
                scores = self.scorer.score(episodes, self.state, self.backend) if self.scorer.sources else None
            yield episodes, scores

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        if not self.scorer.sources:
            raise ValueError("evaluate() needs a reward_model or reward_funcs to score with.")
        self.callback_handler.eval_dataloader = dataloader
        evaluation = Evaluation(self.args, self.backend.ranks)
        for episodes, scores in self._watch(dataloader, "eval_dataset", self.args.temperature):
            assert scores is not None
            evaluation.add(self.appraiser.appraise(episodes, scores))
            self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        if not (count := evaluation.count()):
            raise ValueError("eval_dataset has no rows.")
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in evaluation.metrics().items()}
        return EvalLoopOutput(predictions=None, label_ids=None, metrics=metrics, num_samples=count)

    def generate_completions(self, sampling: bool = False) -> list[dict[str, Any]]:
        """Print, keep and track nearly greedy completions of the eval set, or with `sampling` of its first batch.

        Without an eval set they are of the first batch of training prompts. Returns them.
        """
        args, ranks, step = self.args, self.backend.ranks, self.state.global_step
        sets = self.eval_dataset if isinstance(self.eval_dataset, dict) else {"eval_dataset": self.eval_dataset}
        if self.eval_dataset is None:
            sets, sampling = {} if self.train_dataset is None else {"train_dataset": self.train_dataset}, True
        records: list[dict[str, Any]] = []
        for name, dataset in sets.items():
            batches = itertools.islice(
                evaluation_loader(dataset, args.per_device_eval_batch_size, ranks), 1 if sampling else None
            )
            for episodes, scores in self._watch(batches, name, completions.TEMPERATURE):
                shares = ranks.gather(completions.to_records(episodes, scores, self.processing_class, step))
                records += [record for row in itertools.zip_longest(*shares) for record in row if record]
        if records and self.is_world_process_zero():
            completions.print_records(records[: args.num_completions_to_print], step)
            completions.write_records(records, args.output_dir, step)
            self._trackers.log_completions(records, step)
        return records
