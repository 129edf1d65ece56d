"""Put the models, the sampler, the scorer and the back end together, with no Trainer."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from accelerate import Accelerator, FullyShardedDataParallelPlugin
from torch import nn
from transformers import set_seed

from ..backends import choose_backend
from ..backends.replicated import Backend
from ..config import PPOConfig
from ..config.stages import RolloutSettings
from ..data.chats import ChatFormat
from ..data.datasets import count_rows, starts_with_chat
from ..data.prompts import PromptEncoder
from ..distributed.accelerators import isolated_accelerator
from ..modeling.adapter import adapter_for
from ..modeling.critics import critic_metadata
from ..modeling.loading import hub_keywords, shared_keywords
from ..modeling.parts import Model
from ..rewards.kl_transform import KLRewardTransform
from ..rewards.scorer import Scorer
from ..rollout.gym import Gym
from ..rollout.own_loop import FunctionSource
from ..rollout.sampler import Sampler
from ..rollout.tools.toolbox import Toolbox
from ..rollout.worlds import World
from ..sampling.stopping import StopRules
from ..saving.exports import Exporter
from ..update.calibration import Calibration
from ..update.old_outputs import RolloutEvaluator
from ..update.terms import balancing_coef
from ..update.update import Update
from ..utils.user_code import as_list
from ..wrappers.wrapper import PolicyAndValueWrapper
from .ahead import RolloutsAhead
from .checks import (
    FixedSettings,
    check_datasets,
    check_rows,
    check_wiring,
    check_world,
    check_world_settings,
    training_rows,
)
from .critic import choose_critic, critic_origin, load_critic
from .devices import apply_checkpointing, apply_liger, choose_engine, use_one_device
from .policy import adapt_policy, check_adapters, check_reference, choose_reference, open_policy
from .precision import settle_precision
from .rollouts import Rollouts, encoder_for


@dataclass(frozen=True)
class Run:
    """The parts that `PPOTrainer` and `Critic.fit` work with.

    Attributes:
        reference: The reference of the KL penalty, or None without one.
        owns_reference: Whether that is our snapshot of the policy, which checkpoints then have to hold.
        train_dataset: The user's, or empty prompts for an environment to fill.
    """

    args: PPOConfig
    networks: PolicyAndValueWrapper
    reference: Model | None
    owns_reference: bool
    train_dataset: Any
    backend: Backend
    rollouts: Rollouts
    update: Update
    ahead: RolloutsAhead
    exporter: Exporter
    fixed_settings: FixedSettings

    def follow_settings(self) -> None:
        """Raise if a fixed setting has changed, and copy the current settings to the exporter and critic metadata."""
        self.fixed_settings.check(self.args)
        check_world_settings(self.rollouts.world, self.args)
        self.exporter.with_critic, self.exporter.max_shard_size = self.args.save_value_model, self.args.max_shard_size
        end = asdict(self.rollouts.stops.response_end(self.networks.processing_class))
        metadata = critic_metadata(self.networks.value_model)
        metadata.update(response_end=end, prompt_format=self.rollouts.prompt_format())
        metadata["reward_weights"] = self.rollouts.scorer.weight_by_name(self.args.reward_weights)
        metadata["trained_on_chats"] = self.rollouts.has_chats


def build_run(
    args: PPOConfig,
    *,
    model: Any,
    processing_class: Any = None,
    ref_model: Any = None,
    value_model: Any = None,
    peft_config: Any = None,
    value_peft_config: Any = None,
    reward_model: Any = None,
    reward_funcs: Any = None,
    reward_processing_classes: Any = None,
    train_dataset: Any = None,
    eval_dataset: Any = None,
    data_collator: Callable | None = None,
    rollout_func: Callable[[list[Any]], Any] | None = None,
    tools: Any = None,
    environment_factory: Any = None,
    gym_factory: Any = None,
    start_trainer: Callable[[PolicyAndValueWrapper], Accelerator] | None = None,
) -> Run:
    """Build a run from the arguments of `PPOTrainer`, whose docstring explains them.

    `start_trainer` constructs the Trainer around the networks, and returns its accelerator. Without it the policy is
    frozen, and the run has an accelerator of its own.
    """
    set_seed(args.seed)
    trains = start_trainer is not None

    # Check what can be checked before an adapter is put into the user's model.
    policy, head, tokenizer = open_policy(
        model, processing_class, args, is_frozen=peft_config is not None or not trains
    )
    may_be_new = not isinstance(value_model, nn.Module)  # a script's own critic trains as it did under TRL
    value_model = load_critic(value_model, args, adapted=value_peft_config is not None)
    use_one_device(args, [policy, value_model])
    check_adapters(policy, peft_config, value_peft_config, args, trains)
    ref_model = check_reference(ref_model, policy, tokenizer, args)
    world = _choose_world(tools, environment_factory, gym_factory, tokenizer)
    train_dataset = training_rows(train_dataset, world, args, trains)
    scorer = Scorer(reward_model, reward_funcs, reward_processing_classes, policy, tokenizer, world, args)
    check_wiring(args, bool(scorer.sources), rollout_func, train_dataset, eval_dataset)
    StopRules(tokenizer, policy, RolloutSettings.of(args))
    check_world(world, data_collator, policy, rollout_func, args)
    readers = [policy, value_model, ref_model, *(source.model for source in scorer.models if source.reads_ids)]
    encoder = replace(_prompt_encoder(tokenizer, readers, data_collator, world, args), takes_context=head is None)
    check_datasets(
        partial(check_rows, encoder_for(encoder, args), world, scorer.models), train_dataset, eval_dataset, args
    )
    router_coef = balancing_coef(policy, args.router_aux_loss_coef)
    args.derive_sizes(None if train_dataset is None else count_rows(train_dataset))

    origin = critic_origin(value_model, head, peft_config, policy, scorer.models, args, publishes_policy=trains)
    critic = choose_critic(value_model, head, (peft_config, value_peft_config), policy, tokenizer, scorer.models, args)
    policy = adapt_policy(policy, peft_config, args) if trains else policy.requires_grad_(False)
    settle_precision(policy, critic, args)
    networks = PolicyAndValueWrapper(policy, critic, tokenizer)

    accelerator = start_trainer(networks) if start_trainer else _own_accelerator(args)
    judges = [source.model for source in scorer.models]
    backend = choose_backend(accelerator, args, [policy, critic, *judges, ref_model])
    exporter = Exporter(policy, critic, tokenizer, backend.ranks, args.save_value_model, args.max_shard_size)
    exporter.hub_access, exporter.critic_origin = hub_keywords(shared_keywords(args.model_init_kwargs)), origin
    calibration = Calibration(networks, backend, may_be_new)
    reference = choose_reference(ref_model, policy, args, sharded=backend.sharded)
    apply_liger(args, [*networks.networks, reference])
    backend.adopt(networks)
    apply_checkpointing(args, networks)
    if not trains:
        backend.wrap_without_trainer(networks)
    for frozen in dict.fromkeys(each for each in (reference, *judges) if each is not None):
        backend.place_frozen(frozen)

    sampler = Sampler(choose_engine(policy, tokenizer, backend, args), backend.ranks)
    source = world.source(sampler) if rollout_func is None else FunctionSource(sampler, rollout_func)
    rollouts = Rollouts(args, world, source, scorer, encoder, policy, backend)
    rollouts.has_chats = world.takes_turns or starts_with_chat(train_dataset)
    kl_transform = None if reference is None else KLRewardTransform(policy, args.kl_coef, ref_model=reference)
    update = Update(RolloutEvaluator(networks, kl_transform, backend), backend, router_coef, calibration)
    set_seed(args.seed + args.process_index)  # for users' functions that draw random numbers
    parts = (
        train_dataset,
        backend,
        rollouts,
        update,
        RolloutsAhead(rollouts, update.timer),
        exporter,
        FixedSettings(args),
    )
    run = Run(args, networks, reference, ref_model is None, *parts)
    run.follow_settings()
    return run


def _choose_world(tools: Any, environment_factory: Any, gym_factory: Any, tokenizer: Any) -> World:
    has_tools = bool(as_list(tools)) or environment_factory is not None
    if gym_factory is None:
        return Toolbox(tools, environment_factory, tokenizer) if has_tools else World()
    if has_tools:
        raise ValueError(
            "A gym answers every turn, so no tool could. Remove gym_factory, or `tools` and environment_factory."
        )
    return Gym(gym_factory, tokenizer)


def _prompt_encoder(tokenizer: Any, readers: list, collator: Any, world: World, args: PPOConfig) -> PromptEncoder:
    """Build an encoder of prompts that fit all `readers` of the policy's ids. The first is the policy."""
    adapters = [adapter_for(model) for model in readers if model is not None]
    window = min(filter(None, [*(each.context_window for each in adapters), args.vllm_max_model_length]), default=None)
    chat_format = ChatFormat(tokenizer, world.template_keywords, adapters[0].has_encoder)
    return PromptEncoder(
        chat_format, adapters[0].vocabulary_size, window, all(a.has_encoder for a in adapters), collator
    )


def _own_accelerator(args: PPOConfig) -> Accelerator:
    plugin = None if args.fsdp_plugin_args is None else FullyShardedDataParallelPlugin(**args.fsdp_plugin_args)
    build = partial(Accelerator, mixed_precision=args.mixed_precision, fsdp_plugin=plugin)
    return isolated_accelerator(build, args.mixed_precision)
