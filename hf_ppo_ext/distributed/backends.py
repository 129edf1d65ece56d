"""One class for each way to run: replicated weights (one process or DDP), FSDP2 and DeepSpeed."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedType, DynamoBackend, fsdp2_prepare_model
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy
from torch.distributed.tensor import DTensor
from trl.models import prepare_deepspeed

from ..config import PPOConfig
from ..models.architectures import Model, block_names, is_quantized
from ..models.runner import Result, Runner
from .ranks import Ranks
from .tensors import is_partitioned


class Backend(Runner):
    """Every process holds whole weights."""

    name = "replicated"

    def __init__(self, accelerator: Accelerator, args: PPOConfig) -> None:
        super().__init__(args.local_rollout_forward_batch_size)
        self.accelerator = accelerator
        self.args = args
        self.ranks = Ranks.current(writes=args.should_save)

    def autocast(self) -> AbstractContextManager:
        return self.accelerator.autocast()

    def most(self, count: int) -> int:
        return int(self.ranks.max(count)) if self.sharded else count

    def adopt(self, trained: Model) -> None:
        """Ready the trained model for Trainer's own preparation."""
        if self.accelerator.mixed_precision == "fp16" and self.name == "replicated" and not self.accelerator.native_amp:
            # accelerate skips fp16 on a CPU without a word, though torch supports it there.
            self.accelerator.native_amp = True
            self.accelerator.scaler = torch.amp.GradScaler("cpu")
        # Compile the repeated layers in place. The whole module also lays out batches, which cannot be traced.
        dynamo = self.accelerator.state.dynamo_plugin
        if dynamo.backend != DynamoBackend.NO:
            blocks = block_names(trained)
            if not blocks:
                raise ValueError("The model names no repeated layers to compile. Turn torch_compile off.")
            for module in trained.modules():
                if type(module).__name__ in blocks:
                    module.compile(**{**dynamo.to_kwargs(), "dynamic": True})
            dynamo.backend = DynamoBackend.NO

    def place_frozen(self, model: Model) -> None:
        """Put a reference or reward model where this process can run it."""
        if not is_quantized(model) and len(set(getattr(model, "hf_device_map", {}).values())) <= 1:
            model.to(self.accelerator.device)

    def can_train_apart(self) -> bool:
        """Whether the gradient of a step may come from passes over the critic alone, then over the policy alone."""
        return self.name == "replicated" and self.args.ddp_find_unused_parameters is not False

    @contextmanager
    def accumulating(self, model: Model, *, last: bool) -> Iterator[None]:
        """Around one micro-batch. Gradients cross processes after the last of a minibatch."""
        self.accelerator.sync_gradients = last
        with nullcontext() if last or self.name != "replicated" else self.accelerator.no_sync(model):
            yield

    def backward(self, loss: Tensor) -> None:
        self.accelerator.backward(loss)

    def save_optimizer(self, folder: Path, model: Model, optimizer: Any) -> None:
        with self.ranks.together():
            if self.ranks.writes:
                torch.save(optimizer.state_dict(), folder / "optimizer.pt")

    def load_optimizer(self, folder: Path, optimizer: Any) -> None:
        optimizer.load_state_dict(torch.load(folder / "optimizer.pt", map_location="cpu", weights_only=True))


class _FrozenRoot(nn.Module):
    """The outermost sharded unit of a frozen model: calling it gathers the weights outside the layers."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model.requires_grad_(False)
        self._no_split_modules = block_names(model)

    def forward(self, work: Callable[[], Result]) -> Result:
        return work()

    def tie_weights(self) -> None:
        if hasattr(self.model, "tie_weights"):
            self.model.tie_weights()


class FSDP2(Backend):
    name = "fsdp2"
    sharded = True

    def __init__(self, accelerator: Accelerator, args: PPOConfig) -> None:
        super().__init__(accelerator, args)
        self.plugin = accelerator.state.fsdp_plugin
        self.roots: dict[nn.Module, nn.Module] = {}
        if self.plugin.fsdp_version != 2:
            raise ValueError("FSDP1 is not supported. Set `fsdp_version: 2`.")
        if getattr(self.plugin.auto_wrap_policy, "func", self.plugin.auto_wrap_policy) is size_based_auto_wrap_policy:
            raise ValueError("Size-based FSDP wrapping is not supported. Use TRANSFORMER_BASED_WRAP.")

    def adopt(self, trained: Model) -> None:
        super().adopt(trained)
        self.roots.update({trained: trained, trained.policy: trained})

    def place_frozen(self, model: Model) -> None:
        root = self.roots[model] = _FrozenRoot(model)
        if next(model.parameters(), None) is None:
            return
        # The plugin's layer names and checkpointing are meant for the trained model.
        self.accelerator.state.fsdp_plugin = frozen_plugin = copy.copy(self.plugin)
        frozen_plugin.transformer_cls_names_to_wrap = None
        try:
            fsdp2_prepare_model(self.accelerator, root)
        finally:
            self.accelerator.state.fsdp_plugin = self.plugin

    def call(self, model: Model, work: Callable[[], Result]) -> Result:
        results: list[Result] = []  # kept from the root's hooks, which cast what it returns
        root = self.roots[model]
        root(work=lambda: results.append(work()))
        for module in root.modules():  # without a backward pass, some units would stay gathered
            if isinstance(module, FSDPModule):
                module.reshard()
        return results[0]

    def save_optimizer(self, folder: Path, model: Model, optimizer: Any) -> None:
        """Each process writes its shard. torch's own formats need a state for every weight, which warm-up lacks."""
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


class DeepSpeed(Backend):
    name = "deepspeed"

    def __init__(self, accelerator: Accelerator, args: PPOConfig) -> None:
        super().__init__(accelerator, args)
        plugin = accelerator.state.deepspeed_plugin
        self.config = plugin.deepspeed_config
        self.sharded = plugin.zero_stage == 3
        self.name = f"deepspeed-zero{plugin.zero_stage}"
        self.config.setdefault("gradient_clipping", args.max_grad_norm)
        self.frozen: list[Model] = []
        self.engines: list[Any] = []
        if self.config.get("tensor_parallel", {}).get("autotp_size", 0) > 1:
            raise ValueError("Tensor parallelism is not supported. Use ZeRO-3 for a large model.")
        if "optimizer" in self.config and args.value_learning_rate is not None:
            raise ValueError("value_learning_rate needs Trainer's optimizer. Remove DeepSpeed's `optimizer` block.")
        if "scheduler" in self.config and args.value_learning_rate is not None:
            raise ValueError("value_learning_rate needs Trainer's scheduler. Remove DeepSpeed's `scheduler` block.")
        if args.value_warmup_steps and args.weight_decay:
            raise ValueError("DeepSpeed would decay the policy during value_warmup_steps. Set weight_decay=0.")

    def place_frozen(self, model: Model) -> None:
        self.frozen.append(model)  # the config's `auto` entries are unresolved until the engine exists

    def place_waiting_models(self, engine: Any) -> None:
        while self.frozen:
            model = self.frozen.pop(0)
            if self.sharded and next(model.parameters(), None) is not None:
                self._partition(model)
            else:
                super().place_frozen(model)
                if (engine.bfloat16_enabled() or engine.fp16_enabled()) and not is_quantized(model):
                    model.to(torch.bfloat16 if engine.bfloat16_enabled() else torch.float16)

    def _partition(self, model: Model) -> None:
        root = _FrozenRoot(model)
        root.config = getattr(model, "config", None)  # type: ignore[assignment]
        self.engines.append(prepare_deepspeed(root, self.accelerator))

    @contextmanager
    def sampling(self, policy: Model) -> Iterator[None]:
        if not (self.sharded and self.args.ds3_gather_for_generation):
            yield
            return
        import deepspeed

        weights = [parameter for parameter in policy.parameters() if is_partitioned(parameter)]
        holder = -1  # ZeRO-3 releases a weight once no module id holds it
        with deepspeed.zero.GatheredParameters(weights):
            for weight in weights:
                weight.ds_active_sub_modules.add(holder)
            try:
                yield
            finally:
                for weight in weights:
                    weight.ds_active_sub_modules.discard(holder)

    def backward(self, loss: Tensor) -> None:
        self.accelerator.backward(loss, scale_wrt_gas=False)  # after the last micro-batch, this also steps

    def save_optimizer(self, folder: Path, model: Model, optimizer: Any) -> None:
        model.save_checkpoint(str(folder), exclude_frozen_parameters=True)

    def load_optimizer(self, folder: Path, optimizer: Any) -> None:
        """The engine has loaded it along with the weights."""


def choose_backend(accelerator: Accelerator, args: PPOConfig, models: list[Model]) -> Backend:
    parallelism = accelerator.parallelism_config
    if any((getattr(model, "tp_size", None) or 1) > 1 for model in models) or (
        parallelism is not None and parallelism.non_data_parallel_size > 1
    ):
        raise ValueError("Tensor, context and sequence parallelism are not supported. Use FSDP2 or ZeRO-3.")
    if any(getattr(model, "is_distributed_loading_by_transformers", False) for model in models):
        raise ValueError("Models sharded at load time are not supported. Load them plainly, and use FSDP2 or ZeRO-3.")
    if args.n_gpu > 1:
        raise ValueError(
            f"One process sees {args.n_gpu} GPUs, and DataParallel is not supported. "
            "Start one process per GPU with `accelerate launch`, or set CUDA_VISIBLE_DEVICES=0."
        )
    kind = accelerator.distributed_type
    if kind in (DistributedType.XLA, DistributedType.MEGATRON_LM):
        raise ValueError(f"{kind.value} is not supported. Use DDP, FSDP2 or DeepSpeed.")
    asks_for_fsdp = args.fsdp or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    if asks_for_fsdp and kind != DistributedType.FSDP:
        raise ValueError("FSDP is set, but accelerate does not shard on this device or with one process. Remove it.")
    if args.deepspeed_plugin is not None and kind != DistributedType.DEEPSPEED:
        raise ValueError("DeepSpeed is set but not active. Start the script with `accelerate launch` or `torchrun`.")
    backend = {DistributedType.FSDP: FSDP2, DistributedType.DEEPSPEED: DeepSpeed}.get(kind, Backend)(accelerator, args)
    if backend.sharded and any(map(is_quantized, models)):
        raise ValueError("Quantized models cannot be sharded. Use DDP or ZeRO-2, or load them unquantized.")
    return backend
