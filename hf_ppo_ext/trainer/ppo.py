"""PPOTrainer: one update, the hooks that change it, and the trainer's public methods."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig
from torch import Tensor
from transformers import PreTrainedTokenizerBase, TrainerCallback
from transformers.trainer_utils import EvalLoopOutput
from trl.trainer import utils as trl_utils

from ..algorithm.advantages import at_last_token, generalized_advantages, length_adaptive_lambda, move_to_unmasked
from ..algorithm.losses import dppo_loss, policy_loss, probability_ratio, sao_loss, value_loss
from ..algorithm.statistics import whiten
from ..config import PPOConfig
from ..config.stages import ReturnSettings, RewardSettings, UpdateSettings
from ..critic.fitting.fitter import CONTINUATIONS, PREFIXES, CriticFitter
from ..critic.fitting.settings import DEFAULT_EPISODES, FitSettings
from ..forward.cpu import freed_memory_kept
from ..modeling.parts import Model, Name, ScoreModule
from ..reporting import completions
from ..reporting.metrics import EvalMetrics
from ..reports import CriticFit, CriticReport, Target
from ..rewards.scores import check_scores
from ..run.ahead import DrawRows
from ..run.build import build_run
from ..types import PolicyBatch, Rollout, RolloutEvaluation, Row, Scores, TokenLoss, ValueBatch
from ..update.calibration import ValueHeadRule
from ..update.objective import Hooks
from ..update.optimizer_loop import OptimizerLoop
from ..update.signal import all_alike
from ..utils.seeds import global_random_state_kept
from ..wrappers.value_head import PreTrainedModelWrapper
from .bridge import TrainerBridge
from .checks import check_generation_keywords, check_step, refuse_keywords, warn_of_unused_overrides
from .trl.attributes import trl_attributes, use_logging_dir
from .trl.keywords import take_older_names

FIXED_MODELS = ("policy_model", "value_model", "ref_model", "reward_model", "policy", "ref_policy")
MIN_FINAL_PREFIXES, EPISODES_PER_FINAL_PREFIX = 16, 64  # so that measuring costs about half as much as fitting


class PPOTrainer(TrainerBridge):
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
            policy's backbone with a new head, which is calibrated on every rollout.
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
        gym_factory: Builds an environment that answers each turn, with Gymnasium's `reset` and `step` on text.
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
        gym_factory: Callable | None = None,
        **old_keywords: Any,
    ) -> None:
        args, processing_class, model, ref_model = take_older_names(
            old_keywords, args=args, processing_class=processing_class, model=model, ref_model=ref_model
        )
        args = PPOConfig() if args is None else args
        refuse_keywords(args, old_keywords)
        warn_of_unused_overrides(type(self))
        build = partial(
            build_run,
            args,
            model=model,
            ref_model=ref_model,
            value_model=value_model,
            processing_class=processing_class,
            peft_config=peft_config,
            value_peft_config=value_peft_config,
            reward_model=reward_model,
            reward_funcs=reward_funcs,
            reward_processing_classes=reward_processing_classes,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            data_collator=data_collator,
            tools=tools,
            environment_factory=environment_factory,
            gym_factory=gym_factory,
            rollout_func=None if rollout_func is None else lambda prompts: rollout_func(prompts, self),
        )
        stock = {"data_collator": data_collator, "eval_dataset": eval_dataset, "callbacks": callbacks}
        super().__init__(args, build, self._update, self._final_fit, optimizers=optimizers, **stock)
        self.add_callback(completions.CompletionsSchedule(lambda: self.generate_completions(sampling=True)))
        use_logging_dir(self.callback_handler.callbacks, args.logging_dir)
        self.__dict__.update(trl_attributes(self.parts.run))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in FIXED_MODELS and vars(self).get(name, value) is not value:  # the new model would be ignored
            raise AttributeError(f"{name} cannot be replaced. Build a new PPOTrainer with it.")
        if name == "stop_token_id" and vars(self).get(name, value) != value:  # scripts may set it, as TRL allowed
            self.args.stop_token, self.args.stop_token_id = None, value
        super().__setattr__(name, value)

    # One update

    def _update(self, draw: DrawRows) -> dict[str, float]:
        """Sample, score and learn from one rollout of this process's rows. Trainer's loop calls this once per step."""
        run, state = self.parts.run, self.state
        run.rollouts.begin_update(state.global_step)
        rollout, scores = run.ahead.take(draw, state) or self._collect(draw(state.global_step))
        return self._learn(
            rollout, scores, partial(run.ahead.collect_during, draw, state) if self.args.max_staleness else None
        )

    def _collect(self, rows: Sequence[Row]) -> tuple[Rollout, Scores]:
        rollouts, timer = self.parts.run.rollouts, self.parts.run.update.timer
        with timer("sample"):
            rollout = rollouts.source.collect(rollouts.training_request(rows))
        with timer("score"):
            return rollout, rollouts.score(rollout, self.state)

    def _learn(self, rollout: Rollout, scores: Scores, overlap: Callable | None = None) -> dict[str, float]:
        run, step, settings = self.parts.run, self.state.global_step, UpdateSettings.of(self.args)
        hooks = Hooks(self.compute_rewards, self.compute_advantages, self.compute_policy_loss, self.compute_value_loss)
        optimizer = self.parts.optimizer_step, self.parts.averaging.restart
        loop = OptimizerLoop(run.networks, self.model_wrapped, run.backend, settings, *optimizer, step)
        head = run.update.calibration if self._calibrates else ValueHeadRule(run.backend)
        metrics = run.update.learn(rollout, scores, hooks, head, loop, self.state, overlap)
        run.rollouts.begin_update(step + 1)
        return run.update.finish(metrics)

    @property
    def _calibrates(self) -> bool:
        """Whether the head is solved for by least squares: it is new, it should learn, and that is its loss."""
        has_own_loss = getattr(self.compute_value_loss, "__func__", None) is not PPOTrainer.compute_value_loss
        learns = bool(self.args.applied_value_rate and self.args.vf_coef)
        return self.parts.run.update.calibration.is_on and learns and not has_own_loss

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

        If all episodes have the same return, there is no learning signal, and the whitened advantages are 0.

        Args:
            rollout: This process's episodes.
            rewards: `[episodes, tokens]`, with the KL penalty already subtracted.
            old: Their log-probabilities, KL and values.

        Returns:
            The policy's advantages and the critic's targets, `[episodes, tokens]` each.
        """
        args, alpha, mask = self.args, self.args.lam_length_alpha, rollout.policy_mask & rollout.trained
        values = old.values if args.value_bounds is None else old.values.clamp(*args.value_bounds) * rollout.value_mask
        gae = partial(generalized_advantages, rewards, values, rollout.value_mask, args.gamma)
        advantages = gae(args.lam if alpha is None else length_adaptive_lambda(rollout.policy_mask.sum(dim=1), alpha))
        default_lam = 1.0 if self._calibrates else args.lam
        returns = gae(default_lam if args.lam_value is None else args.lam_value) + values
        if not args.whiten_advantages:
            return advantages * mask, returns
        if all_alike(rollout, rewards, args.gamma, self.parts.run.backend.ranks):  # whitening would blow up noise
            return rollout.zeros(), returns
        return self.whiten(advantages, mask), returns

    def compute_policy_loss(self, batch: PolicyBatch) -> TokenLoss | Tensor:
        """Compute for each token PPO's clipped surrogate loss, or the variant that `policy_loss` names.

        The trainer adds the entropy bonus, the KL loss and importance weights, and averages over the minibatch.

        Args:
            batch: A micro-batch of whole episodes.

        Returns:
            The `[episodes, tokens]` loss, alone or in a `TokenLoss` with metrics.
        """
        args, ratio = self.args, probability_ratio(batch.logprobs, batch.old_logprobs)
        limits = args.cliprange, args.clip_high
        if args.policy_loss == "sao":
            loss, clipped = sao_loss(
                ratio, probability_ratio(batch.logprobs, batch.sampler_logprobs), batch.advantages, *limits
            )
        elif args.policy_loss == "dppo":
            loss, clipped = dppo_loss(
                batch.logprobs, batch.old_logprobs, batch.sampler_logprobs, batch.advantages, *limits, args.dual_clip
            )
        else:
            loss, clipped = policy_loss(ratio, batch.advantages, *limits, args.dual_clip)
        return TokenLoss(loss, {"policy/clipfrac_avg": clipped})

    def compute_value_loss(self, batch: ValueBatch) -> TokenLoss | Tensor:
        """Compute the critic's clipped squared error for each position.

        The trainer averages it over the minibatch, and weighs it by `vf_coef`.

        Args:
            batch: A micro-batch of whole episodes.

        Returns:
            The `[episodes, tokens]` loss, alone or in a `TokenLoss` with metrics.
        """
        clip = self.args.cliprange_value * batch.scale
        loss, clipped = value_loss(batch.values, batch.old_values, batch.returns, clip)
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
        return whiten(values, mask, keep_mean=keep_mean, total=self.parts.run.backend.ranks.sum)

    # The user's own loop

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
        self.parts.prepare_models()
        run = self.parts.run
        sampling = run.rollouts.user_sampling()
        filters = check_generation_keywords(
            kwargs, max_new_tokens, self.args, sampling.request.stops.ids(sampling.serves_chats)
        )
        with nullcontext() if self.is_in_train else run.update.timer("sample"):
            responses = sampling.generate(queries, max_new_tokens or self.args.response_length, filters)
        pairs = zip(map(torch.as_tensor, queries), responses, strict=True)
        return [
            torch.tensor([*query.tolist(), *ids] if return_prompt else ids, device=query.device) for query, ids in pairs
        ]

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
        self.parts.prepare_models()
        rollouts = self.parts.run.rollouts
        with rollouts.backend.ranks.together():
            check_step(self.args, len(queries))
            rollout = rollouts.user_sampling().rollout(queries, responses, response_masks)
            checked = rollouts.scorer.finish(
                check_scores(scores, rollout, "`scores`"), rollout, RewardSettings.of(self.args)
            )
        return self.parts.take_step(lambda: self._learn(rollout, checked)) | {"episode": self.state.episode}

    def weights_changed(self) -> None:
        """Make the sampling engine reload the policy's weights. Call it if you change them between updates yourself."""
        self.parts.run.rollouts.weights_changed()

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
        args, rollouts, update = self.args, self.parts.run.rollouts, self.parts.run.update
        if not rollouts.scorer.sources:
            raise ValueError("evaluate() needs a reward_model or reward_funcs to score with.")
        self.parts.prepare_models()
        self.callback_handler.eval_dataloader = dataloader
        evaluation, settings = EvalMetrics(args, rollouts.backend.ranks), ReturnSettings.of(args)
        for rollout, scores in rollouts.held_out(
            dataloader, "eval_dataset", self.state, args.eval_temperature, args.eval_group_size
        ):
            old = update.evaluator.evaluate(rollout, settings)
            evaluation.add(rollout, scores, old, self.compute_rewards(rollout, update.scale(scores, settings), old))
            self.control = self.callback_handler.on_prediction_step(args, self.state, self.control)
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
        self.parts.prepare_models()
        args, step, held_out = self.args, self.state.global_step, self.parts.trl.eval_rows(self.eval_dataset)
        records = self.parts.run.rollouts.completions(self.train_dataset, held_out, self.state, sampling)
        if records and self.is_world_process_zero():
            completions.print_records(records[: args.num_completions_to_print], step)
            completions.write_records(records, args.output_dir, step)
            self.parts.trackers.log_completions(records, step)
        return records

    # The critic

    def fit_critic(
        self,
        episodes: int | None = None,
        *,
        dataset: Any = None,
        target: Target | None = None,
        learning_rate: float | None = None,
        batch_size: int = FitSettings.batch_size,
        max_epochs: int = FitSettings.max_epochs,
        held_out_share: float = FitSettings.held_out_share,
        exploration_temperature: float | None = None,
        layer_decay: float = FitSettings.layer_decay,
        use_context: bool = True,
    ) -> CriticFit:
        """Sample from the policy as it is, score, and fit the critic. The policy and the run's state stay as they are.

        Args:
            episodes: How many to sample. Default: 4,096.
            dataset: The prompts. Default: `train_dataset`. For a trainer with no reward source, rows that also have a
                `completion` and its `score`.
            target: `"score"` is the final score without the KL penalty, for publishing. `"returns"` is what PPO's
                critic learns, for value pre-training. Default: `"returns"` before the first update, and then `"score"`.
            learning_rate: Where AdamW's linear decay starts. Default: 0.12 / the hidden size, or five times that for
                an adapter or a head alone.
            batch_size: Episodes in an optimizer step, over all processes.
            max_epochs: The most passes. The fit ends early once its held-out error has been clearly worse for a pass.
            held_out_share: The share of the episodes that decides when to stop, and which weights to keep.
            exploration_temperature: Most episodes sample their first tokens at this temperature, and only what follows
                is learnt. A value above the policy's shows the critic rare states. Default: off.
            layer_decay: Each layer's learning rate, as a share of that of the layer above it.
            use_context: Whether the critic reads `critic_context`. False fits one that needs none, for publishing.

        Returns:
            The held-out errors. They also go on the critic's card.
        """
        sizes = batch_size, max_epochs, held_out_share
        settings = FitSettings(
            episodes, target, learning_rate, *sizes, exploration_temperature, layer_decay, use_context
        )
        if dataset is None:
            dataset = self.parts.trl.pooled_training_rows(self.train_dataset, episodes or DEFAULT_EPISODES)
        if dataset is None:
            raise ValueError("fit_critic needs prompts. Pass a dataset, or give the trainer a train_dataset.")
        with self._critic_fitter() as fitter:
            result = fitter.fit(dataset, settings)
            self.parts.averaging.restart(self.model.value_model.parameters())
        self.parts.storage.facts.critic_fit, self.parts.storage.facts.critic_report = result, None
        return result

    def evaluate_critic(
        self,
        eval_dataset: Any = None,
        *,
        prefixes: int = PREFIXES,
        continuations: int = CONTINUATIONS,
        target: Target | None = None,
    ) -> CriticReport:
        """Measure the critic on held-out prompts, against the mean outcome of several continuations of each prefix.

        Args:
            eval_dataset: The prompts, or the name of one of the trainer's sets. Default: its only or first one. For a
                trainer with no reward source, scored responses, all of which are used.
            prefixes: The most prefixes to measure at each place: the start, the middle and the end of a response.
            continuations: How many are sampled from each prefix.
            target: The outcome, as for `fit_critic`. Default: what the critic has last learnt.

        Returns:
            The figures, which print as a table. They also go on the critic's card.
        """
        names = list(self.eval_dataset) if isinstance(self.eval_dataset, dict) else []
        if isinstance(eval_dataset, str) and eval_dataset not in names:
            raise ValueError(f"There is no eval set {eval_dataset!r}. Pass a dataset, or one of the names {names}.")
        dataset = self.eval_dataset if isinstance(eval_dataset, str) else eval_dataset
        if eval_dataset is None:
            dataset = self.parts.trl.pooled_eval_rows(self.eval_dataset)
        if isinstance(dataset, dict):
            dataset = dataset[eval_dataset if isinstance(eval_dataset, str) else next(iter(dataset))]
        if dataset is None:
            raise ValueError("evaluate_critic needs held-out prompts. Pass an eval_dataset.")
        with self._critic_fitter() as fitter:
            report = self.parts.storage.facts.critic_report = fitter.evaluate(dataset, target, prefixes, continuations)
        return report

    @contextmanager
    def _critic_fitter(self) -> Iterator[CriticFitter]:
        run, device = self.parts.run, self.args.device
        self.parts.prepare_models()
        with freed_memory_kept(device), self.parts.averaging.averaged(), global_random_state_kept(device):
            yield CriticFitter(run.networks, run.rollouts, run.update, self.state, self.compute_rewards)

    def _final_fit(self) -> None:
        """Fit the critic on `final_value_episodes`, and evaluate it. Either may fail, so save before each."""
        episodes = self.args.final_value_episodes
        self.save_model()
        self.fit_critic(episodes, target="score")
        self.save_pretrained(self.args.output_dir)
        if self.parts.trl.eval_rows(self.eval_dataset) is not None:
            self.evaluate_critic(prefixes=min(PREFIXES, max(MIN_FINAL_PREFIXES, episodes // EPISODES_PER_FINAL_PREFIX)))
            self.create_model_card()

    # Saving and publishing

    def save_pretrained(self, save_directory: str | os.PathLike) -> None:
        """Write the policy, its tokenizer and card, and with `save_value_model` the critic. Never pushes.

        Args:
            save_directory: The folder. The critic goes to `_value_model/` inside it.
        """
        self.parts.run.follow_settings()
        with self.parts.averaging.averaged():
            self.parts.storage.export(Path(save_directory), self.state)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save as `save_pretrained` does. As in Trainer, also push if `push_to_hub=True`.

        Args:
            output_dir: The folder. Default: the config's.
        """
        folder = Path(output_dir or self.args.output_dir)
        self.save_pretrained(folder)
        if self.args.push_to_hub and not _internal_call:
            if not self.parts.storage.is_output_dir(folder):
                self.save_pretrained(self.args.output_dir)
            self._push("Model save")

    def create_model_card(self, **kwargs: Any) -> None:
        """Write the cards of the policy and the critic to `output_dir`, unless it holds other weights than these.

        Args:
            kwargs: Such as `dataset_name`, `tags`, `license` and `language`. They also hold for later saves.
        """
        self.parts.storage.facts.update(kwargs)
        self.parts.storage.write_cards(self.state)

    def init_hf_repo(self, token: str | None = None, private: bool | None = None, revision: str | None = None) -> None:
        """Create the repos, and check write access to them.

        Args:
            token: Default: `hub_token`.
            private: Whether new repos are private. Default: `hub_private_repo`.
            revision: The branch. Default: `hub_revision`.
        """
        if hasattr(self, "parts"):  # Trainer's constructor asks before ours has checked its inputs
            self.hub_model_id = self.parts.storage.publisher.open_repos(token, private, revision)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Save to `output_dir` and publish the policy, and with `save_value_model` the critic to its own repo.

        Args:
            commit_message: The message of both commits.
            blocking: Whether to wait for the upload.
            token: For this push. Default: `hub_token`.
            revision: The branch, for this push. Default: `hub_revision`.
            private: Whether new repos are private. Default: `hub_private_repo`.
            kwargs: As for `create_model_card`.

        Returns:
            The policy's commit, or with `blocking=False` its future. None on all but the first process.
        """
        self.parts.storage.facts.update(kwargs)
        self.save_pretrained(self.args.output_dir)
        return self._push(
            commit_message or "End of training", blocking, token=token, revision=revision, private=private
        )

    def _push(self, message: str, blocking: bool = True, **access: Any) -> Any:
        def before_upload() -> None:
            self.hub_model_id = str(self.parts.storage.facts.policy_repo)
            self.parts.announce_push()
            if self.is_world_process_zero():
                self.create_model_card()

        raises = not self.is_in_train  # a failure of the Hub must not end a run
        return self.parts.storage.push(message, before_upload, blocking=blocking, raises=raises, **access)

    # TRL's attributes

    @property
    def dataloader(self) -> Any:
        """Padded batches of `local_batch_size` prompts. Assign a loader, and `train()` takes its prompts from that."""
        return self.parts.trl.training_loader(self.train_dataset)

    @dataloader.setter
    def dataloader(self, loader: Iterable[Any] | None) -> None:
        self.parts.trl.assign_training_loader(loader)

    @property
    def eval_dataloader(self) -> Any:
        """Padded batches of the eval set. Assign a loader, and evaluation and sampled completions read that."""
        return self.parts.trl.evaluation_loader(self.eval_dataset)

    @eval_dataloader.setter
    def eval_dataloader(self, loader: Iterable[Any] | None) -> None:
        self.parts.trl.assigned_eval_loader = loader

    def null_ref_context(self) -> AbstractContextManager:
        """Let a PEFT policy stand in for the reference: with `ref_adapter_name` active, or else with no adapter."""
        policy = self.model.policy
        return trl_utils.use_adapter(policy, self.args.ref_adapter_name) if self.is_peft_model else nullcontext()
