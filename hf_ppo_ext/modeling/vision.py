"""The inputs and outputs of the wrapper that joins a vision tower to a language model."""

import inspect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import BatchFeature
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ..types import Image
from .parts import Model

# The families whose passes on shared features the tests compare with their own forward pass on pixels. Others may
# need further inputs, and would be wrong without an error.
IMAGE_FAMILIES = frozenset(
    {
        *("gemma3", "gemma4", "idefics3", "internvl", "lfm2_vl", "llava", "mistral3", "smolvlm"),
        *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
    }
)
MIN_TRANSFORMERS = "5.18"  # the first version whose models take `mm_encoder_outputs`
TEXT_ONLY = "the model reads only text. Use a vision-language model, remove the image, or rename its column"
GRID = "image_grid_thw"  # Qwen's models derive an image's positions from its grid


def why_no_images(config: Any) -> str | None:
    """Say why a multimodal model with `config` cannot read images here, and what to do. Returns None if it can."""
    if Version(transformers.__version__).release < Version(MIN_TRANSFORMERS).release:
        return f"images need transformers {MIN_TRANSFORMERS} or later, and you have {transformers.__version__}. Upgrade"
    if config.model_type not in IMAGE_FAMILIES:
        return f"images are not supported for {config.model_type}. Use one of {', '.join(sorted(IMAGE_FAMILIES))}"
    return None


def encode_image(wrapper: Model, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Run the tower and the projector on a processor's outputs for one image, and return the features on the CPU."""
    taken = inspect.signature(wrapper.get_image_features).parameters
    pixels = BatchFeature({name: x for name, x in inputs.items() if name in taken}).to(wrapper.dtype).to(wrapper.device)
    output = wrapper.get_image_features(**pixels, return_dict=True)
    # The tower's own hidden states are many times larger, and no language model reads them.
    kept = {name: output.get(name) for name in ("pooler_output", "deepstack_features")} | {GRID: inputs.get(GRID)}
    return tree_map_only(Tensor, Tensor.cpu, {name: x for name, x in kept.items() if x is not None})


def image_inputs(wrapper: Model, ids: Tensor, images: Sequence[Image], device: torch.device) -> dict[str, Any]:
    """Return the keywords that make `wrapper` read `images` at the placeholders of the padded `ids`."""
    is_placeholder = ids == images[0].token_id
    if is_placeholder.sum() != sum(image.placeholders for image in images):
        raise ValueError("A sequence has the model's image token without an image. Remove the token from it.")
    features = tree_map_only(Tensor, lambda x: x.to(device), [image.features for image in images])
    output = BaseModelOutputWithPooling(pooler_output=_joined([each["pooler_output"] for each in features]))
    if "deepstack_features" in features[0]:
        layers = zip(*(each["deepstack_features"] for each in features), strict=True)
        output.deepstack_features = [_joined(layer) for layer in layers]
    inputs: dict[str, Any] = {"mm_encoder_outputs": {"image": output}}
    if GRID in features[0]:
        inputs[GRID] = torch.cat([each[GRID] for each in features])
    # Without token types, Gemma's attention inside an image would be causal, and Qwen's positions wrong.
    taken = inspect.signature(wrapper.forward).parameters
    return inputs | {name: is_placeholder.long() for name in ("token_type_ids", "mm_token_type_ids") if name in taken}


def _joined(parts: Sequence[Any]) -> Any:
    """Join the features of several images. A family has them either as one tensor or as a list of tensors."""
    return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else list(itertools.chain(*parts))
