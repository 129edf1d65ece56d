"""An adapter's base model: recognising it by a sample of its weights, and finding its revision on the Hub."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from peft import PeftModel
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from ..distributed.tensors import is_sharded, whole
from ..modeling.copies import changing_tensors
from ..modeling.loading import is_hub_id, source_name, source_revision
from ..modeling.parts import Model, base_of

SAMPLE_SIZE = 64  # values per tensor
FP32_TOLERANCE = 1e-4  # of a tensor's scale. PiSSA's base comes from an SVD, whose rounding varies by machine.
# These initialisations change the base weights using data or random numbers, which loading cannot repeat.
UNREPEATABLE_INITS = ("pissa_niter", "corda", "astra", "lora_ga")
# Adapter settings that do not change what saved tensors compute, or that their names and shapes already show
IGNORED_SETTINGS = (
    *("base_model_name_or_path", "revision", "inference_mode", "peft_version", "auto_mapping", "task_type"),
    *("target_modules", "exclude_modules", "modules_to_save", "init_lora_weights", "init_weights", "eva_config"),
)


def _sample(tensor: Tensor) -> Tensor:
    flat = tensor.detach().flatten()
    places = torch.randint(len(flat), (SAMPLE_SIZE,), generator=torch.Generator().manual_seed(0))
    return flat[places.to(flat.device)].to("cpu", torch.float32)


def sample_base(model: Model) -> dict[str, Tensor]:
    """Sample a few values from each frozen weight that checkpoints leave out, unless it is quantized.

    Every process must call this.
    """
    changing, samples = {id(tensor) for tensor in changing_tensors(model).values()}, {}
    for name, weight in base_of(model).named_parameters():
        if id(weight) in changing or weight.is_meta or hasattr(weight, "quant_state") or not weight.is_floating_point():
            continue
        full = whole(weight) if is_sharded(weight) else weight
        if full.numel():
            samples[name.replace(".base_layer.", ".")] = _sample(full)
    return samples


def _half_precision_epsilon(values: Tensor) -> float:
    """Return the epsilon of the 16-bit dtype that represents the values exactly, or 0 if none does."""
    halves = (dtype for dtype in (torch.bfloat16, torch.float16) if values.to(dtype).float().equal(values))
    return next((torch.finfo(dtype).eps for dtype in halves), 0.0)


def _are_close(first: Tensor, second: Tensor) -> bool:
    roundings = {_half_precision_epsilon(first), _half_precision_epsilon(second)}
    slack = max(roundings) if len(roundings) > 1 else 0.0
    return torch.allclose(first, second, rtol=slack, atol=FP32_TOLERANCE * first.abs().max().item() + 1e-7)


def differing_weights(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> list[str]:
    """Return the names of the weights whose samples differ by more than a change of dtype would explain."""
    return sorted(name for name in first.keys() & second.keys() if not _are_close(first[name], second[name]))


def find_revision(model: PeftModel, samples: Mapping[str, Tensor]) -> str | None:
    """Return the revision of the adapter's base on the Hub, or None for the default branch.

    transformers does not record the revision. So for a model that the user loaded, the weights are compared with
    each revision in the Hub cache.
    """
    name = source_name(model)
    if (known := source_revision(model) or model.active_peft_config.revision) or not is_hub_id(name):
        return known and str(known)
    cache = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
    main = (cache / "refs/main").read_text().strip() if os.path.isfile(cache / "refs/main") else None
    others = [folder for folder in sorted(cache.glob("snapshots/*")) if folder.name != main]
    if not others:
        return None

    def count_matching_tensors(snapshot: Path) -> int:
        files = [*snapshot.glob("model*.safetensors")] or [*snapshot.glob("pytorch_model*.bin")]
        prefix = base_of(model).base_model_prefix  # some repos store their tensors without this prefix
        return sum(
            _are_close(samples[key], _sample(tensor))
            for file in files
            for stored, tensor in load_state_dict(str(file)).items()
            for key in samples.keys() & {stored, f"{prefix}.{stored}"}
        )

    best = max([cache / f"snapshots/{main}", *others], key=count_matching_tensors)  # main comes first, so it wins a tie
    return best.name if best in others else None


def needs_merging(model: Model) -> bool:
    """Tell whether the adapter's initialisation changed its base in a way that loading cannot repeat."""
    start = getattr(model.active_peft_config, "init_lora_weights", "") if isinstance(model, PeftModel) else ""
    return str(start).lower().startswith(UNREPEATABLE_INITS)


def adapter_settings(model: Model) -> dict[str, Any]:
    """Return the adapter settings that affect what its weights compute, as JSON values, or {} for no adapter."""
    settings = model.active_peft_config.to_dict() if isinstance(model, PeftModel) else {}
    kept = {name: value for name, value in settings.items() if name not in IGNORED_SETTINGS and "dropout" not in name}
    return json.loads(json.dumps(kept, default=lambda value: sorted(value) if isinstance(value, set) else str(value)))
