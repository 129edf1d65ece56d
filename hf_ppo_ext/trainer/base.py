"""A Trainer that holds a run, and keeps the run in line with its settings."""

from typing import Any

from transformers import Trainer, TrainerControl
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from ..config import PPOConfig
from ..config.bounds import Fixed
from ..distributed.accelerators import isolated_accelerator
from ..reporting.trackers import Trackers
from ..run.build import assemble_run
from ..run.load import LoadedParts
from ..saving.storage import Storage
from .averaging import WeightAveraging
from .callbacks import CheckpointOnSignal, GuardedCallbacks, protect_secrets
from .checks import check_optimizer
from .trl.attributes import TRLAttributes


class TrainerBase(Trainer):
    """Builds Trainer around the loaded networks, and assembles the run on Trainer's accelerator.

    Args:
        loaded: What `load_parts` returned.
        stock: Keywords for Trainer's constructor.
    """

    args: PPOConfig
    callback_handler: Any
    control: TrainerControl

    def __init__(self, loaded: LoadedParts, **stock: Any) -> None:
        args, networks = loaded.args, loaded.networks
        check_optimizer(stock["optimizers"][0], networks, args)
        super().__init__(networks, args, processing_class=networks.processing_class, **stock)
        self._run = run = assemble_run(loaded, self.accelerator)
        self.train_dataset = run.train_dataset  # set late, since Trainer would demand max_steps for a stream
        self.state.episode = 0
        self._storage = Storage(args, run.exporter, run.reference if run.owns_reference else None, run.backend.name)
        self._storage.optimizer_class = None if self.optimizer is None else type(self.optimizer).__name__
        self._trl = TRLAttributes(run.rollouts)
        protect_secrets(args)

        use_cache = getattr(networks.policy.config, "use_cache", True)
        self.callback_handler = GuardedCallbacks(self.callback_handler, self._storage.is_private, use_cache)
        self.callback_handler.model = networks.view_for_callbacks()
        self._averaging = WeightAveraging(lambda: self._existing_optimizer)
        self.add_callback(self._averaging)
        if on_signal := self.pop_callback(JITCheckpointCallback):
            self.add_callback(CheckpointOnSignal(on_signal, run.backend.ranks))
        self._trackers = Trackers(self.callback_handler, self._storage.facts.git)
        self.add_callback(self._trackers)
        if args.push_to_hub:
            self.init_hf_repo()

    def create_accelerator_and_postprocess(self) -> None:
        """Build Trainer's accelerator, with a state that no other config or accelerator can reset."""
        create = super().create_accelerator_and_postprocess
        isolated_accelerator(lambda: create() or self.accelerator, self.args.mixed_precision)

    @property
    def _existing_optimizer(self) -> Any:
        """The optimizer, or None if there is none yet. Reading `self.optimizer` would build it."""
        return vars(self)["optimizer"]

    @property
    def _is_running(self) -> bool:
        """Whether a run of updates is under way."""
        return self.is_in_train

    def _follow_settings(self) -> None:
        """Apply the settings that have changed since the last call, and raise if one of them can no longer act."""
        reached = {Fixed.WITH_TRAINER}
        reached |= {Fixed.WITH_OPTIMIZER} if self._existing_optimizer is not None else set()
        reached |= {Fixed.DURING_RUN} if self._is_running else set()
        changed = self._run.follow_settings(reached, self.train_dataset)
        if self._is_running and changed & {"logging_steps", "eval_steps", "save_steps"}:
            self.state.compute_steps(self.args, self.state.max_steps)  # Trainer reads them only when a run begins

    def _announce_push(self) -> None:
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self._storage.facts.update({"tags": getattr(self.callback_handler.model, "model_tags", None)})
