"""What is known about a model: its parts, its limits, and whether the fast paths may serve it."""

from typing import Any

from peft import PeftModel
from torch import nn

Model = Any  # transformers and PEFT models forward most attributes at run time

# Families whose attention mask follows `position_ids` and whose logits are `cap(head(backbone))`, scaled.
# The tests compare each with a plain forward pass. Every other family takes the plain paths.
FAST_FAMILIES = frozenset(
    {
        *("cohere", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral"),
        *("mixtral", "olmo2", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3", "stablelm", "starcoder2"),
    }
)


def base_of(model: Model) -> Model:
    """The model under a PEFT wrapper. Its layers still carry the adapter."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def backbone_of(model: Model) -> Model:
    base = base_of(model)
    return getattr(base, base.base_model_prefix)


def has_score_head(model: Model) -> bool:
    base = base_of(model)
    return hasattr(base, "score") and hasattr(base, getattr(base, "base_model_prefix", ""))


def is_fast_family(model: Model) -> bool:
    base = base_of(model)
    return (
        type(base).__module__.startswith("transformers.models.")  # a subclass or remote code may do anything
        and base.config.model_type in FAST_FAMILIES
        and base.config._attn_implementation in ("sdpa", "eager")
    )


def fits_sliding_window(model: Model, length: int) -> bool:
    """Whether plain causal attention is right for a sequence this long."""
    return length <= (getattr(base_of(model).config, "sliding_window", None) or length)


def is_compiled(model: Model) -> bool:
    return any(module._compiled_call_impl is not None for module in model.modules())


def logit_transform(model: Model) -> tuple[float, float | None]:
    """The scale and the soft cap that a fast family applies to its head's output."""
    config = model.config
    if config.model_type == "cohere":
        return config.logit_scale, None
    if config.model_type == "granite":
        return 1 / config.logits_scaling, None
    return 1.0, config.final_logit_softcapping if config.model_type in ("gemma2", "gemma3_text") else None


def context_window(model: Model) -> int | None:
    config = getattr(base_of(model), "config", None)
    window = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if window and rope.get("rope_type") in ("linear", "dynamic", "yarn") and rope.get("factor"):
        window = max(window, int((rope.get("original_max_position_embeddings") or window) * rope["factor"]))
    return window if window and window > 0 else None


def vocabulary_size(model: Model) -> int | None:
    """How many token ids the model accepts, where that can be told."""
    base = base_of(model)
    for owner in (base, backbone_of(base) if has_score_head(base) else None):
        size = getattr(getattr(owner, "config", None), "vocab_size", None)
        if size is not None:
            return size
    return None


def is_quantized(model: Model) -> bool:
    return bool(getattr(base_of(model), "is_quantized", False))


def block_names(*models: nn.Module) -> list[str]:
    """The class names of the repeated layers, which are the units of sharding and compilation."""
    modules = [module for model in models for module in model.modules()]
    declared = {name for module in modules for name in getattr(module, "_no_split_modules", None) or ()}
    return sorted(declared & {type(module).__name__ for module in modules})


def refuse_unsupported_policy(model: Model) -> None:
    config = getattr(model, "config", None)
    if config is None:
        raise TypeError(f"The policy must be a causal language model or its id, but is a {type(model).__name__}.")
    refuse_unsupported_config(config)
    if base_of(model).get_output_embeddings() is None:
        raise ValueError(f"{type(base_of(model)).__name__} has no language-model head. Use AutoModelForCausalLM.")
    for adapter in getattr(model, "peft_config", {}).values():
        refuse_unsupported_adapter(adapter)


def refuse_unsupported_config(config: Any) -> None:
    if config.is_encoder_decoder:
        raise ValueError(f"{config.model_type} is an encoder-decoder model. Use a decoder-only language model.")
    if any(getattr(config, part, None) is not None for part in ("vision_config", "audio_config", "text_config")):
        raise ValueError(f"{config.model_type} is a multimodal model. Use a text-only causal language model.")
    if getattr(config, "is_decoder", True) is False and config.model_type.endswith(("bert", "berta", "electra")):
        raise ValueError(f"{config.model_type} is an encoder. Use a decoder-only language model.")


def refuse_unsupported_adapter(adapter: Any) -> None:
    if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None) or adapter.peft_type == "XLORA":
        raise ValueError(
            f"This {adapter.peft_type.value} adapter depends on the input, or adds tokens to it. "
            "Use one that only changes weights, such as plain LoRA."
        )
