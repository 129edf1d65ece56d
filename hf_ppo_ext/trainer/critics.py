"""Replacing the probe by a second network, when something turns up that only a trained network can do.

`load_parts` chooses the critic from the constructor's arguments. An override of the value loss, a fit, a checkpoint
or a changed setting may call for a second network later. That is possible until the optimizer is built.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from peft import PeftConfig

from ..modeling.parts import Model, block_names
from ..run.critic import choose_critic, describe_second_network, why_second_network
from ..run.devices import apply_checkpointing, apply_liger
from ..run.load import LoadedParts
from ..run.precision import settle_precision
from .base import TrainerBase

logger = logging.getLogger(__name__)


class WithCritics(TrainerBase):
    """Decides between the probe and a second network, and lets a fitted network stand in for the probe."""

    _is_prepared = False  # the model is wrapped, and there is an optimizer
    _waiting_probe: Model | None = None  # the run's probe, while a fitted network stands in for it

    def __init__(self, loaded: LoadedParts, **stock: Any) -> None:
        self._critic_description = loaded.critic_description
        super().__init__(loaded, **stock)
        self._follow_settings()

    @property
    def _has_probe(self) -> bool:
        return self._waiting_probe is not None or not self.model.critic.is_trained

    @property
    def _overrides_value_loss(self) -> bool:
        return not getattr(self.compute_value_loss, "__module__", "").startswith("hf_ppo_ext.")

    def _follow_settings(self) -> None:
        super()._follow_settings()
        need = "compute_value_loss is overridden" if self._overrides_value_loss else why_second_network(self.args)
        if need is not None:
            self._use_second_network(need)

    def _use_second_network(self, need: str, adapter: PeftConfig | None = None) -> None:
        """Give the run a second network for good, if it has the probe. `need` completes "since ..."."""
        if not self._has_probe:
            return
        if self._is_prepared:
            raise ValueError(
                f"The critic has to be a second network, since {need}. But this trainer has already built its "
                "optimizer for the probe. Build a new PPOTrainer, and pass the policy's id or folder as value_model."
            )
        self._critic_description, self._waiting_probe = describe_second_network(need), None
        self._put_in(self._new_network(adapter))
        if not self._run.backend.needs_wrapping:
            self.model.value_model.to(self.args.device)
        self.model._no_split_modules = block_names(*self.model.networks)
        self._storage.critic_replaced()
        super()._follow_settings()

    def _new_network(self, adapter: PeftConfig | None = None) -> Model:
        policy, args, tokenizer = self.model.policy, self.args, self._run.rollouts.encoder.tokenizer
        network = choose_critic(None, None, (None, adapter), policy, tokenizer, [], args, True)
        settle_precision(policy, network, args)
        apply_liger(args, [network])
        return network

    def _put_in(self, value_model: Model) -> None:
        self._run.use_critic(value_model)
        self.__dict__["value_model"] = value_model
        self.callback_handler.model = self.model.view_for_callbacks()
        apply_checkpointing(self.args, self.model)

    def _log_critic(self) -> None:
        if self.args.process_index == 0:
            logger.warning("The critic is %s.", self._critic_description)

    @contextmanager
    def _network_to_fit(self) -> Iterator[None]:
        """If the run has the probe, put a whole network in its place. The network stays if the block succeeds."""
        if self.model.critic.is_trained:
            yield
            return
        self._waiting_probe, fits = self.model.value_model, self.model.critic.metadata.fits
        self._put_in(self._new_network().to(self.args.device))
        self.model.critic.metadata.fits = fits
        try:
            yield
        except BaseException:
            self._drop_fitted_critic()
            raise

    def _drop_fitted_critic(self) -> None:
        """Put the probe back, if a fitted network stands in for it."""
        if self._waiting_probe is not None:
            fits, (probe, self._waiting_probe) = self.model.critic.metadata.fits, (self._waiting_probe, None)
            self._put_in(probe)
            self.model.critic.metadata.fits = fits

    @contextmanager
    def _with_ppos_critic(self) -> Iterator[None]:
        """Within the block the run has its probe, even if a fitted network stands in for it. Checkpoints need this."""
        if self._waiting_probe is None:
            yield
            return
        fitted, facts = self.model.value_model, self._storage.facts
        results, facts.critic_fit, facts.critic_report = (facts.critic_fit, facts.critic_report), None, None
        self._put_in(self._waiting_probe)
        try:
            yield
        finally:
            self._put_in(fitted)
            facts.critic_fit, facts.critic_report = results
