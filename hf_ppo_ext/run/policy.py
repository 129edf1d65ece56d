"""Load the policy and the reference."""

import copy
import os
from collections.abc import Sequence
from typing import Any

from peft import PeftConfig, PeftModel, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import PreTrainedTokenizerBase

from ..config import PPOConfig
from ..data.datasets import shows_images
from ..modeling.adapter import adapter_for, refuse_unsupported_peft, refuse_unsupported_policy
from ..modeling.copies import frozen_snapshot, shares_weights
from ..modeling.loading import (
    as_policy,
    find_tokenizer,
    hub_keywords,
    load_policy,
    shared_keywords,
    source_name,
)
from ..modeling.parts import Model, Name, base_of, has_trainable_weights, is_quantized
from ..modeling.precision import should_widen, widen
from ..modeling.processors import find_processing_class, tokenizer_of
from ..modeling.vocabulary import vocabulary_mismatch
from ..wrappers.value_head import PreTrainedModelWrapper, ValueHead
from .precision import mixed_dtype


def open_policy(
    model: Any, processing_class: Any, args: PPOConfig, datasets: Sequence[Any], *, is_frozen: bool, has_replies: bool
) -> tuple[Model, ValueHead | None, Any]:
    """Return the language model, the value head that shares its backbone if there is one, and the processing class."""
    if model is None:
        raise ValueError("Pass the policy as `model`: a language model or its id.")
    keywords = args.model_init_kwargs if isinstance(args.model_init_kwargs, dict) else {}
    name, head = None, None
    if isinstance(model, str | os.PathLike):
        name = os.fspath(model)
        model = load_policy(name, adapted=is_frozen, base_dtype=mixed_dtype(args), **keywords)
    elif unused := keywords.keys() - shared_keywords(keywords).keys():
        raise ValueError(f"model_init_kwargs has {sorted(unused)}, which only apply to a `model` given by id.")
    if isinstance(model, PreTrainedModelWrapper):
        model, head = model.pretrained_model, model.v_head
    refuse_unsupported_policy(model)

    if processing_class is None:
        source = {**hub_keywords(keywords), "trust_remote_code": keywords.get("trust_remote_code")}
        found = (
            default_processing_class(each, model, datasets, has_replies, **source)
            for each in (name or "", source_name(model))
        )
        processing_class = next(filter(None, found), None)
    if not hasattr(tokenizer_of(processing_class), "get_vocab"):
        raise ValueError("Pass the policy's tokenizer or processor as `processing_class`.")
    return model, head, processing_class


def default_processing_class(
    name: str, policy: Model, datasets: Sequence[Any], has_replies: bool, **source: Any
) -> Any:
    """Load the policy's tokenizer, or its processor if `datasets` have images or if tools or a gym may give some."""
    has_images = not adapter_for(policy).why_no_images and any(map(shows_images, datasets))
    return find_processing_class(name, policy, has_images or (None if has_replies else False), **source)


def check_adapters(policy: Model, peft_config: Any, value_peft_config: Any, args: PPOConfig, trains: bool) -> None:
    for name, config in (("peft_config", peft_config), ("value_peft_config", value_peft_config)):
        if config is not None:
            if not isinstance(config, PeftConfig):
                raise TypeError(f"{name} must be a PeftConfig such as LoraConfig, but is a {type(config).__name__}.")
            refuse_unsupported_peft(config)
    if isinstance(policy, PeftModel):
        if peft_config is not None:
            raise ValueError("The model already has an adapter. Remove peft_config, or call merge_and_unload() first.")
        adapters = list(policy.peft_config)
    elif any(isinstance(module, BaseTunerLayer) for module in policy.modules()):
        raise ValueError(
            "The model has adapter layers, but is no PeftModel. If an earlier trainer put them in, load the model "
            "again or pass that trainer's policy_model. Else use PeftModel.from_pretrained(..., is_trainable=True)."
        )
    else:
        adapters = [] if peft_config is None else [args.model_adapter_name or "default"]
        if trains and peft_config is None and is_quantized(policy):
            raise ValueError("Quantized weights cannot be trained. Pass a peft_config to train an adapter on them.")
    for setting in ("model_adapter_name", "ref_adapter_name"):
        if getattr(args, setting) not in (None, *adapters):
            raise ValueError(f"{setting}={getattr(args, setting)!r} is not among the model's adapters: {adapters}.")


def adapt_policy(policy: Model, peft_config: Any, args: PPOConfig) -> Model:
    """Put the adapter on the policy, or activate the one to train."""
    if peft_config is not None:
        if peft_config.task_type in ("CAUSAL_LM", "SEQ_2_SEQ_LM"):  # the CLI says CAUSAL_LM for any model
            peft_config = copy.copy(peft_config)
            peft_config.task_type = adapter_for(policy).peft_task
        policy = get_peft_model(policy, peft_config, args.model_adapter_name or "default")
    elif args.model_adapter_name is not None:
        policy.set_adapter(args.model_adapter_name)
    adapter_for(policy).freeze_what_must_not_move()
    if not has_trainable_weights(policy):
        raise ValueError("The policy has no trainable weights. Load an adapter with is_trainable=True.")
    return policy


def refuse_other_vocabulary(role: str, model: Model, policy: Model, tokenizer: PreTrainedTokenizerBase) -> None:
    name = source_name(model)
    own_tokenizer = None if name == source_name(policy) else find_tokenizer(name)
    if evidence := vocabulary_mismatch(model, own_tokenizer, policy, tokenizer):
        raise ValueError(f"{role} must share the policy's tokenizer, but {evidence}. Pass {role}=None for a copy.")


def check_reference(ref_model: Model, policy: Model, tokenizer: PreTrainedTokenizerBase, args: PPOConfig) -> Model:
    """Return the user's reference, loaded and without any value head, or None."""
    if isinstance(ref_model, Name):
        keywords = shared_keywords(args.model_init_kwargs) | {"dtype": base_of(policy).dtype}
        ref_model = as_policy(ref_model, **keywords).requires_grad_(False)
    if isinstance(ref_model, PreTrainedModelWrapper):
        ref_model = ref_model.pretrained_model
    if ref_model is None:
        return None
    refuse_unsupported_policy(ref_model)
    if shares_weights(policy, ref_model):
        raise ValueError("ref_model is the policy, or shares its weights. Pass ref_model=None for a frozen copy.")
    if args.ref_adapter_name is not None:
        raise ValueError("Both ref_model and ref_adapter_name name the reference. Keep one.")
    refuse_other_vocabulary("ref_model", ref_model, policy, tokenizer)
    return ref_model


def choose_reference(ref_model: Model, policy: Model, args: PPOConfig, *, sharded: bool) -> Model:
    if args.kl_coef == 0 and args.kl_loss_coef == 0:
        return None
    if ref_model is not None:
        if sharded and not (args.bf16 or args.fp16) and should_widen(ref_model, policy):
            widen(ref_model)  # permanently, since shards cannot change their dtype for one pass
        return ref_model
    # A sharded weight belongs to one model.
    return frozen_snapshot(policy, adapter=args.ref_adapter_name, share_base=not sharded)
