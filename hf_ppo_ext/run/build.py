"""The second half of building a run: put the loaded parts on a back end, and connect them. This needs no Trainer."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from accelerate import Accelerator, FullyShardedDataParallelPlugin
from transformers import set_seed

from ..backends import choose_backend
from ..backends.replicated import Backend
from ..config import PPOConfig
from ..config.bounds import Fixed
from ..config.changes import SettingWatcher
from ..data.datasets import RowFeed, count_rows, starts_with_chat
from ..distributed.accelerators import isolated_accelerator
from ..modeling.loading import hub_keywords, shared_keywords
from ..modeling.parts import Model
from ..reporting.metrics import PhaseTimer
from ..reporting.updates import UpdateReporter
from ..rollout.gym import Gym
from ..rollout.own_loop import FunctionSource
from ..rollout.sampler import Sampler
from ..saving.exports import Exporter
from ..update.head_solver import HeadSolver
from ..update.old_outputs import RolloutEvaluator
from ..update.statistics import RunStatistics
from ..utils.secrets import redact
from ..wrappers.wrapper import PolicyAndValueWrapper
from .ahead import RolloutsAhead
from .checks import check_datasets, check_settings_have_parts
from .devices import apply_checkpointing, apply_liger, choose_engine
from .images import choose_tower
from .load import LoadedParts
from .policy import choose_reference
from .rollouts import Rollouts


@dataclass(frozen=True)
class Run:
    """The parts that `PPOTrainer` and `Critic.fit` work with.

    Attributes:
        reference: The reference of the KL penalty, or None without a KL term.
        owns_reference: Whether the reference is our snapshot of the policy, which checkpoints then have to hold.
        train_dataset: The dataset that the run was built with.
        router_coef: The weight of a mixture of experts' balancing loss.
    """

    args: PPOConfig
    networks: PolicyAndValueWrapper
    reference: Model | None
    owns_reference: bool
    train_dataset: Any
    router_coef: float
    backend: Backend
    feed: RowFeed
    rollouts: Rollouts
    ahead: RolloutsAhead
    evaluator: RolloutEvaluator
    solver: HeadSolver
    statistics: RunStatistics
    timer: PhaseTimer
    reporter: UpdateReporter
    exporter: Exporter
    watcher: SettingWatcher

    def follow_settings(self, reached: Collection[Fixed], train_dataset: Any) -> set[str]:
        """Check the settings that have changed, make them act, and return their names.

        Most settings are read anew wherever they are used. This passes on the few that are not. `reached` are the
        points that the trainer has passed, after which some settings are fixed.
        """
        args, rollouts = self.args, self.rollouts
        if changed := self.watcher.check(args, reached):
            has_function = isinstance(rollouts.source, FunctionSource)
            check_settings_have_parts(args, rollouts.world, bool(rollouts.scorer.sources), has_function)
            if (args.kl_coef or args.kl_loss_coef) and self.reference is None:
                raise ValueError(
                    "The trainer was built without a KL term, so it has no reference. Start with one above 0."
                )
        if isinstance(args.model_card_prompt, list):  # raises now if the cards' code could not format this chat
            rollouts.encoder.chat_format.read_prompt({"prompt": args.model_card_prompt}, "model_card_prompt")
        if Fixed.DURING_RUN not in reached:
            args.derive_sizes(None if train_dataset is None else count_rows(train_dataset))
        if "kl_coef" in changed or args.kl_target is None:
            self.statistics.kl_coef = args.kl_coef
        args.choose_lambda(self.solver.is_new)
        rollouts.keeps_states = self.solves_head and not self.networks.critic.is_trained
        self.describe_for_exports()
        self.watcher.accept(args)
        return changed

    def describe_for_exports(self) -> None:
        """Tell the exporter what to write, and record with the critic how its prompts and responses are shaped."""
        rollouts, metadata = self.rollouts, self.networks.critic.metadata
        self.exporter.with_critic, self.exporter.max_shard_size = self.args.save_value_model, self.args.max_shard_size
        end = rollouts.stops.response_end(rollouts.encoder.tokenizer)
        if isinstance(rollouts.world, Gym):
            end = replace(end, is_turn=True, max_tokens=self.args.max_turn_length or end.max_tokens)
        metadata.response_end = asdict(end)
        metadata.prompt_format, metadata.trained_on_chats = rollouts.prompt_format(), rollouts.has_chats
        if rollouts.has_images:
            metadata.trained_on_images = True
        metadata.reward_weights = rollouts.scorer.weight_by_name()
        metadata.reward_descriptions = rollouts.scorer.descriptions
        metadata.several_turns = rollouts.has_turns or (rollouts.world.takes_turns and self.args.max_turns != 1)
        metadata.model_card_prompt = redact(self.args.model_card_prompt)

    def check_training_rows(self, dataset: Any) -> None:
        """Check a `train_dataset` that was assigned after the run was built."""
        if dataset is not self.train_dataset:
            with self.backend.ranks.together():
                check_datasets(self.rollouts.check, dataset, None, self.args)

    def state_dict(self, step: int, train_dataset: Any) -> dict[str, Any]:
        """Return, as JSON values, what carries over from the update `step` to the next, apart from weights."""
        state = self.statistics.state_dict() | {"dataset_start": self.feed.start_of(train_dataset, step)}
        return state | {"has_new_head": self.solver.is_new, "unlogged_metrics": self.reporter.window.history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. An empty `state` starts a run afresh."""
        self.statistics.load_state_dict(state)
        self.feed.reset(state.get("dataset_start", 0))
        self.reporter.window.history = state.get("unlogged_metrics", {})
        if state:  # a run goes on as it began. Format 3 has a `calibration` for a new head, and older formats nothing.
            was_new = state.get("has_new_head", state.get("calibration") is not None)
            self.solver.is_new = was_new and self.networks.critic.head is not None

    @property
    def solves_head(self) -> bool:
        """Whether the critic's head is new, and the settings let it be solved for."""
        args, critic = self.args, self.networks.critic
        # These settings can act on a shared backbone's head only through the optimizer.
        needs_optimizer = not critic.own_networks and (args.extra_value_epochs or args.value_learning_rate is not None)
        return self.solver.is_new and bool(args.applied_value_rate and args.vf_coef) and not needs_optimizer

    def use_critic(self, value_model: Model) -> None:
        """Make `value_model` the critic that is run and exported."""
        self.networks.value_model = value_model
        self.exporter.use_critic(value_model)
        self.describe_for_exports()


def assemble_run(loaded: LoadedParts, trainers_accelerator: Accelerator | None = None) -> Run:
    """Build the run on Trainer's accelerator. Without a Trainer, the run gets an accelerator of its own."""
    args, networks, world, scorer = loaded.args, loaded.networks, loaded.world, loaded.scorer
    policy, critic, tokenizer = networks.policy, networks.value_model, loaded.encoder.tokenizer
    judges = [source.model for source in scorer.models]
    accelerator = trainers_accelerator or _own_accelerator(args)
    backend = choose_backend(accelerator, args, [policy, critic, *judges, loaded.ref_model])
    encoder = loaded.encoder
    if encoder.chat_format.images.obstacle is None:
        encoder = encoder.with_images(tower=choose_tower(policy, backend))
    exporter = Exporter(
        policy, critic, networks.processing_class, backend.ranks, args.save_value_model, args.max_shard_size
    )
    exporter.hub_access = hub_keywords(shared_keywords(args.model_init_kwargs))
    exporter.critic_origin = loaded.critic_origin
    solver = HeadSolver(networks, backend, loaded.head_may_be_new)
    reference = choose_reference(loaded.ref_model, policy, args, sharded=backend.sharded)

    apply_liger(args, [*networks.networks, reference])
    backend.adopt(networks)
    apply_checkpointing(args, networks)
    if trainers_accelerator is None:
        backend.wrap_without_trainer(networks)
    for frozen in dict.fromkeys(each for each in (reference, *judges) if each is not None):
        backend.place_frozen(frozen)

    sampler, timer = Sampler(choose_engine(policy, encoder.chat_format, backend, args), backend.ranks), PhaseTimer()
    source = world.source(sampler) if loaded.rollout_func is None else FunctionSource(sampler, loaded.rollout_func)
    rollouts = Rollouts(args, world, source, scorer, encoder, policy, backend)
    rollouts.has_chats = world.takes_turns or starts_with_chat(loaded.train_dataset)
    set_seed(args.seed + args.process_index)  # for users' functions that draw random numbers
    run = Run(
        args=args,
        networks=networks,
        reference=reference,
        owns_reference=loaded.ref_model is None,
        train_dataset=loaded.train_dataset,
        router_coef=loaded.router_coef,
        backend=backend,
        feed=RowFeed(args),
        rollouts=rollouts,
        ahead=RolloutsAhead(rollouts, timer),
        evaluator=RolloutEvaluator(networks, reference, solver),
        solver=solver,
        statistics=RunStatistics(args, backend.ranks, args.kl_coef),
        timer=timer,
        reporter=UpdateReporter(args, tokenizer, backend.ranks, timer),
        exporter=exporter,
        watcher=SettingWatcher(args),
    )
    run.follow_settings((), loaded.train_dataset)
    return run


def _own_accelerator(args: PPOConfig) -> Accelerator:
    plugin = None if args.fsdp_plugin_args is None else FullyShardedDataParallelPlugin(**args.fsdp_plugin_args)
    build = partial(Accelerator, mixed_precision=args.mixed_precision, fsdp_plugin=plugin)
    return isolated_accelerator(build, args.mixed_precision)
