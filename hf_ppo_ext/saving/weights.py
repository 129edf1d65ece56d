"""Saving a model's exact weights, and loading them back into a live model."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..distributed.ranks import Ranks
from ..distributed.tensors import full_shape, local_part, overwrite, whole_state, without_zero3
from ..modeling.copies import changing_tensors
from ..modeling.parts import Model

# Holds the exact trained weights where an export does not reproduce them, as for an adapter or a merged critic
TENSORS_FILE = "trained_tensors.safetensors"


def _untied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Drop the duplicates of tied tensors, and keep each tensor under the first of its names."""
    first_names = {id(tensor): name for name, tensor in reversed(list(tensors.items()))}
    return {name: tensor for name, tensor in tensors.items() if first_names[id(tensor)] == name}


def is_finite(model: Model) -> bool:
    """Tell whether this process's share of the trained weights is free of NaN and infinity."""
    shares = (local_part(getattr(weight, "ds_tensor", weight)) for weight in model.parameters() if weight.requires_grad)
    return all(torch.stack(share.aminmax()).isfinite().all() for share in shares if share.numel() and not share.is_meta)


def write_tensors(model: Model, folder: Path, ranks: Ranks) -> None:
    state = whole_state(_untied(changing_tensors(model)), keep=ranks.writes)
    with ranks.together():
        if ranks.writes:
            folder.mkdir(exist_ok=True)
            save_file({name: tensor.contiguous() for name, tensor in state.items()}, folder / TENSORS_FILE)


class SavedWeights:
    """A model's saved weights, read and checked on the first process. The model changes only in `restore`."""

    def __init__(self, model: Model, folder: Path, role: str, ranks: Ranks) -> None:
        self.tensors = _untied(changing_tensors(model))
        self.state: Mapping[str, Tensor] = {}
        with ranks.together():
            if ranks.index == 0:
                try:
                    self.state = self._read(model, folder)
                except (OSError, RuntimeError, ValueError) as error:
                    raise ValueError(
                        f"The {role} in {folder} does not fit this run's: {error}. "
                        "Use the models and the PEFT settings of the run that saved it."
                    ) from error

    def _read(self, model: Model, folder: Path) -> Mapping[str, Tensor]:
        if (folder / TENSORS_FILE).exists():
            state = load_file(folder / TENSORS_FILE)
        elif not hasattr(model, "from_pretrained") or hasattr(model, "peft_config"):
            raise ValueError("it is a whole transformers model, and this run's is not")
        else:
            # Some families rename weights on disk, which only `from_pretrained` undoes.
            dtype = max((tensor.dtype for tensor in model.parameters()), key=lambda dtype: torch.finfo(dtype).bits)
            with without_zero3(), torch.random.fork_rng([]):
                saved, report = type(model).from_pretrained(folder, dtype=dtype, output_loading_info=True)
            if problems := [*report["missing_keys"], *report["unexpected_keys"]]:
                raise ValueError(f"the weights differ in {sorted(problems)[:3]}")
            state = _untied(saved.state_dict(keep_vars=True))
        live_shapes = {(name, full_shape(tensor)) for name, tensor in self.tensors.items()}
        if differing := live_shapes ^ {(name, tensor.shape) for name, tensor in state.items()}:
            raise ValueError(f"the weights differ in {sorted({name for name, _ in differing})[:3]}")
        return state

    def restore(self) -> None:
        overwrite(self.tensors, self.state)
