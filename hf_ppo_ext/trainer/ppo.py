"""`PPOTrainer`: its constructor, the hooks that change the algorithm, and its public methods."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig
from torch import Tensor
from transformers import PreTrainedTokenizerBase, ProcessorMixin, TrainerCallback
from trl.trainer import utils as trl_utils

from ..algorithm.advantages import at_last_token, generalized_advantages, length_adaptive_lambda, move_to_unmasked
from ..algorithm.losses import (
    cispo_loss,
    dppo_loss,
    policy_loss,
    probability_ratio,
    sao_loss,
    sequence_ratio,
    value_loss,
)
from ..algorithm.statistics import whiten
from ..config import PPOConfig
from ..critic.fitting.fitter import CONTINUATIONS, PREFIXES, CriticFitter, choose_eval_set
from ..critic.fitting.settings import DEFAULT_EPISODES, FitSettings
from ..forward.cpu import freed_memory_kept
from ..modeling.parts import Model, Name, ScoreModule
from ..reporting import completions
from ..reports import CriticFit, CriticReport, Target
from ..rewards.scores import check_scores
from ..run.load import load_parts
from ..types import PolicyBatch, Rollout, RolloutEvaluation, Scores, TokenLoss, ValueBatch
from ..update.signal import all_alike
from ..utils.seeds import global_random_state_kept
from ..wrappers.value_head import PreTrainedModelWrapper
from .checks import check_generation_keywords, check_step, refuse_keywords, take_older_names, warn_of_unused_overrides
from .step_loop import WithStepLoop
from .trl.attributes import trl_attributes, use_logging_dir

FIXED_MODELS = ("policy_model", "value_model", "ref_model", "reward_model", "policy", "ref_policy")
MIN_FINAL_PREFIXES, EPISODES_PER_FINAL_PREFIX = 16, 64  # so that measuring costs about half as much as fitting


class PPOTrainer(WithStepLoop):
    """Proximal Policy Optimization for language models. The positional parameters are TRL 1.12's.

    Each model may also be given by its Hub id or its folder.

    Args:
        args: The settings.
        processing_class: The policy's tokenizer, or for images its processor. Default: what is stored with the policy.
        model: The policy: a language model, with or without a value head.
        ref_model: The reference of the KL penalty. Default: the policy as it is now.
        reward_model: A sequence classifier, or a module with `base_model_prefix` and `score`.
        train_dataset: Rows with `input_ids`, or with a `prompt` of text or chat messages, and any `images`.
        value_model: The critic. Default: a copy of the reward model if that shares the tokenizer, else a probe
            on the policy's hidden states.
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
        gym_factory: Builds an environment that answers each turn, with Gymnasium's `reset` and `step`.
    """

    def __init__(
        self,
        args: PPOConfig | None = None,
        processing_class: PreTrainedTokenizerBase | ProcessorMixin | None = None,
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
        loaded = load_parts(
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
            trains_policy=True,
        )
        stock = {"data_collator": data_collator, "eval_dataset": eval_dataset, "callbacks": callbacks}
        super().__init__(loaded, optimizers=optimizers, **stock)
        self.add_callback(completions.CompletionsSchedule(lambda: self.generate_completions(sampling=True)))
        use_logging_dir(self.callback_handler.callbacks, args.logging_dir)
        self.__dict__.update(trl_attributes(self._run))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in FIXED_MODELS and vars(self).get(name, value) is not value:  # the new model would be ignored
            raise AttributeError(f"{name} cannot be replaced. Build a new PPOTrainer with it.")
        if name == "stop_token_id" and vars(self).get(name, value) != value:  # scripts may set it, as TRL allowed
            self.args.stop_token, self.args.stop_token_id = None, value
        super().__setattr__(name, value)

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

        Under a head that is solved for, they are put on a scale that runs over the whole training instead. If all
        episodes have the same return, there is no learning signal, and the whitened advantages are 0.

        Args:
            rollout: This process's episodes.
            rewards: `[episodes, tokens]`, with the KL penalty already subtracted.
            old: Their log-probabilities, KL and values. A solved head's values come from the other episodes.

        Returns:
            The policy's advantages and the critic's targets, `[episodes, tokens]` each.
        """
        args, alpha, mask = self.args, self.args.lam_length_alpha, rollout.policy_mask & rollout.trained
        values = old.values if args.value_bounds is None else old.values.clamp(*args.value_bounds) * rollout.value_mask
        gae = partial(generalized_advantages, rewards, values, rollout.value_mask, args.gamma)
        advantages = gae(args.lam if alpha is None else length_adaptive_lambda(rollout.policy_mask.sum(dim=1), alpha))
        default_lam = 1.0 if self._run.solver.is_new else args.lam
        returns = gae(default_lam if args.lam_value is None else args.lam_value) + values
        if not args.whiten_advantages:
            return advantages * mask, returns
        if all_alike(rollout, rewards, args.gamma, self._run.backend.ranks, self._has_solved_head):
            return rollout.zeros(), returns  # whitening would blow up noise
        if self._has_solved_head:
            return self._run.statistics.on_running_scale(advantages, returns, mask), returns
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
        if args.importance_sampling_level == "sequence":
            ratio = sequence_ratio(batch.logprobs, batch.old_logprobs, batch.mask)
        if args.policy_loss == "cispo":
            loss, clipped = cispo_loss(ratio, batch.logprobs, batch.advantages, args.clip_high)
        elif args.policy_loss == "sao":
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
        return whiten(values, mask, keep_mean=keep_mean, total=self._run.backend.ranks.sum)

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
        self._prepare_models()
        run = self._run
        sampling = run.rollouts.user_sampling()
        filters = check_generation_keywords(
            kwargs, max_new_tokens, self.args, sampling.request.stops.ids(sampling.serves_chats)
        )
        with nullcontext() if self.is_in_train else run.timer("sample"):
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
        self._prepare_models()
        rollouts = self._run.rollouts
        with rollouts.backend.ranks.together():
            check_step(self.args, len(queries))
            rollout = rollouts.user_sampling().rollout(queries, responses, response_masks)
            checked = rollouts.scorer.finish(check_scores(scores, rollout, "`scores`"), rollout)
        return self._take_step(rollout, checked) | {"episode": self.state.episode}

    def weights_changed(self) -> None:
        """Make the sampling engine reload the policy's weights. Call it if you change them between updates yourself."""
        self._run.rollouts.weights_changed()

    # Sampled completions

    def generate_completions(self, sampling: bool = False) -> list[dict[str, Any]]:
        """Print, save and track nearly greedy completions of the eval set.

        Without an eval set they are of the first batch of training prompts.

        Args:
            sampling: Whether to take only the first batch of each set.

        Returns:
            One row for each prompt, with its `step`, `query`, `model response` and `score`.
        """
        self._prepare_models()
        args, step, held_out = self.args, self.state.global_step, self._trl.eval_rows(self.eval_dataset)
        records = self._run.rollouts.completions(self.train_dataset, held_out, self.state, sampling)
        if records and self.is_world_process_zero():
            completions.print_records(records[: args.num_completions_to_print], step)
            completions.write_records(records, args.output_dir, step)
            self._trackers.log_table("completions", records, step)
        if self.is_world_process_zero():
            self._trackers.log_table("episodes", self._run.reporter.episodes.take_table(), step)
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

        In place of a probe, a whole copy of the policy's backbone is fitted. Before the first update, that network
        becomes the run's critic. Later it is the critic that is saved and measured, until the next update.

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
            dataset = self._trl.pooled_training_rows(self.train_dataset, episodes or DEFAULT_EPISODES)
        if dataset is None:
            raise ValueError("fit_critic needs prompts. Pass a dataset, or give the trainer a train_dataset.")
        self._prepare_for_fit(target)
        if (earlier := self._resumed_pretraining(target)) is not None:
            return earlier
        if target is None and self._resumed_from and self.args.resume_from_checkpoint == "auto":
            # The script runs from its start, so this fit comes before train().
            settings = replace(settings, target="returns")
        with self._critic_fitter() as fitter, self._network_to_fit():
            result = fitter.fit(dataset, settings)
            self._averaging.restart(self.model.value_model.parameters())
        if not self._has_probe:
            self._run.solver.forget()  # it remembers states of the critic from before the fit
        self._storage.facts.critic_fit, self._storage.facts.critic_report = result, None
        if not self.state.global_step:
            self._pretraining = result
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
        own_rows = self._trl.pooled_eval_rows(self.eval_dataset) if eval_dataset is None else self.eval_dataset
        dataset = choose_eval_set(eval_dataset, own_rows)
        with self._critic_fitter() as fitter:
            report = self._storage.facts.critic_report = fitter.evaluate(dataset, target, prefixes, continuations)
        return report

    @contextmanager
    def _critic_fitter(self) -> Iterator[CriticFitter]:
        run, device = self._run, self.args.device
        self._prepare_models()
        with freed_memory_kept(device), self._averaging.averaged(), global_random_state_kept(device):
            yield CriticFitter(run, self.state, hooks=self)

    def _final_fit(self) -> None:
        """Fit the critic on `final_value_episodes`, and evaluate it. Either may fail, so save before each."""
        episodes = self.args.final_value_episodes
        self.save_model()
        self.fit_critic(episodes, target="score")
        self.save_pretrained(self.args.output_dir)
        if self._trl.eval_rows(self.eval_dataset) is not None:
            self.evaluate_critic(prefixes=min(PREFIXES, max(MIN_FINAL_PREFIXES, episodes // EPISODES_PER_FINAL_PREFIX)))
            self.create_model_card()

    # Saving and publishing

    def save_pretrained(self, save_directory: str | os.PathLike) -> None:
        """Write the policy, its tokenizer and card, and with `save_value_model` the critic. Never pushes.

        Args:
            save_directory: The folder. The critic goes to `_value_model/` inside it.
        """
        self._follow_settings()
        with self._averaging.averaged():
            self._storage.export(Path(save_directory), self.state)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save as `save_pretrained` does. As in Trainer, also push if `push_to_hub=True`.

        Args:
            output_dir: The folder. Default: the config's.
        """
        folder = Path(output_dir or self.args.output_dir)
        self.save_pretrained(folder)
        if self.args.push_to_hub and not _internal_call:
            if not self._storage.is_output_dir(folder):
                self.save_pretrained(self.args.output_dir)
            self._push("Model save")

    def create_model_card(self, **kwargs: Any) -> None:
        """Write the cards of the policy and the critic to `output_dir`, unless it holds other weights than these.

        Args:
            kwargs: Such as `dataset_name`, `tags`, `license` and `language`. They also hold for later saves.
        """
        self._storage.facts.update(kwargs)
        self._storage.write_cards(self.state)

    def init_hf_repo(self, token: str | None = None, private: bool | None = None, revision: str | None = None) -> None:
        """Create the repos, and check write access to them.

        Args:
            token: Default: `hub_token`.
            private: Whether new repos are private. Default: `hub_private_repo`.
            revision: The branch. Default: `hub_revision`.
        """
        if hasattr(self, "_storage"):  # Trainer's constructor asks before ours has checked its inputs
            self.hub_model_id = self._storage.publisher.open_repos(token, private, revision)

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
        self._storage.facts.update(kwargs)
        self.save_pretrained(self.args.output_dir)
        return self._push(
            commit_message or "End of training", blocking, token=token, revision=revision, private=private
        )

    def _push(self, message: str, blocking: bool = True, **access: Any) -> Any:
        def before_upload() -> None:
            self.hub_model_id = str(self._storage.facts.policy_repo)
            self._announce_push()
            if self.is_world_process_zero():
                self.create_model_card()

        raises = not self.is_in_train  # a failure of the Hub must not end a run
        return self._storage.push(message, before_upload, blocking=blocking, raises=raises, **access)

    # TRL's attributes

    @property
    def dataloader(self) -> Any:
        """Padded batches of `local_batch_size` prompts. Assign a loader, and `train()` takes its prompts from that."""
        return self._trl.training_loader(self.train_dataset)

    @dataloader.setter
    def dataloader(self, loader: Iterable[Any] | None) -> None:
        self._trl.assign_training_loader(loader)

    @property
    def eval_dataloader(self) -> Any:
        """Padded batches of the eval set. Assign a loader, and evaluation and sampled completions read that."""
        return self._trl.evaluation_loader(self.eval_dataset)

    @eval_dataloader.setter
    def eval_dataloader(self, loader: Iterable[Any] | None) -> None:
        self._trl.assigned_eval_loader = loader

    def null_ref_context(self) -> AbstractContextManager:
        """Let a PEFT policy stand in for the reference: with `ref_adapter_name` active, or else with no adapter."""
        policy = self.model.policy
        return trl_utils.use_adapter(policy, self.args.ref_adapter_name) if self.is_peft_model else nullcontext()
