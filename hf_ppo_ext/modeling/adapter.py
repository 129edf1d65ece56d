"""The model adapter: everything that depends on the family of a model.

Other code calls `adapter_for(model)`, and never looks at a model's type. A new kind of model is a subclass here.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, PreTrainedModel

from ..distributed.tensors import is_partitioned, without_zero3
from ..types import Image, TokenSequence
from .longrope import longrope_switch
from .parts import Model, base_of, has_score_head
from .vision import TEXT_ONLY, image_inputs, why_no_images

# Families whose tokens interact only through transformers' attention functions, and whose logits are the scaled
# `cap(head(backbone))`. The tests compare each with its own forward pass. Other families run on padded batches, through
# their own `forward` and `generate`.
FAST_FAMILIES = frozenset(
    {
        *("cohere", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral"),
        *("mixtral", "olmo2", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3", "stablelm", "starcoder2"),
    }
)


class ModelAdapter:
    """Describes and runs a decoder-only policy, critic or reward model."""

    auto_class = "AutoModelForCausalLM"
    peft_task = "CAUSAL_LM"
    has_encoder = False

    def __init__(self, model: Model) -> None:
        self.base = base_of(model)
        config: Any = getattr(self.base, "config", None)
        self.config: Any = config.get_text_config(decoder=True) if _has_text_config(config) else config

    # Parts

    @property
    def backbone(self) -> Model:
        """The module that turns token ids into hidden states."""
        if hasattr(self.base, self.base.base_model_prefix):
            return getattr(self.base, self.base.base_model_prefix)
        return next((child for child in self.base.children() if isinstance(child, PreTrainedModel)), self.base)

    @property
    def lm_head(self) -> nn.Linear:
        """The layer that turns hidden states into logits."""
        return self.base.get_output_embeddings()

    def standalone_backbone(self) -> Model:
        """Return the backbone as a model that can be saved on its own, for use in a critic. No weights are copied."""
        return self.backbone

    def unused_parts(self) -> list[nn.Module]:
        """List the modules that no training pass runs, such as a vision tower."""
        return []

    @property
    def why_no_images(self) -> str | None:
        """Why the model cannot read images, with the remedy. None if it can."""
        return TEXT_ONLY

    @property
    def image_token_id(self) -> int | None:
        """The placeholder that stands for a part of an image, if the model has one."""
        return getattr(getattr(self.base, "config", None), "image_token_id", None)

    def around(self, language_model: Model) -> Model | None:
        """Return a model in which `language_model` reads images from this model's tower, or None if it cannot."""
        return None

    def freeze_what_must_not_move(self) -> None:
        """Freeze the unused parts, which weight decay would change, and any weight that loading would reset."""
        for part in self.unused_parts():
            part.requires_grad_(False)
        if self.config.model_type == "youtu":  # its `from_pretrained` zeroes the padding row, which a tied head trains
            weight, row = self.base.get_input_embeddings().weight, self.config.pad_token_id
            if weight.requires_grad and row is not None:
                weight.register_hook(lambda grad: grad.index_fill(0, torch.tensor([row], device=grad.device), 0))

    # Limits

    @property
    def context_window(self) -> int | None:
        """The maximum sequence length, or None if there is no known limit.

        Dynamic RoPE does not extend it. There each new token changes the encoding of all earlier ones, so one forward
        pass cannot reproduce the probabilities of sampling.
        """
        window = getattr(self.config, "max_position_embeddings", None) or getattr(self.config, "max_seq_len", None)
        rope = getattr(self.config, "rope_parameters", None) or {}
        if window and rope.get("rope_type") in ("linear", "yarn") and rope.get("factor"):
            window = max(window, int((rope.get("original_max_position_embeddings") or window) * rope["factor"]))
        embeddings = getattr(getattr(self.base, "base_model", None), "embeddings", None)
        padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
        if window and padding is not None:  # RoBERTa-style models count positions from `padding_idx + 1`
            window -= padding + 1
        return window if window and window > 0 else None

    @property
    def vocabulary_size(self) -> int | None:
        """How many token ids the model accepts, or None if that cannot be told."""
        inner = getattr(self.backbone, "config", None) if has_score_head(self.base) else None
        return getattr(self.config, "vocab_size", None) or getattr(inner, "vocab_size", None)

    @property
    def rope_switch(self) -> int | None:
        """Under LongRoPE, the length above which a sequence switches to the long frequencies. Otherwise None."""
        return longrope_switch(self.config)

    @property
    def experts_per_token(self) -> int | None:
        """How many experts each token is routed to, or None if the model gives no router logits."""
        names = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k", "moe_topk")
        count = next(filter(None, (getattr(self.config, name, None) for name in names)), None)
        return count if isinstance(count, int) and hasattr(self.config, "output_router_logits") else None

    # Fast paths

    @property
    def is_fast(self) -> bool:
        """Whether packing, the tiled vocabulary head and our decoding loop are known to be right for the model."""
        return self.why_not_fast is None

    @property
    def why_not_fast(self) -> str | None:
        """The reason why the model cannot use the fast paths, or None if it can."""
        if not _is_stock(self.base):
            return "its class is not transformers' own"
        if self.base.config.model_type not in FAST_FAMILIES:
            return f"packing is not known to be right for {self.base.config.model_type}"
        kind = self.config._attn_implementation
        return None if kind in ("sdpa", "eager") or "flash" in kind else f"its attention is {kind}"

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
        """List the attention layers, which must keep packed sequences apart. Empty unless the model `is_fast`."""
        modules = self.base.modules() if self.is_fast else ()
        return [module for module in modules if type(module).__name__.endswith("Attention")]

    # Running

    @property
    def has_plain_backbone(self) -> bool:
        """Whether the backbone is known to return the states that the head reads, as its `last_hidden_state`."""
        return _is_stock(self.backbone) and self.backbone.get_output_embeddings() is None

    def pad(self, sequences: Sequence[TokenSequence]) -> tuple[dict[str, Any], list[int]]:
        """Make a right-padded row of each sequence.

        Returns:
            The model's inputs, and the index of each sequence's position 0 in the flattened outputs.
        """
        ids, mask = _padded([sequence.tokens[: sequence.length] for sequence in sequences])
        inputs = {"input_ids": ids, "attention_mask": mask}
        # transformers' own models compute their positions themselves. Ours restart at the padding, as in a packed row.
        if self.rope_switch or not _is_stock(self.base):
            inputs["position_ids"] = (mask.cumsum(dim=1) - 1) * mask
        return inputs, list(range(0, ids.numel(), ids.shape[1]))

    def generation_inputs(self, sequences: Sequence[TokenSequence]) -> dict[str, Any]:
        """Return the inputs with which the model's `generate` continues each response."""
        ids, mask = _padded([each.tokens for each in sequences], side="left")
        return {"input_ids": ids, "attention_mask": mask}

    def run_backbone(self, inputs: Mapping[str, Any]) -> tuple[Tensor, Any]:
        """Run the backbone, and return its `[rows, width, hidden]` states and its whole output."""
        is_stock = self.has_plain_backbone
        options = {"use_cache": False, "return_dict": True, "output_hidden_states": not is_stock}
        output = self.backbone(**{**inputs, **options})
        return output.last_hidden_state if is_stock else self.last_hidden_states(output), output

    def last_hidden_states(self, output: Any) -> Tensor:
        """Return the last layer's hidden states from the output of a pass with `output_hidden_states=True`."""
        return output.hidden_states[-1]


class MultimodalAdapter(ModelAdapter):
    """A language model inside a wrapper with a vision or audio tower. Passes get features, and skip the tower."""

    auto_class = "AutoModelForImageTextToText"

    @property
    def backbone(self) -> Model:
        models = (part for part in self.base.modules() if isinstance(part, PreTrainedModel))
        backbones = (part for part in models if part.config is self.config and part.get_output_embeddings() is None)
        return next(backbones, None) or self.base.get_decoder()

    def unused_parts(self) -> list[nn.Module]:
        used = {self.backbone, self.base.score if has_score_head(self.base) else self.lm_head}

        def unused(module: nn.Module) -> list[nn.Module]:
            if used.isdisjoint(module.modules()):
                return [module]
            return [] if module in used else [part for child in module.children() for part in unused(child)]

        return unused(self.base)

    @property
    def wrapper(self) -> Model:
        """The module that holds the tower and the backbone, and no head."""
        backbone = self.backbone
        return next(module for module in self.base.modules() if backbone in module.children())

    @property
    def why_no_images(self) -> str | None:
        return why_no_images(self.base.config)

    @property
    def tower(self) -> Model:
        """The wrapper without its language model."""
        return self._wrapper_with(None)

    def around(self, language_model: Model) -> Model | None:
        config: Any = getattr(language_model, "config", None)
        if self.why_no_images or type(config) is not type(self.config) or config.hidden_size != self.config.hidden_size:
            return None
        view = self._wrapper_with(language_model)
        view.config = copy.copy(view.config)
        view.config.text_config = config
        return view

    def _wrapper_with(self, language_model: Model | None) -> Model:
        """Return a shallow copy of the wrapper, which shares every module but the language model with it."""
        wrapper, own = self.wrapper, self.backbone
        view = object.__new__(type(wrapper))
        modules = {name: language_model if part is own else part for name, part in wrapper._modules.items()}
        vars(view).update(vars(wrapper), _modules=modules)
        return view

    def pad(self, sequences: Sequence[TokenSequence]) -> tuple[dict[str, Any], list[int]]:
        inputs, starts = super().pad(sequences)
        return self._with_images(inputs, [x for each in sequences for x in each.images_within(each.length)]), starts

    def generation_inputs(self, sequences: Sequence[TokenSequence]) -> dict[str, Any]:
        images = [image for each in sequences for image in each.images_within(len(each.tokens))]
        return self._with_images(super().generation_inputs(sequences), images)

    def _with_images(self, inputs: dict[str, Any], images: Sequence[Image]) -> dict[str, Any]:
        if not images:
            return inputs
        return inputs | image_inputs(self.wrapper, inputs["input_ids"], images, self.backbone.device)

    def run_backbone(self, inputs: Mapping[str, Any]) -> tuple[Tensor, Any]:
        # ZeRO-3 needs every process to call the same modules in the same order, with or without an image.
        must_match = is_partitioned(next(self.backbone.parameters())) and not self.why_no_images
        if not (must_match or {"mm_encoder_outputs", "pixel_values"} & inputs.keys()):
            return super().run_backbone(inputs)
        outputs, wrapper = [], self.wrapper
        # The wrapper may drop parts of the backbone's output. Its own hooks belong to the policy, so skip those.
        with self.backbone.register_forward_hook(lambda _module, _inputs, output: outputs.append(output)):
            type(wrapper).forward(wrapper, **{**inputs, "use_cache": False, "return_dict": True})
        return outputs[0].last_hidden_state, outputs[0]


class EncoderDecoderAdapter(ModelAdapter):
    """An encoder-decoder model. The encoder reads the prompt, and the decoder a start token and the response.

    The start token takes the position of the prompt's last token, so that positions match a decoder-only model's.
    """

    auto_class = "AutoModelForSeq2SeqLM"
    peft_task = "SEQ_2_SEQ_LM"
    has_encoder = True
    experts_per_token = None

    @property
    def backbone(self) -> Model:
        return getattr(self.base, self.base.base_model_prefix, self.base)  # T5 has no separate backbone module

    @property
    def start_token(self) -> int | None:
        """The decoder's first input."""
        owners = (self.config, getattr(self.base, "generation_config", None), getattr(self.config, "decoder", None))
        found = (getattr(owner, f"{name}_token_id", None) for name in ("decoder_start", "bos") for owner in owners)
        return next((token for token in found if token is not None), None)

    def standalone_backbone(self) -> Model:
        backbone = self.backbone
        if backbone is self.base:
            with without_zero3(), init_empty_weights(include_buffers=False):
                backbone = AutoModel.from_config(self.config, dtype=self.base.dtype)
            for name, _ in list(backbone.named_children()):
                setattr(backbone, name, getattr(self.base, name))
        backbone.config.decoder_start_token_id = self.start_token
        return backbone

    def pad(self, sequences: Sequence[TokenSequence]) -> tuple[dict[str, Tensor], list[int]]:
        prompts = [sequence.tokens[: sequence.prompt_length] for sequence in sequences]
        responses = [each.tokens[len(prompt) : each.length] for each, prompt in zip(sequences, prompts, strict=True)]
        ids, mask = _padded([[self.start_token or 0, *response] for response in responses])
        inputs = dict(zip(("input_ids", "attention_mask"), _padded(prompts), strict=True))
        inputs |= {"decoder_input_ids": ids, "decoder_attention_mask": mask}
        return inputs, [row * ids.shape[1] - (len(prompt) - 1) for row, prompt in enumerate(prompts)]

    def generation_inputs(self, sequences: Sequence[TokenSequence]) -> dict[str, Tensor]:
        ids, mask = _padded([each.prompt for each in sequences])
        # All responses are equally long.
        decoder_ids = torch.tensor([[self.start_token, *each.response] for each in sequences])
        inputs = {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": decoder_ids}
        return inputs | {"decoder_start_token_id": decoder_ids[0, 0]}

    def last_hidden_states(self, output: Any) -> Tensor:
        return output.decoder_hidden_states[-1]


def adapter_class(config: Any) -> type[ModelAdapter]:
    """Return the kind of adapter for models with `config`, which may be None."""
    if getattr(config, "is_encoder_decoder", False):
        return EncoderDecoderAdapter
    return MultimodalAdapter if _has_text_config(config) else ModelAdapter


def adapter_for(model: Model) -> ModelAdapter:
    """Return the adapter for the family of `model`."""
    return adapter_class(getattr(base_of(model), "config", None))(model)


def _has_text_config(config: Any) -> bool:
    is_decoder = hasattr(config, "get_text_config") and not config.is_encoder_decoder
    return is_decoder and config.get_text_config(decoder=True) is not config


def _is_stock(module: nn.Module) -> bool:
    """Tell whether the class is transformers' own or ours. A subclass or remote code may behave differently."""
    return type(module).__module__.startswith("transformers.models.") or vars(type(module)).get("is_stock", False)


def _padded(rows: Sequence[list[int]], side: str = "right") -> tuple[Tensor, Tensor]:
    ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=-1, padding_side=side)
    return ids.clamp(min=0), (ids >= 0).long()


def refuse_unsupported_policy(model: Model) -> None:
    """Raise unless `model` is a language model that reads and writes text."""
    if (config := getattr(model, "config", None)) is None:
        raise TypeError(f"The policy must be a language model or its id, but is a {type(model).__name__}.")
    adapter, name = adapter_for(model), type(base_of(model)).__name__
    if getattr(adapter.base, "main_input_name", "input_ids") != "input_ids":
        raise ValueError(f"{name} reads {adapter.base.main_input_name}. Use a model that reads text.")
    if not hasattr(adapter.lm_head, "in_features"):
        raise ValueError(f"{name} has no language-model head. Load it with {adapter.auto_class}.")
    is_bert = config.model_type.endswith(("bert", "berta", "electra"))
    if getattr(config, "is_decoder" if is_bert else "causal", True) is False:
        raise ValueError(f"{config.model_type} is an encoder. Use a language model with a decoder.")
    if isinstance(adapter, EncoderDecoderAdapter) and adapter.start_token is None:
        raise ValueError(f"{name} names no first token for its decoder. Set config.decoder_start_token_id.")
    for peft_config in getattr(model, "peft_config", {}).values():
        refuse_unsupported_peft(peft_config)


def refuse_unsupported_peft(adapter: Any) -> None:
    reads_input = adapter.peft_type in ("XLORA", "ADAPTION_PROMPT", "POLY", "SHADOW")
    if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None) or reads_input:
        raise ValueError(
            f"This {adapter.peft_type.value} adapter depends on the input, or adds tokens to it. "
            "Use one that only changes weights, such as plain LoRA."
        )
