"""The functions that scripts import from TRL's `ppo_trainer` module. Our trainer does not use them.

They work on padded batches, and take every `pad_token_id` for padding, as TRL's did.
"""

from dataclasses import dataclass
from typing import Any

import torch
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from torch import Tensor, nn
from transformers import GenerationConfig, TrainerState
from trl.trainer.utils import pad

from ...algorithm.statistics import WHITENING_EPSILON
from ...modeling.critics import apply_head
from ...utils.text import for_console

INVALID_LOGPROB = 1.0  # what TRL's loop writes at padding


@dataclass
class OnlineTrainerState(TrainerState):
    """`TrainerState` with the number of episodes so far."""

    episode: int = 0


def masked_mean(values: Tensor, mask: Tensor, axis: int | None = None) -> Tensor:
    """Average the `values` that `mask` keeps, along `axis` or over all."""
    return torch.sum(values * mask, dim=axis) / torch.sum(mask, dim=axis)


def masked_var(values: Tensor, mask: Tensor, unbiased: bool = True) -> Tensor:
    """Return the variance of the `values` that `mask` keeps."""
    if unbiased and not mask.any():
        raise ValueError("The mask keeps nothing, so there is no variance.")
    return ((values - masked_mean(values, mask)).square() * mask).sum() / (mask.sum() - int(unbiased))


def masked_whiten(values: Tensor, mask: Tensor, shift_mean: bool = True) -> Tensor:
    """Standardise all `values` by the statistics of those that `mask` keeps. `shift_mean=False` keeps their mean."""
    mean = masked_mean(values, mask)
    return (values - mean) / (masked_var(values, mask) + WHITENING_EPSILON).sqrt() + (0 if shift_mean else mean)


def exact_div(a: int, b: int, custom_error_message: str = "") -> int:
    """Return `a / b`, and raise if that is no whole number."""
    if a % b:
        raise ValueError(f"{custom_error_message} {b} does not divide {a}.".strip())
    return a // b


def first_true_indices(bools: Tensor, dtype: torch.dtype = torch.long) -> Tensor:
    """Return the place of the first True along the last axis, or that axis's length where there is none."""
    return (bools.cumsum(dim=-1) == 0).sum(dim=-1).to(dtype)


def truncate_response(stop_token_id: int, pad_token_id: int, responses: Tensor) -> Tensor:
    """Replace all that follows each row's first stop token by padding."""
    stops = (responses == stop_token_id).long()
    return torch.where(stops.cumsum(dim=-1) > stops, pad_token_id, responses)


def _inputs(ids: Tensor, pad_token_id: int) -> dict[str, Any]:
    is_token = ids != pad_token_id
    inputs = {
        "input_ids": ids * is_token,
        "attention_mask": is_token,
        "position_ids": is_token.cumsum(1) - 1 * is_token,
    }
    return inputs | {"return_dict": True, "output_hidden_states": True}


def forward(model: nn.Module, query_responses: Tensor, pad_token_id: int) -> Any:
    """Run a model on padded ids, and return its output with hidden states."""
    return model(**_inputs(query_responses, pad_token_id))


def get_reward(model: Any, query_responses: Tensor, pad_token_id: int, context_length: int) -> tuple[Tensor, ...]:
    """Return a model's `score` at every position, the score at each response's last token, and that token's place."""
    output = getattr(model, model.base_model_prefix)(**_inputs(query_responses, pad_token_id), use_cache=False)
    scores = apply_head(model, output.hidden_states[-1])
    ends = context_length - 1 + first_true_indices(query_responses[:, context_length:] == pad_token_id)
    return scores, scores[range(len(ends)), ends].squeeze(-1), ends


def generate(
    lm_backbone: Any, queries: Tensor, pad_token_id: int, generation_config: GenerationConfig
) -> tuple[Tensor, Tensor]:
    """Return left-padded `queries` with a response after each, and the logits that each new token was drawn from."""
    is_token = queries != pad_token_id
    inputs = {"input_ids": queries * is_token, "attention_mask": is_token}
    output = lm_backbone.generate(
        **inputs, generation_config=generation_config, return_dict_in_generate=True, output_scores=True
    )
    output.sequences[:, : queries.shape[1]] = queries
    return output.sequences, torch.stack(output.scores, dim=1)


@torch.no_grad()
def batch_generation(
    model: Any,
    queries: Tensor,
    local_rollout_forward_batch_size: int,
    pad_token_id: int,
    generation_config: GenerationConfig,
) -> tuple[Tensor, Tensor]:
    """Call `generate` on some rows at a time, and pad the results on the right."""
    parts = [
        generate(model, rows, pad_token_id, generation_config)
        for rows in queries.split(local_rollout_forward_batch_size)
    ]
    sequences, logits = ([row for part in column for row in part] for column in zip(*parts, strict=True))
    return pad(sequences, pad_token_id), pad(logits, 0)


def print_rich_table(df: Any) -> None:
    """Print a pandas table."""
    table = Table(*(Column(Text(for_console(str(name)))) for name in df.columns), show_lines=True)
    for cells in df.itertuples(index=False):
        table.add_row(*(Text(for_console(str(cell))) for cell in cells))
    Console().print(table)
