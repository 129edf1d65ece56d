"""Which of a critic's weights are known to be public. All other weights are treated as private.

A weight is known to be public in two cases: the same push publishes it as part of the policy, or it was downloaded from
a Hub repo that is public now. This module finds the repos, and `hub.py` asks the Hub about them before a push.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub import constants
from peft import PeftModel
from torch import Tensor, nn
from transformers.modeling_utils import load_state_dict

from ..distributed.tensors import is_sharded, whole
from ..modeling.loading import is_hub_id, own_name, source_name
from ..modeling.parts import Model, is_quantized

COMPARED_VALUES = 256  # at each end of a tensor
WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")


@dataclass(frozen=True)
class WeightOrigin:
    """Where some weights came from. They are public if `unknown` is None and all the `repos` are public.

    Attributes:
        repos: The Hub repos that the weights were downloaded from.
        unknown: Describes the source of any weights that no repo accounts for, to follow "has weights from".
    """

    repos: tuple[str, ...] = ()
    unknown: str | None = None

    def __or__(self, other: "WeightOrigin") -> "WeightOrigin":
        return WeightOrigin(tuple(dict.fromkeys((*self.repos, *other.repos))), self.unknown or other.unknown)


UNRECORDED = WeightOrigin(unknown="a source that was not recorded")


def origin_of(model: nn.Module, cache_dir: str | None = None) -> WeightOrigin:
    """Return the origin of all the model's weights. Every process must call this, since weights may be sharded."""
    weights = dict(model.named_parameters())
    lora_outputs = [weight for name, weight in weights.items() if ".lora_B." in name]
    if lora_outputs and not any(map(_fingerprints, lora_outputs)):  # a LoRA that was never trained
        weights = {name: weight for name, weight in weights.items() if ".lora_" not in name}
    return _find_origin(model, list(weights.values()), cache_dir)


def origin_beside_policy(policy: Model, gets_adapter: bool = False, cache_dir: str | None = None) -> WeightOrigin:
    """Return the origin of those of the policy's weights that a push of the policy does not publish.

    A whole model is published in full. With an adapter, which the policy has or `gets_adapter`, the base is not.
    """
    if isinstance(policy, PeftModel):
        base = [weight for name, weight in policy.named_parameters() if policy.active_adapter not in name.split(".")]
        return _find_origin(policy, base, cache_dir)
    return origin_of(policy, cache_dir) if gets_adapter else WeightOrigin()


def _find_origin(model: nn.Module, weights: list[nn.Parameter], cache_dir: str | None) -> WeightOrigin:
    """Look for `weights` in the downloaded files of the repos that the model names.

    The name alone proves nothing: a model keeps it when it is trained, or when a private adapter is merged into it.
    """
    if is_quantized(model):
        return WeightOrigin(unknown="a quantized model")
    missing = {fingerprint for weight in weights for fingerprint in _fingerprints(weight)}
    names = [name for name in dict.fromkeys([*map(source_name, model.modules()), own_name(model)]) if name]
    repos = []
    for name in filter(is_hub_id, names):
        for file in _downloaded_weights(name, cache_dir):
            if missing and (found := missing & _stored_fingerprints(file)):
                missing -= found
                repos.append(name)
    if not missing:
        return WeightOrigin(tuple(dict.fromkeys(repos)))
    if not names:
        return WeightOrigin(unknown="a model with no Hub id")
    if not all(map(is_hub_id, names)):
        return WeightOrigin(unknown="a local folder")
    return WeightOrigin(unknown=f"a model that differs from the files of {names[-1]}")


def _downloaded_weights(repo: str, cache_dir: str | None) -> Iterator[Path]:
    snapshots = Path(cache_dir or constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots")
    return (file for pattern in WEIGHT_FILES for file in snapshots.rglob(pattern) if file.is_file())


def _ends(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first and the last values, which stay the same when loading joins tensors, such as experts'."""
    values = tensor.detach().flatten()
    return values[:COMPARED_VALUES], values[-COMPARED_VALUES:]


def _as_bytes(values: Tensor) -> bytes:
    return values.to("cpu", torch.float32).numpy().tobytes()


def _fingerprints(weight: Tensor) -> set[bytes]:
    """Return what identifies a weight in memory. A weight of zeros, such as a new head, gives nothing away."""
    weight = whole(weight) if is_sharded(weight) else weight
    if weight.is_meta:
        return {b"not loaded"}
    ends = _ends(weight)
    return set(map(_as_bytes, ends)) if any(end.any() for end in ends) or weight.any() else set()


def _stored_fingerprints(file: Path) -> set[bytes]:
    """Return the fingerprints that the tensors in `file` have when they are loaded in any of the usual dtypes."""
    ends = [end for tensor in load_state_dict(str(file)).values() for end in _ends(tensor)]
    return {_as_bytes(end.to(dtype)) for end in ends for dtype in (torch.float32, torch.bfloat16, torch.float16)}
