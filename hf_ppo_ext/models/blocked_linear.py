"""Linear layers for a CPU, where passes without padding leave few rows to spread the cost of reading the weights over.

MKL shares such a product poorly between threads. As a batch of products, one for each block of the outputs, every
thread reads only weights of its own.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

MIN_WEIGHTS = 2**16
BLOCK_WIDTH = 192
# For so few rows the product only streams the weights, and narrow blocks of a Linear's do that best.
STREAMING_ROWS, STREAMING_WIDTH = 16, 16
# With more rows, joining the blocks costs more than they save.
MAX_ROWS, MAX_ROWS_IF_WIDENING = 256, 1024


def suits(layer: nn.Module) -> bool:
    if type(layer) not in (nn.Linear, Conv1D) or "forward" in vars(layer):
        return False
    weight: Any = layer.weight
    is_whole = type(weight) is nn.Parameter and not hasattr(weight, "ds_id")
    return is_whole and _is_large_on_mkl(weight)


def _is_large_on_mkl(matrix: Tensor) -> bool:
    is_mkl = matrix.is_cpu and matrix.dtype == torch.float32 and torch.backends.mkl.is_available()
    return is_mkl and matrix.numel() >= MIN_WEIGHTS


def forward(layer: Any, inputs: Tensor) -> Tensor:
    """What `layer(inputs)` gives, for a layer that `suits`."""
    if torch.is_autocast_enabled("cpu"):
        return type(layer).forward(layer, inputs)
    matrix = layer.weight.T if type(layer) is nn.Linear else layer.weight
    outputs = (_Product.apply if torch.is_grad_enabled() else _product)(inputs, matrix)
    return outputs if layer.bias is None else outputs.add_(layer.bias)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`functional.linear` without gradients."""
    if torch.is_autocast_enabled("cpu") or not _is_large_on_mkl(weight):
        return functional.linear(inputs, weight, bias)
    outputs = _product(inputs, weight.T)
    return outputs if bias is None else outputs.add_(bias)


def _count_blocks(rows: int, inputs: int, outputs: int, *, is_transposed: bool) -> int:
    """A multiple of the threads, or 0 if one product is faster."""
    threads = torch.get_num_threads()
    if not 0 < rows <= min(inputs, MAX_ROWS_IF_WIDENING if outputs > inputs else MAX_ROWS):
        return 0
    width = STREAMING_WIDTH if is_transposed and rows <= STREAMING_ROWS else BLOCK_WIDTH
    return outputs // (threads * width) * threads


def _product(inputs: Tensor, matrix: Tensor) -> Tensor:
    """`inputs @ matrix`. The result is no view, so that callers may change it in place."""
    (depth, columns), (row_step, column_step) = matrix.shape, matrix.stride()
    rows = inputs.numel() // depth
    blocks = _count_blocks(rows, depth, columns, is_transposed=row_step == 1)
    if not blocks:
        return inputs @ matrix
    width = columns // blocks
    parts = matrix.as_strided((blocks, depth, width), (width * column_step, row_step, column_step))
    products = torch.bmm(inputs.reshape(rows, depth).expand(blocks, rows, depth), parts)
    outputs = inputs.new_empty(*inputs.shape[:-1], columns)
    outputs.as_strided((blocks, rows, width), (width, columns, 1)).copy_(products)
    if blocks * width < columns:
        outputs[..., blocks * width :] = inputs @ matrix[:, blocks * width :]
    return outputs


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, matrix: Tensor) -> Tensor:
        needs_inputs, needs_matrix = ctx.needs_input_grad
        ctx.save_for_backward(inputs if needs_matrix else None, matrix if needs_inputs else None)
        ctx.is_transposed = not matrix.is_contiguous()
        return _product(inputs, matrix)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, matrix = ctx.saved_tensors
        grad_inputs = None if matrix is None else _product(grad, matrix.T)
        if inputs is None:
            return grad_inputs, None
        rows, grad_rows = inputs.reshape(-1, inputs.shape[-1]), grad.reshape(-1, grad.shape[-1])
        # Laid out as the weight is, or autograd would copy it.
        return grad_inputs, (grad_rows.T @ rows).T if ctx.is_transposed else rows.T @ grad_rows
