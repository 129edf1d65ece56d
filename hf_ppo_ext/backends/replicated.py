"""The back end for one process or DDP, which is also the base class of the other back ends."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import DynamoBackend
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..config import PPOConfig
from ..distributed.ranks import Ranks
from ..distributed.tensors import overwrite
from ..forward.cpu import keep_4bit_layers_trainable
from ..forward.runner import BatchLimits, Result, Runner
from ..modeling.adapter import adapter_for
from ..modeling.parts import Model, block_names, is_quantized
from ..modeling.precision import MIXED_DTYPES
from ..types import TokenSequence
from ..wrappers.wrapper import PolicyAndValueWrapper

# Where the policy and the critic have separate parameter groups, this key of a group is True for the critic's.
IN_CRITIC = "in_critic"


class Backend(Runner):
    """Places and runs the models when every process holds a full copy of the weights."""

    name = "replicated"  # stored in checkpoints
    needs_wrapping = False  # whether the trained model must be wrapped before it can run or load weights
    steps_in_backward = False  # whether the last backward pass also takes the optimizer step

    def __init__(self, accelerator: Accelerator, args: PPOConfig) -> None:
        self.accelerator, self.args = accelerator, args
        self.ranks = Ranks.current(writes=args.should_save)

    @property
    def limits(self) -> BatchLimits:
        return BatchLimits(self.args.local_rollout_forward_batch_size, self.args.max_tokens_per_micro_batch)

    @property
    def scales_loss(self) -> bool:
        """Whether fp16 loss scaling is on. The scaler expects overflows, and skips the steps that have them."""
        return self.accelerator.scaler is not None or (self.steps_in_backward and self.args.mixed_precision == "fp16")

    @property
    def separates_critic(self) -> bool:
        """Whether the critic's weights need parameter groups of their own."""
        return self.args.value_learning_rate is not None

    def policy_held(self) -> AbstractContextManager:
        """Return a context for optimizer steps that must change only the critic.

        This back end needs to do nothing, since the optimizer skips the policy's weights when they have no gradient.
        """
        return nullcontext()

    def values_of(self, networks: PolicyAndValueWrapper, sequences: Sequence[TokenSequence]) -> list[Tensor]:
        """Return the critic's values at each sequence's `values_at`, on the CPU."""
        return self.values(networks, networks.critic.values, sequences)

    def autocast(self) -> AbstractContextManager:
        return self.accelerator.autocast()

    def compute_dtype(self, model: Model) -> torch.dtype:
        """Return the dtype of the model's matrix multiplications."""
        return MIXED_DTYPES.get(self.accelerator.mixed_precision) or adapter_for(model).backbone.dtype

    def max_across_ranks(self, count: int) -> int:
        return int(self.ranks.max(count)) if self.sharded else count

    def adopt(self, trained: Model) -> None:
        """Set up fp16 and compilation for the trained model, before Trainer prepares it."""
        keep_4bit_layers_trainable(trained)
        if self.accelerator.mixed_precision == "fp16" and not self.needs_wrapping and not self.accelerator.native_amp:
            # accelerate silently skips fp16 on a CPU, though torch supports it there.
            self.accelerator.native_amp = True
            self.accelerator.scaler = torch.amp.GradScaler("cpu")
        # Compile only the repeated layers. The full module also packs batches, which cannot be traced.
        dynamo = self.accelerator.state.dynamo_plugin
        if dynamo.backend != DynamoBackend.NO:
            blocks = block_names(trained)
            if not blocks:
                raise ValueError("The model names no repeated layers to compile. Turn torch_compile off.")
            for module in trained.modules():
                if type(module).__name__ in blocks:
                    module.compile(**{**dynamo.to_kwargs(), "dynamic": True})
            dynamo.backend = DynamoBackend.NO

    def wrap_without_trainer(self, trained: Model) -> None:
        """Place or shard the trained model as Trainer would, but with no optimizer."""
        trained.to(self.accelerator.device)

    def before_training(self) -> None:
        """Get ready for a call of Trainer's `train`."""

    def wrap_with_trainer(self, wrap: Callable[[], tuple[Any, Any, Any]]) -> Any:
        """Call Trainer's `wrap`, which returns the wrapped model, the optimizer and the scheduler.

        Returns the scheduler to use, or None if a new one has to be created.
        """
        return wrap()[2]

    def weights_loaded(self, wrapped: Any, folder: str) -> None:
        """Update the back end's own state after weights were loaded from the checkpoint in `folder`."""

    def place_frozen(self, model: Model) -> None:
        """Put a reference or reward model where this process can run it."""
        if not is_quantized(model) and len(set(getattr(model, "hf_device_map", {}).values())) <= 1:
            model.to(self.accelerator.device)

    def allows_separate_passes(self) -> bool:
        """Tell whether one optimizer step may have separate backward passes for the critic and the policy."""
        return not self.needs_wrapping and self.args.ddp_find_unused_parameters is not False

    @contextmanager
    def accumulating(self, model: Model, last: bool) -> Iterator[None]:
        """Run one micro-batch in this context. Gradients are synchronised only for the `last` one of a minibatch."""
        self.accelerator.sync_gradients = last
        with nullcontext() if last or self.needs_wrapping else self.accelerator.no_sync(model):
            yield

    def backward(self, loss: Tensor) -> None:
        self.accelerator.backward(loss)

    def clip_gradients(self, networks: PolicyAndValueWrapper, max_norm: float) -> Tensor | None:
        """Clip the policy's and the critic's gradients separately, and return their joint norm before clipping.

        A back end whose engine does the clipping returns None.
        """
        self.accelerator.unscale_gradients()
        norms = [
            nn.utils.clip_grad_norm_(each.parameters(), max_norm) for each in (networks.policy, networks.value_model)
        ]
        whole = [norm.full_tensor() if isinstance(norm, DTensor) else norm for norm in norms]
        return torch.stack([norm.to(self.accelerator.device, torch.float32) for norm in whole]).norm()

    def overwrite(self, weight: Tensor, value: Tensor) -> None:
        """Set a weight of the trained model, sharded or not. Every process must pass the same whole `value`."""
        overwrite({"": weight}, {"": value})

    def fitting(self, networks: PolicyAndValueWrapper) -> AbstractContextManager[PolicyAndValueWrapper]:
        """Return a context that yields the networks in a form whose critic a plain torch optimizer can train."""
        return nullcontext(networks)

    def average_gradients(self, weights: Sequence[Tensor]) -> None:
        """Average the gradients of `weights` over all processes. This is for use within `fitting`."""
        for weight in weights:
            gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
            weight.grad = gradient if self.ranks.size == 1 else self.ranks.sum(gradient).div_(self.ranks.size)

    def save_optimizer(self, folder: Path, model: Model, optimizer: Any) -> None:
        with self.ranks.together():
            if self.ranks.writes:
                torch.save(optimizer.state_dict(), folder / "optimizer.pt")

    def load_optimizer(self, folder: Path, optimizer: Any) -> None:
        optimizer.load_state_dict(torch.load(folder / "optimizer.pt", map_location="cpu", weights_only=True))


class FrozenRoot(nn.Module):
    """The root module of a sharded frozen model. Calling it gathers the weights outside the repeated layers."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model.requires_grad_(False)
        self._no_split_modules = block_names(model)

    def forward(self, work: Callable[[], Result]) -> Result:
        return work()

    def tie_weights(self) -> None:
        if hasattr(self.model, "tie_weights"):
            self.model.tie_weights()
