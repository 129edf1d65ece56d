"""The model adapter: everything that depends on the family of a model.

Other code asks `adapter_for(model)`, and never looks at a model's type. A new kind of model is a subclass here.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from .parts import Model, base_of, has_score_head

# Families that mix tokens only in transformers' attention functions, and whose logits are `cap(head(backbone))`,
# scaled. The tests compare each with its own forward pass. Any other runs padded, through `forward` and `generate`.
FAST_FAMILIES = frozenset(
    {
        *("cohere", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral"),
        *("mixtral", "olmo2", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3", "stablelm", "starcoder2"),
    }
)


class ModelAdapter:
    """Describes and runs a decoder-only policy, critic or reward model."""

    def __init__(self, model: Model) -> None:
        self.base = base_of(model)
        self.config: Any = getattr(self.base, "config", None)

    @property
    def backbone(self) -> Model:
        """The module that turns token ids into hidden states."""
        return getattr(self.base, self.base.base_model_prefix)

    @property
    def lm_head(self) -> nn.Linear:
        """The layer that turns hidden states into logits."""
        return self.base.get_output_embeddings()

    @property
    def context_window(self) -> int | None:
        """The most tokens in a sequence, or None if there is no known limit."""
        window = getattr(self.config, "max_position_embeddings", None) or getattr(self.config, "max_seq_len", None)
        rope = getattr(self.config, "rope_parameters", None) or {}
        if window and rope.get("rope_type") in ("linear", "dynamic", "yarn") and rope.get("factor"):
            window = max(window, int((rope.get("original_max_position_embeddings") or window) * rope["factor"]))
        embeddings = getattr(getattr(self.base, "base_model", None), "embeddings", None)
        padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
        if window and padding is not None:  # RoBERTa and its kin number their positions from after this one
            window -= padding + 1
        return window if window and window > 0 else None

    @property
    def vocabulary_size(self) -> int | None:
        """How many token ids the model accepts, or None if that cannot be told."""
        inner = getattr(self.backbone, "config", None) if has_score_head(self.base) else None
        return getattr(self.config, "vocab_size", None) or getattr(inner, "vocab_size", None)

    @property
    def is_fast(self) -> bool:
        """Whether packing, the tiled vocabulary head and our decoding loop are known to be right for the model."""
        return (
            type(self.base).__module__.startswith("transformers.models.")  # a subclass or remote code may do anything
            and self.config.model_type in FAST_FAMILIES
            and self.config._attn_implementation in ("sdpa", "eager")
        )

    @property
    def logit_transform(self) -> tuple[float, float | None]:
        """The scale and the soft cap that a fast family applies to its head's output."""
        config = self.config
        if config.model_type == "cohere":
            return config.logit_scale, None
        if config.model_type == "granite":
            return 1 / config.logits_scaling, None
        return 1.0, config.final_logit_softcapping if config.model_type in ("gemma2", "gemma3_text") else None

    def packable_attention_layers(self) -> list[Any]:
        """List the layers that have to keep packed sequences apart. A model that is not fast has none."""
        return (
            [layer for layer in self.base.modules() if type(layer).__name__.endswith("Attention")]
            if self.is_fast
            else []
        )

    def hidden_states(self, inputs: Mapping[str, Any]) -> Tensor:
        """Run the backbone, and return its `[rows, width, hidden]` output."""
        if self.is_fast:
            return self.backbone(**inputs, use_cache=False, return_dict=True).last_hidden_state
        return self.backbone(**inputs, use_cache=False, return_dict=True, output_hidden_states=True).hidden_states[-1]


def adapter_for(model: Model) -> ModelAdapter:
    """Return the adapter for the family of `model`."""
    return ModelAdapter(model)


def refuse_unsupported_policy(model: Model) -> None:
    config = getattr(model, "config", None)
    if config is None:
        raise TypeError(f"The policy must be a causal language model or its id, but is a {type(model).__name__}.")
    refuse_unsupported_config(config)
    if adapter_for(model).lm_head is None:
        raise ValueError(f"{type(base_of(model)).__name__} has no language-model head. Use AutoModelForCausalLM.")
    for adapter in getattr(model, "peft_config", {}).values():
        refuse_unsupported_peft(adapter)


def refuse_unsupported_config(config: Any) -> None:
    if config.is_encoder_decoder:
        raise ValueError(f"{config.model_type} is an encoder-decoder model. Use a decoder-only language model.")
    if any(getattr(config, part, None) is not None for part in ("vision_config", "audio_config", "text_config")):
        raise ValueError(f"{config.model_type} is a multimodal model. Use a text-only causal language model.")
    if getattr(config, "is_decoder", True) is False and config.model_type.endswith(("bert", "berta", "electra")):
        raise ValueError(f"{config.model_type} is an encoder. Use a decoder-only language model.")


def refuse_unsupported_peft(adapter: Any) -> None:
    if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None) or adapter.peft_type == "XLORA":
        raise ValueError(
            f"This {adapter.peft_type.value} adapter depends on the input, or adds tokens to it. "
            "Use one that only changes weights, such as plain LoRA."
        )
