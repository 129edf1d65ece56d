"""The trainer's methods that fit and measure its critic."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..fitting.learner import layers_above
from ..fitting.settings import FitSettings, check_counts, check_target
from ..forward.cpu import keep_freed_memory
from ..modeling.critics import value_meaning
from ..modeling.parts import has_trainable_weights
from ..reports import CriticFit, CriticReport, Target
from ..rollout.randomness import global_random_state_kept
from .critic_work import DEFAULT_EPISODES, CriticWork
from .trl_attributes import TRLAttributes

PREFIXES, CONTINUATIONS = 200, 16
MIN_FINAL_PREFIXES, EPISODES_PER_FINAL_PREFIX = 16, 64  # so that measuring costs about half as much as fitting


class CriticMethods(TRLAttributes):
    """Adds `fit_critic` and `evaluate_critic`. A subclass supplies `critic_work`."""

    def critic_work(self) -> CriticWork:
        """Return what does that work, with the run's present state."""
        raise NotImplementedError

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
                is learnt. One above the policy's shows the critic states that are rare. Default: no such starts.
            layer_decay: Each layer's learning rate, as a share of that of the layer above it.

        Returns:
            The held-out errors. They also go on the critic's card.
        """
        settings = FitSettings(
            episodes,
            target,
            learning_rate,
            batch_size,
            max_epochs,
            held_out_share,
            exploration_temperature,
            layer_decay,
        )
        dataset = self._training_rows(episodes or DEFAULT_EPISODES) if dataset is None else dataset
        if dataset is None:
            raise ValueError("fit_critic needs prompts. Pass a dataset, or give the trainer a train_dataset.")
        if not has_trainable_weights(self.model.value_model):
            raise ValueError("The critic has no trainable weights. Call requires_grad_(True) on it.")
        if layer_decay != 1 and (self.model.shares_backbone or not any(layers_above(self.model.value_model).values())):
            raise ValueError("layer_decay needs a critic with transformer layers of its own. Remove it.")
        with self._between_updates() as work:
            is_pretraining = self.state.global_step == 0 and work.has_reward
            fit = work.fit(dataset, target or ("returns" if is_pretraining else "score"), settings)
            self.averaging.restart(self.model.value_model.parameters())
        self.storage.critic_fitted(fit)
        return fit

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
            prefixes: The most at each of the start, the middle and the end of a response.
            continuations: How many are sampled from each prefix.
            target: The outcome, as for `fit_critic`. Default: what the critic has last learnt.

        Returns:
            The figures, which print as a table. They also go on the critic's card.
        """
        check_counts({"prefixes": prefixes, "continuations": continuations}, 2)
        check_target(target)
        dataset = self.eval_dataset if isinstance(eval_dataset, str) else eval_dataset
        if eval_dataset is None:
            dataset = self._all_eval_rows()
        if isinstance(dataset, dict):
            dataset = dataset[eval_dataset if isinstance(eval_dataset, str) else next(iter(dataset))]
        if dataset is None:
            raise ValueError("evaluate_critic needs held-out prompts. Pass an eval_dataset.")
        facts = self.storage.facts
        with self._between_updates() as work:
            is_score = value_meaning(self.model.value_model) == "score" or not work.has_reward
            learnt: Target = "score" if is_score else "returns"
            report = facts.critic_report = work.evaluate(dataset, target or learnt, prefixes, continuations)
        return report

    def after_training(self) -> None:
        """Fit and measure the critic on `final_value_episodes`, and save what there is before each."""
        episodes = self.args.final_value_episodes
        self.save_model()
        self.fit_critic(episodes, target="score")
        if self._eval_rows is not None:
            self.save_pretrained(self.args.output_dir)
            prefixes = max(MIN_FINAL_PREFIXES, episodes // EPISODES_PER_FINAL_PREFIX)
            self.evaluate_critic(prefixes=min(PREFIXES, prefixes))

    @contextmanager
    def _between_updates(self) -> Iterator[CriticWork]:
        self.prepare_models()
        is_running = self.is_in_train or self.step_loop.is_open
        keep_freed_memory(self.args.device, True)
        try:
            with self.averaging.averaged(), global_random_state_kept(self.args.device):
                yield self.critic_work()
        finally:
            keep_freed_memory(self.args.device, is_running)
