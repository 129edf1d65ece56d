"""Log-probabilities and entropy in fp32, one tile of the vocabulary at a time, forward and backward."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .logits import fp32_product, operand_dtype

# The number of logits in a tile. A CPU's tile should fit in cache, while a GPU is faster with few, large kernels.
CPU_TILE = 2**18
ACCELERATOR_TILE = 2**26
MIN_TILE_WIDTH, TILE_MULTIPLE = 512, 256  # a GPU's fast kernels need aligned widths
# Up to this many logits (128 MiB) are saved for the backward pass. Above that, they are recomputed.
MAX_KEPT_LOGITS = 2**25
# Replaces −inf, which a model may give to forbidden tokens and which would make the entropy NaN.
LOWEST_LOGIT = -1e30


@dataclass
class _Logits:
    """Computes tiles of `scale × softcap(inputs @ weight.T + bias)`. Without a weight, `inputs` are the logits."""

    inputs: Tensor
    weight: Tensor | None
    bias: Tensor | None
    scale: float
    cap: float | None

    def tiles(self) -> Iterator[slice]:
        size = self.inputs.shape[1] if self.weight is None else len(self.weight)
        budget = CPU_TILE if self.inputs.device.type == "cpu" else ACCELERATOR_TILE
        width = max(MIN_TILE_WIDTH, budget // len(self.inputs) // TILE_MULTIPLE * TILE_MULTIPLE)
        return (slice(start, min(start + width, size)) for start in range(0, size, width))

    def compute(self, tile: slice) -> Tensor:
        if self.weight is None:
            return self.inputs[:, tile].float().clamp(min=LOWEST_LOGIT).mul_(self.scale)
        logits = fp32_product(self.inputs, self.weight[tile].to(self.inputs.dtype))
        if self.bias is not None:
            logits += self.bias[tile]
        if self.cap is not None:
            logits.div_(self.cap).tanh_().mul_(self.cap)
        return logits.mul_(self.scale)


def _locate(targets: Tensor, tile: slice) -> tuple[Tensor, Tensor]:
    """Return whether each target lies in the tile, and its column there."""
    column = targets - tile.start
    nearest = column.clamp(0, tile.stop - tile.start - 1)
    return column == nearest, nearest[:, None]


class _TiledLogSoftmax(torch.autograd.Function):
    """The targets' log-probabilities and the entropy, from one tile of logits at a time."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        targets: Tensor,
        scale: float,
        cap: float | None,
        training: bool,
    ) -> tuple[Tensor, Tensor]:
        source = _Logits(inputs, weight, bias, scale, cap)
        keep = training and weight is not None and len(inputs) * len(weight) <= MAX_KEPT_LOGITS
        chosen = inputs.new_zeros(len(inputs), dtype=torch.float32)
        tiles, ctx.kept = list(source.tiles()), []
        # For each tile and token: the largest logit, and with z relative to it, the sums of exp(z) and of z exp(z).
        # They are preallocated, since small allocations between the tiles would fragment a CPU's heap.
        peaks, masses, moments = chosen.new_empty(3, len(tiles), len(inputs))
        for number, tile in enumerate(tiles):
            logits = source.compute(tile)
            inside, column = _locate(targets, tile)
            chosen = torch.where(inside, logits.gather(1, column)[:, 0], chosen)
            if keep:
                ctx.kept.append(logits.clone())
            peaks[number] = logits.amax(dim=1)
            unnormalised = logits.sub_(peaks[number, :, None]).exp()
            masses[number] = unnormalised.sum(dim=1)
            moments[number] = unnormalised.mul_(logits).sum(dim=1)

        # Work relative to the largest logit, since logits in the hundreds would cost precision.
        peak = peaks.amax(dim=0)
        offsets = peaks - peak
        mass = (offsets.exp() * masses).sum(dim=0)
        entropy = mass.log() - (offsets.exp() * (moments + offsets * masses)).sum(dim=0) / mass

        ctx.set_materialize_grads(False)
        ctx.save_for_backward(inputs, weight, bias, targets, peak, mass, entropy)
        ctx.scale, ctx.cap = scale, cap
        return chosen - peak - mass.log(), entropy

    @staticmethod
    def backward(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        """`∂ log p[y] / ∂z = onehot(y) − p` and `∂H / ∂z = −p (log p + H)`."""
        inputs, weight, bias, targets, peak, mass, entropy = ctx.saved_tensors
        source = _Logits(inputs, weight, bias, ctx.scale, ctx.cap)
        upstream = (torch.zeros_like(peak) if grad_logprobs is None else grad_logprobs) * ctx.scale
        grad_inputs = torch.zeros_like(inputs, dtype=inputs.dtype if weight is None else torch.float32)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None

        for tile in source.tiles():
            logits = ctx.kept.pop(0) if ctx.kept else source.compute(tile)
            cap_slope = None if ctx.cap is None else 1 - (logits / (ctx.cap * ctx.scale)).square()
            logits -= peak[:, None]
            factor = upstream[:, None]
            if grad_entropy is not None:
                factor = factor + ctx.scale * grad_entropy[:, None] * (logits + (entropy - mass.log())[:, None])
            grad = logits.exp_().mul_(factor / -mass[:, None])
            inside, column = _locate(targets, tile)
            grad.scatter_add_(1, column, (upstream * inside)[:, None])
            grad = (grad if cap_slope is None else grad.mul_(cap_slope)).to(inputs.dtype)
            if weight is None:
                grad_inputs[:, tile] = grad
                continue
            grad_inputs += grad @ weight[tile].to(grad.dtype)
            if grad_weight is not None and grad_weight.dtype == grad.dtype:
                torch.mm(grad.T, inputs, out=grad_weight[tile])  # in place, to avoid a copy of the head
            elif grad_weight is not None:
                grad_weight[tile] = grad.T @ inputs
            if grad_bias is not None:
                grad_bias[tile] = grad.sum(dim=0)
        return grad_inputs.to(inputs.dtype), grad_weight, grad_bias, None, None, None, None


def from_hidden_states(
    hidden: Tensor, head: torch.nn.Linear, targets: Tensor, scale: float, cap: float | None
) -> tuple[Tensor, Tensor]:
    """Compute the targets' log-probabilities and the entropy, `[tokens]` each, without holding all logits."""
    device, dtype = head.weight.device, operand_dtype(head.weight)
    return _TiledLogSoftmax.apply(
        hidden.to(device, dtype), head.weight, head.bias, targets.to(device), scale, cap, torch.is_grad_enabled()
    )


def from_logits(logits: Tensor, targets: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Compute the targets' log-probabilities and the entropy from `[tokens, vocabulary]` logits."""
    return _TiledLogSoftmax.apply(logits, None, None, targets.to(logits.device), scale, None, False)
