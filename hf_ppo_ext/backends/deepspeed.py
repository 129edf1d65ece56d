"""DeepSpeed ZeRO, stages 1 to 3."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor
from transformers.integrations.deepspeed import deepspeed_load_checkpoint
from trl.models import prepare_deepspeed

from ..config import PPOConfig
from ..distributed.tensors import is_partitioned, zero3_shard
from ..modeling.parts import Model, is_quantized
from ..modeling.precision import upcast_trainable_weights
from ..wrappers.wrapper import PolicyAndValueWrapper
from .replicated import IN_CRITIC, Backend, FrozenRoot


class DeepSpeed(Backend):
    """Trains through a DeepSpeed engine, which owns the gradients, the optimizer and fp32 master weights."""

    needs_wrapping = steps_in_backward = True
    engine_wrapper: Any = None  # set once the engine exists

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
        for block in ("optimizer", "scheduler"):
            if block in self.config and self.separates_critic:
                name = "num_value_epochs" if args.value_learning_rate is None else "value_learning_rate"
                raise ValueError(f"{name} needs Trainer's {block}. Remove DeepSpeed's `{block}` block.")
        if args.optim.value.startswith("schedule_free"):
            raise ValueError("DeepSpeed cannot export a schedule-free optimizer's averaged weights. Change `optim`.")
        if args.value_warmup_steps and args.weight_decay:
            raise ValueError("DeepSpeed would decay the policy during value_warmup_steps. Set weight_decay=0.")

    @property
    def separates_critic(self) -> bool:
        return super().separates_critic or bool(self.args.extra_value_epochs)

    @contextmanager
    def policy_held(self) -> Iterator[None]:
        """Hide the policy's gradients from the optimizer. Even zero gradients would let momentum move the policy."""
        optimizer = self.engine_wrapper.engine.basic_optimizer
        if not any(IN_CRITIC in group for group in optimizer.param_groups):
            raise ValueError("Under DeepSpeed num_value_epochs cannot be turned on later. Build a new PPOTrainer.")
        hidden: dict[Tensor, Tensor | None] = {}

        def hide(*_: Any) -> None:
            for weight in (
                each for group in optimizer.param_groups if not group[IN_CRITIC] for each in group["params"]
            ):
                hidden[weight], weight.grad = weight.grad, None

        def restore(*_: Any) -> None:
            while hidden:
                weight, gradient = hidden.popitem()
                weight.grad = gradient

        with optimizer.register_step_pre_hook(hide), optimizer.register_step_post_hook(restore):
            yield

    def place_frozen(self, model: Model) -> None:
        self.frozen.append(model)  # placed later, once the engine has resolved the config's `auto` entries

    def wrap_without_trainer(self, trained: Model) -> None:
        raise ValueError("Only a PPOTrainer runs under DeepSpeed. Launch the fit with DDP or FSDP2.")

    def before_training(self) -> None:
        self.accelerator.deepspeed_engine_wrapped = None  # or Trainer would destroy the engine

    def wrap_with_trainer(self, wrap: Callable[[], tuple[Any, Any, Any]]) -> Any:
        if self.engine_wrapper is not None:
            return self._restart()
        engine, self.optimizer, scheduler = wrap()
        self.scheduler = getattr(scheduler, "scheduler", scheduler)
        engine.lr_scheduler = None  # Trainer steps the scheduler once per update, and the engine must not too
        self.engine_wrapper = self.accelerator.deepspeed_engine_wrapped
        self.initial_scheduler_state = copy.deepcopy(self.scheduler.state_dict())
        self.initial_rates = [group["lr"] for group in self.optimizer.param_groups]
        while self.frozen:
            model = self.frozen.pop(0)
            if self.sharded and next(model.parameters(), None) is not None:
                self._partition(model)
            else:
                super().place_frozen(model)
                if (engine.bfloat16_enabled() or engine.fp16_enabled()) and not is_quantized(model):
                    # Cast the weights as the engine casts the policy's. Leave the buffers alone, since rounding RoPE's
                    # frequencies in the reference alone would show up as KL.
                    for weight in filter(Tensor.is_floating_point, model.parameters()):
                        weight.data = weight.data.to(torch.bfloat16 if engine.bfloat16_enabled() else torch.float16)
        return self.scheduler

    def _restart(self) -> Any:
        """Reset the learning rates, and DeepSpeed's own scheduler if it has one, for another call of `train`."""
        self.accelerator.deepspeed_engine_wrapped = self.engine_wrapper
        for group, rate in zip(self.optimizer.param_groups, self.initial_rates, strict=True):
            group["lr"] = rate
        if "scheduler" not in self.config:
            return None
        self.scheduler.load_state_dict(self.initial_scheduler_state)
        return self.scheduler

    def weights_loaded(self, wrapped: Any, folder: str) -> None:
        """Load the optimizer too, or its master weights would overwrite the loaded weights at the next step."""
        deepspeed_load_checkpoint(wrapped, folder, load_module_strict=False)

    def _partition(self, model: Model) -> None:
        """Shard a frozen model with a ZeRO-3 engine of its own."""
        root = FrozenRoot(model)
        root.config = getattr(model, "config", None)  # type: ignore[assignment]
        self.engines.append(prepare_deepspeed(root, self.accelerator))

    @contextmanager
    def sampling(self, policy: Model) -> Iterator[None]:
        if not (self.sharded and self.args.ds3_gather_for_generation):
            yield
            return
        import deepspeed

        weights = [parameter for parameter in policy.parameters() if is_partitioned(parameter)]
        # ZeRO-3 keeps a weight gathered while any module is marked as using it, so we add a made-up module id.
        holder = -1
        with deepspeed.zero.GatheredParameters(weights):
            for weight in weights:
                weight.ds_active_sub_modules.add(holder)
            try:
                yield
            finally:
                for weight in weights:
                    weight.ds_active_sub_modules.discard(holder)

    def backward(self, loss: Tensor) -> None:
        self.accelerator.backward(loss, scale_wrt_gas=False)  # the last micro-batch also steps the optimizer

    def clip_gradients(self, networks: PolicyAndValueWrapper, max_norm: float) -> None:
        """Do nothing, since the engine has clipped the joint gradient inside its backward pass."""

    @contextmanager
    def fitting(self, networks: PolicyAndValueWrapper) -> Iterator[PolicyAndValueWrapper]:
        """Yield an unsharded copy of the critic to fit, then copy its weights back.

        The real critic cannot be fitted, since the engine owns its gradients and master weights.
        """
        critic = networks.value_model
        trained = {name: weight for name, weight in critic.named_parameters() if weight.requires_grad}
        if (critic_copy := networks.critic.unsharded_copy()) is None:
            raise ValueError("Under DeepSpeed only a critic on a transformers model can be fitted. Use DDP or FSDP2.")
        for name, weight in critic_copy.named_parameters():
            weight.requires_grad_(name in trained)
        upcast_trainable_weights(critic_copy.to(self.accelerator.device))
        fitted = PolicyAndValueWrapper(networks.policy, critic_copy)
        if networks.is_activation_checkpointing and fitted.critic.own_networks:
            fitted.activation_checkpointing_enable()
        yield fitted
        for name, weight in trained.items():
            self.overwrite(weight, critic_copy.get_parameter(name).detach())

    def overwrite(self, weight: Tensor, value: Tensor) -> None:
        """Set the weight and also its fp32 master copy, from which DeepSpeed would restore it at the next step."""
        from deepspeed.utils import safe_set_full_fp32_param, safe_set_local_fp32_param

        super().overwrite(weight, value)
        if not weight.requires_grad:
            return
        if is_partitioned(weight):  # `safe_set_full_fp32_param` fails on a shard that has padding
            safe_set_local_fp32_param(weight, zero3_shard(weight, value))
        elif hasattr(weight, "_hp_mapping"):  # ZeRO-1 and ZeRO-2
            safe_set_full_fp32_param(weight, value.to(weight.device))

    def save_optimizer(self, folder: Path, model: Model, optimizer: Any) -> None:
        model.save_checkpoint(str(folder), exclude_frozen_parameters=True)

    def load_optimizer(self, folder: Path, optimizer: Any) -> None:
        """Do nothing, since the engine loads the optimizer along with the weights."""
