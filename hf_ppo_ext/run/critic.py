"""Choose and load the critic."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..backends import will_shard_weights
from ..config import PPOConfig
from ..modeling.adapter import adapter_for
from ..modeling.copies import critic_beside, duplicate, keeps_base, merged_copy, shares_weights
from ..modeling.critics import BackboneCritic, Probe, ValueHead, critic_on, refuse_probe
from ..modeling.loading import as_critic, shared_keywords
from ..modeling.parts import Model, base_of, has_score_head, has_trainable_weights, is_quantized
from ..rewards.models import RewardModel
from ..saving.origins import WeightOrigin, origin_beside_policy, origin_of
from .policy import refuse_other_vocabulary
from .precision import mixed_dtype

BYTES_PER_TRAINED_WEIGHT = 16  # the weight, its gradient and Adam's two moments


def load_critic(value_model: Any, args: PPOConfig, *, adapted: bool) -> Any:
    """Load a `value_model` that is given by id or folder. A language model gets a new head."""
    dtype = (adapted and mixed_dtype(args)) or torch.float32
    return as_critic(value_model, new_head=True, dtype=dtype, **shared_keywords(args.model_init_kwargs))


def why_second_network(args: PPOConfig) -> str | None:
    """Name a setting that only a critic with a value loss can honour. Returns None if the probe will do."""
    is_set = {
        "value_learning_rate": args.value_learning_rate is not None,
        "value_warmup_steps": args.value_warmup_steps,
        "num_value_epochs": args.extra_value_epochs,
        "freeze_value_attention": args.freeze_value_attention,
        "lam_value": args.lam_value not in (None, 1),
        "vf_coef": args.vf_coef not in (0, PPOConfig.vf_coef),
        "cliprange_value": args.cliprange_value != PPOConfig.cliprange_value,
    }
    return next((f"{name} is set" for name, value in is_set.items() if value), None)


def describe_critic(value_model: Any, shared_head: Any, rewards: Sequence[RewardModel], need: str | None) -> str:
    """Say which critic `choose_critic` gives for these arguments, and why."""
    if shared_head is not None:
        return "the model's own value head"
    if value_model is not None:
        return "the given value_model"
    if any(reward.can_start_critic for reward in rewards):
        return "a copy of the reward model, as in TRL, since that model shares the policy's tokenizer"
    return describe_second_network(need) if need else "a probe on the policy's hidden states, which is the default"


def describe_second_network(need: str) -> str:
    return f"a second network, copied from the policy, since {need}"


def choose_critic(
    value_model: Model,
    shared_head: ValueHead | None,
    adapters: tuple[PeftConfig | None, PeftConfig | None],
    policy: Model,
    tokenizer: PreTrainedTokenizerBase,
    rewards: Sequence[RewardModel],
    args: PPOConfig,
    needs_network: bool,
) -> Model:
    """Return the shared head, the user's critic, a copy of a reward model, or else a probe.

    `adapters` holds the PEFT configs of the policy and of the critic. With `needs_network`, a copy of the policy's
    backbone under a new head takes the place of the probe.
    """
    peft_config, value_peft_config = adapters
    if shared_head is not None:
        if value_model is not None or value_peft_config is not None:
            raise ValueError("The model's value head is the critic. Remove value_model and value_peft_config.")
        if args.freeze_value_attention:
            raise ValueError("A shared backbone's attention is the policy's too. Set freeze_value_attention=False.")
        shared_head.summary.bias.requires_grad_(False)  # the exported classifier has no bias
        _accept_if_frozen(shared_head, args)
        return shared_head
    starts = [reward.model for reward in rewards if reward.can_start_critic]
    if value_model is None and not starts and not needs_network:
        return Probe(adapter_for(policy).lm_head.in_features)
    if value_model is None and not starts:
        critic = critic_beside(policy) if _can_share_base(policy, adapters, args) else critic_on(merged_copy(policy))
    elif value_model is None and not isinstance(base_of(starts[0]), PreTrainedModel | BackboneCritic):
        critic = duplicate(starts[0]).requires_grad_(True)
    elif value_model is None:
        critic = merged_copy(starts[0])
        if adapter_for(critic).unused_parts():
            critic = critic_on(critic, critic.score.weight.detach())
    else:
        refuse_probe(value_model)
        if not isinstance(value_model, nn.Module) or not has_score_head(value_model):
            raise ValueError(
                "value_model needs a `base_model_prefix` and a `score` head, as a decoder loaded with "
                "AutoModelForSequenceClassification(..., num_labels=1) has."
            )
        if (labels := getattr(base_of(value_model).score, "out_features", 1)) != 1:
            raise ValueError(f"value_model has {labels} labels, and a critic needs one. Load it with num_labels=1.")
        refuse_other_vocabulary("value_model", value_model, policy, tokenizer)
        is_reward = any(shares_weights(value_model, reward.model) for reward in rewards)
        critic = duplicate(value_model) if is_reward else value_model

    if value_peft_config is not None:
        if isinstance(critic, PeftModel) or not isinstance(critic, PreTrainedModel | BackboneCritic):
            raise ValueError("value_peft_config needs a critic on a transformers backbone that has no adapter yet.")
        adapter = copy.deepcopy(value_peft_config)
        adapter.task_type = "SEQ_CLS"  # PEFT then trains the `score` head in full
        critic = get_peft_model(critic, adapter)
    elif value_model is None and (peft_config is not None or isinstance(policy, PeftModel)):
        size = sum(weight.numel() for weight in critic.parameters())
        warnings.warn(
            f"The policy trains an adapter, but its critic trains all of {size:,} weights, which with Adam take about "
            f"{size * BYTES_PER_TRAINED_WEIGHT / 1e9:.1f} GB. Pass value_peft_config to give it an adapter too.",
            stacklevel=3,
        )
    if args.freeze_value_attention:
        _freeze_attention(critic)
    _accept_if_frozen(critic, args)
    return critic


def critic_origin(
    value_model: Model,
    shared_head: ValueHead | None,
    peft_config: PeftConfig | None,
    policy: Model,
    rewards: Sequence[RewardModel],
    args: PPOConfig,
    publishes_policy: bool,
) -> WeightOrigin:
    """Return where the weights come from that `choose_critic` starts from. Call this before any adapter is added."""
    cache_dir = shared_keywords(args.model_init_kwargs).get("cache_dir")
    starts = [shared_head, value_model, *(reward.model for reward in rewards if reward.can_start_critic)]
    start = next((model for model in starts if isinstance(model, nn.Module)), None)
    origin = WeightOrigin() if start is None else origin_of(start, cache_dir)
    if not publishes_policy:  # a critic is no more public than the policy that it describes
        return origin | origin_of(policy, cache_dir)
    if start is None or start is shared_head:
        return origin | origin_beside_policy(policy, peft_config is not None, cache_dir)
    return origin


def _freeze_attention(critic: nn.Module) -> None:
    layers = [module for module in critic.modules() if type(module).__name__.endswith("Attention")]
    if not layers:
        raise ValueError("The critic has no attention layers to freeze. Set freeze_value_attention=False.")
    for layer in layers:
        layer.requires_grad_(False)


def _accept_if_frozen(critic: nn.Module, args: PPOConfig) -> None:
    if has_trainable_weights(critic):
        return
    remedy = "To train it, call requires_grad_(True) on it."
    for name in ("value_warmup_steps", "value_learning_rate", "num_value_epochs", "final_value_episodes"):
        if getattr(args, name):
            raise ValueError(f"The critic has no trainable weights, so {name} has nothing to act on. {remedy}")
    warnings.warn(f"The critic has no trainable weights, so only the policy is trained. {remedy}", stacklevel=4)


def _can_share_base(policy: Model, adapters: Sequence[PeftConfig | None], args: PPOConfig) -> bool:
    """Tell whether policy and critic can share base weights: both use adapters that keep them fixed, unsharded."""
    if will_shard_weights(args):
        return False
    if is_quantized(policy) and not getattr(policy, "is_loaded_in_4bit", False):  # an 8-bit layer moves its weight
        return False
    return all(adapter is not None and keeps_base(adapter) for adapter in adapters)
