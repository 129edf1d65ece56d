"""FSDP2: weights, gradients and optimizer state are sharded."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import fsdp2_apply_ac, fsdp2_prepare_model
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy
from torch.distributed.tensor import DTensor

from ..config import PPOConfig
from ..forward.runner import Result
from ..modeling.parts import Model
from .replicated import Backend, FrozenRoot


class FSDP2(Backend):
    """Shards the trained and the frozen models, and runs each through the root module that gathers its weights."""

    name = "fsdp2"
    sharded = needs_wrapping = True
    keeps_policy_gathered = False

    def __init__(self, accelerator: Accelerator, args: PPOConfig) -> None:
        super().__init__(accelerator, args)
        self.plugin = accelerator.state.fsdp_plugin
        self.roots: dict[nn.Module, nn.Module] = {}  # for each model, the FSDP root module through which it must run
        if self.plugin.fsdp_version != 2:
            raise ValueError("FSDP1 is not supported. Set `fsdp_version: 2`.")
        if getattr(self.plugin.auto_wrap_policy, "func", self.plugin.auto_wrap_policy) is size_based_auto_wrap_policy:
            raise ValueError("Size-based FSDP wrapping is not supported. Use TRANSFORMER_BASED_WRAP.")

    def adopt(self, trained: Model) -> None:
        super().adopt(trained)
        self.roots.update({trained: trained, trained.policy: trained})

    def wrap_without_trainer(self, trained: Model) -> None:
        self.plugin.set_auto_wrap_policy(trained)
        if self.plugin.activation_checkpointing:
            fsdp2_apply_ac(self.accelerator, trained)
        fsdp2_prepare_model(self.accelerator, trained)

    def place_frozen(self, model: Model) -> None:
        root = self.roots[model] = FrozenRoot(model)
        if next(model.parameters(), None) is None:
            return
        # The plugin names the trained model's layers, so a frozen model is sharded with a copy that names none.
        self.accelerator.state.fsdp_plugin = frozen_plugin = copy.copy(self.plugin)
        frozen_plugin.transformer_cls_names_to_wrap = None
        try:
            fsdp2_prepare_model(self.accelerator, root)
        finally:
            self.accelerator.state.fsdp_plugin = self.plugin

    def call(self, model: Model, work: Callable[[], Result]) -> Result:
        # The result is passed through a list, since FSDP's hooks would cast whatever the root module returns.
        results: list[Result] = []
        root = self.roots[model]
        root(work=lambda: results.append(work()))
        if not self.keeps_policy_gathered:
            _reshard(root)
        return results[0]

    @contextmanager
    def sampling(self, policy: Model) -> Iterator[None]:
        gathers = self.args.fsdp_gather_for_generation
        layers = [module for module in policy.modules() if gathers and isinstance(module, FSDPModule)]
        for layer in layers:
            layer.set_reshard_after_forward(False, recurse=False)
        self.keeps_policy_gathered = gathers
        try:
            yield
        finally:
            self.keeps_policy_gathered = False
            for layer in layers:
                layer.set_reshard_after_forward(bool(self.plugin.reshard_after_forward), recurse=False)
            _reshard(self.roots[policy])

    def average_gradients(self, weights: Sequence[Tensor]) -> None:
        """Average the gradients of unsharded weights. FSDP averages the others in the backward pass."""
        super().average_gradients([weight for weight in weights if not isinstance(weight, DTensor)])

    def save_optimizer(self, folder: Path, model: Model, optimizer: Any) -> None:
        """Write each process's shard of the optimizer state.

        torch's own formats need an optimizer state for every weight, which the policy lacks in the critic's warm-up.
        """
        saved = optimizer.state_dict()
        saved["state"] = {
            index: {name: value.to_local() if isinstance(value, DTensor) else value for name, value in state.items()}
            for index, state in saved["state"].items()
        }
        with self.ranks.together():
            torch.save(saved, folder / f"optimizer_{self.ranks.index}.pt")

    def load_optimizer(self, folder: Path, optimizer: Any) -> None:
        saved = torch.load(folder / f"optimizer_{self.ranks.index}.pt", map_location="cpu", weights_only=True)
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        for index, state in saved["state"].items():
            for name, value in state.items():
                if isinstance(weights[index], DTensor) and isinstance(value, Tensor) and value.ndim:
                    state[name] = torch.zeros_like(weights[index], dtype=value.dtype)
                    state[name].to_local().copy_(value)
        optimizer.load_state_dict(saved)


def _reshard(root: nn.Module) -> None:
    """Free the gathered weights. Without a backward pass, some FSDP units would stay gathered."""
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
