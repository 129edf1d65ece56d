"""The first half of building a run: load and check its models, rewards and datasets. This needs no accelerator."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from transformers import set_seed

from ..config import PPOConfig
from ..data.chats import ChatFormat
from ..data.context import CONTEXT
from ..data.datasets import column_names, count_rows
from ..data.images import ImageReader
from ..data.prompts import PromptEncoder
from ..modeling.adapter import adapter_for
from ..modeling.parts import Model, base_of
from ..modeling.processors import processor_of, tokenizer_of
from ..rewards.scorer import Scorer
from ..rollout.gym import Gym
from ..rollout.tools.toolbox import Toolbox
from ..rollout.worlds import World
from ..sampling.stopping import StopRules
from ..saving.origins import WeightOrigin
from ..update.terms import balancing_coef
from ..utils.user_code import as_list
from ..wrappers.wrapper import PolicyAndValueWrapper
from .checks import check_datasets, check_rows, check_settings_have_parts, check_wiring, check_world, training_rows
from .critic import choose_critic, critic_origin, describe_critic, load_critic, why_second_network
from .devices import use_one_device
from .images import image_reader
from .policy import adapt_policy, check_adapters, check_reference, open_policy
from .precision import settle_precision
from .rollouts import encoder_for


@dataclass(frozen=True)
class LoadedParts:
    """What `assemble_run` puts together. No model has been placed or sharded yet.

    Attributes:
        ref_model: The user's reference, or None.
        train_dataset: The user's dataset, or empty prompts for an environment to fill.
        router_coef: The weight of a mixture of experts' balancing loss.
        head_may_be_new: False for a critic that a script passed as an object, which trains as it did under TRL.
        critic_description: Which critic the run has and why, for the log.
    """

    args: PPOConfig
    networks: PolicyAndValueWrapper
    ref_model: Model | None
    world: World
    scorer: Scorer
    encoder: PromptEncoder
    rollout_func: Callable[[list[Any]], Any] | None
    train_dataset: Any
    router_coef: float
    critic_origin: WeightOrigin
    head_may_be_new: bool
    critic_description: str


def load_parts(
    args: PPOConfig,
    *,
    model: Any,
    trains_policy: bool,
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
) -> LoadedParts:
    """Load and check the arguments of `PPOTrainer`. Without `trains_policy` the policy is frozen, for `Critic.fit`."""
    set_seed(args.seed)

    # Check what can be checked before an adapter is put into the user's model.
    policy, head, processing_class = open_policy(
        model,
        processing_class,
        args,
        [train_dataset, eval_dataset],
        is_frozen=peft_config is not None or not trains_policy,
        has_replies=bool(as_list(tools) or environment_factory or gym_factory),
    )
    tokenizer, processor = tokenizer_of(processing_class), processor_of(processing_class)
    value_model = load_critic(value_model, args, adapted=value_peft_config is not None)
    may_be_new = value_model is None or getattr(base_of(value_model), "may_have_new_head", False)
    use_one_device(args, [policy, value_model])
    check_adapters(policy, peft_config, value_peft_config, args, trains_policy)
    ref_model = check_reference(ref_model, policy, tokenizer, args)
    world = _choose_world(tools, environment_factory, gym_factory, tokenizer)
    train_dataset = training_rows(train_dataset, world, args, trains_policy)
    scorer = Scorer(reward_model, reward_funcs, reward_processing_classes, policy, tokenizer, world, args)
    check_settings_have_parts(args, world, bool(scorer.sources), rollout_func is not None)
    check_wiring(args, train_dataset, eval_dataset)
    StopRules(tokenizer, policy, args)  # raises if the stop settings do not fit the model
    check_world(world, data_collator, policy, rollout_func)
    readers = [policy, value_model, ref_model, *(source.model for source in scorer.models if source.reads_ids)]
    images = image_reader(
        processor, policy, peft_config, value_model, ref_model, scorer.models, rollout_func is not None
    )
    encoder = _prompt_encoder(tokenizer, images, readers, data_collator, world, args)
    encoder = replace(encoder, takes_context=head is None)
    check_datasets(
        partial(check_rows, encoder_for(encoder, args), world, scorer.models), train_dataset, eval_dataset, args
    )
    router_coef = balancing_coef(policy, args.router_aux_loss_coef)
    args.derive_sizes(None if train_dataset is None else count_rows(train_dataset))

    origin = critic_origin(value_model, head, peft_config, policy, scorer.models, args, publishes_policy=trains_policy)
    need = _need_for_network(args, trains_policy, value_peft_config, train_dataset)
    adapters, description = (peft_config, value_peft_config), describe_critic(value_model, head, scorer.models, need)
    critic = choose_critic(value_model, head, adapters, policy, tokenizer, scorer.models, args, need is not None)
    policy = adapt_policy(policy, peft_config, args) if trains_policy else policy.requires_grad_(False)
    settle_precision(policy, critic, args)
    networks = PolicyAndValueWrapper(policy, critic, processing_class)
    parts = ref_model, world, scorer, encoder, rollout_func, train_dataset, router_coef
    return LoadedParts(args, networks, *parts, origin, may_be_new, description)


def _need_for_network(args: PPOConfig, trains_policy: bool, value_peft_config: Any, train_dataset: Any) -> str | None:
    """Say why a probe cannot be this run's critic, or return None."""
    if not trains_policy:
        return "it is fitted for publishing"
    if value_peft_config is not None:
        return "value_peft_config is given"
    if CONTEXT in column_names(train_dataset):
        return f"the rows have a {CONTEXT}"
    return why_second_network(args)


def _choose_world(tools: Any, environment_factory: Any, gym_factory: Any, tokenizer: Any) -> World:
    has_tools = bool(as_list(tools)) or environment_factory is not None
    if gym_factory is None:
        return Toolbox(tools, environment_factory, tokenizer) if has_tools else World()
    if has_tools:
        raise ValueError(
            "A gym answers every turn, so no tool could. Remove gym_factory, or `tools` and environment_factory."
        )
    return Gym(gym_factory, tokenizer)


def _prompt_encoder(
    tokenizer: Any, images: ImageReader, readers: list, collator: Any, world: World, args: PPOConfig
) -> PromptEncoder:
    """Build an encoder of prompts that fit all `readers` of the policy's ids. The first reader is the policy."""
    adapters = [adapter_for(model) for model in readers if model is not None]
    window = min(filter(None, [*(each.context_window for each in adapters), args.vllm_max_model_length]), default=None)
    chat_format = ChatFormat(tokenizer, world.template_keywords, adapters[0].has_encoder, images)
    return PromptEncoder(
        chat_format, adapters[0].vocabulary_size, window, all(a.has_encoder for a in adapters), collator
    )
