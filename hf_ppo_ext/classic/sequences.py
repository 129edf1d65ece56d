"""Lists of token tensors: checking them, padding them for a pass, and sampling responses to them."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..data.images import check_placeholders
from ..data.prompts import read_mask, token_ids
from ..forward.logits import fp32_logits
from ..forward.modes import ppo_mode
from ..modeling.adapter import adapter_for
from ..modeling.generation import plain_sampling
from ..modeling.parts import Model, base_of

# The tokens at the start of an encoder-decoder's response that get no loss: the decoder's start token and, as in TRL,
# the first generated token
UNSCORED = 2


def checked_ids(rows: Sequence[Any], name: str, policy: Model, device: torch.device) -> list[Tensor]:
    adapter = adapter_for(policy)
    checked = [token_ids(row, adapter.vocabulary_size, f"{name}[{index}]") for index, row in enumerate(rows)]
    for index, ids in enumerate(checked if name != "responses" else ()):  # a response may have sampled any token
        check_placeholders(ids, adapter.image_token_id, (), f"{name}[{index}]")
    return [torch.tensor(ids, device=device) for ids in checked]


def checked_scores(scores: Sequence[Any]) -> Tensor:
    numbers = [torch.as_tensor(score) for score in scores]
    for index, number in enumerate(numbers):
        if number.numel() != 1 or not number.isfinite():
            raise ValueError(f"scores[{index}] must be one finite number, but is {number.tolist()}.")
    return torch.tensor([number.item() for number in numbers], dtype=torch.float32)


def checked_episodes(
    policy: Model, device: torch.device, size: int, queries: Any, responses: Any, scores: Any, masks: Any
) -> tuple[Any, ...]:
    """Check the arguments of `step`, and return them on `device`. The masks are cut to the tokens that are scored."""
    for name, rows in {"queries": queries, "responses": responses, "scores": scores, "response_masks": masks}.items():
        if rows is not None and len(rows) != size:
            raise ValueError(f"step got {len(rows)} {name}. Pass config.batch_size={size}.")
    queries = checked_ids(queries, "queries", policy, device)
    responses, kept = checked_ids(responses, "responses", policy, device), []
    start = getattr(adapter_for(policy), "start_token", None)
    if start is not None and any(response[0] != start for response in responses):
        warnings.warn(
            f"A response lacks the decoder's start token, {start}, so it is not scored as it was sampled, and the KL "
            "can turn negative. Pass all that `generate` returned, which may be max_new_tokens + 1 long.",
            stacklevel=1,
        )
    for index, mask in enumerate(() if masks is None else masks):
        scored = len(responses[index][UNSCORED if adapter_for(policy).has_encoder else 0 :])
        length = scored if len(mask) == scored else len(responses[index])
        flags = read_mask(mask, length, f"response_masks[{index}]") if length else []
        kept.append(responses[index].new_tensor(flags)[length - scored :])
    return queries, responses, list(checked_scores(scores).to(device)), kept or None


def pad(rows: Sequence[Tensor], tokenizer: Any, policy: Model, side: str, multiple: int = 1) -> dict[str, Tensor]:
    """Stack rows into `input_ids` and `attention_mask`. The mask follows the lengths, so padding may be EOS."""
    width = -(-max(map(len, rows)) // multiple) * multiple
    ids = pad_sequence([*rows, rows[0].new_zeros(width)], batch_first=True, padding_value=-1, padding_side=side)[:-1]
    filler, size = tokenizer.pad_token_id, adapter_for(policy).vocabulary_size
    if filler is None or (size is not None and filler >= size):  # a [PAD] that was added without an embedding
        filler = tokenizer.eos_token_id or 0
    return {"input_ids": ids.masked_fill(ids < 0, filler), "attention_mask": (ids >= 0).long()}


def positions(attention_mask: Tensor, policy: Model) -> dict[str, Tensor]:
    """Return the `position_ids` that skip left padding, as `generate` does, or nothing if they are not needed."""
    if attention_mask[:, 0].all() or "position_ids" not in inspect.signature(base_of(policy).forward).parameters:
        return {}
    return {"position_ids": (attention_mask.cumsum(dim=1) - 1).clamp(min=0)}


def response_mask(attention_mask: Tensor, skipped: Sequence[int], masks: Sequence[Tensor] | None) -> Tensor:
    """Return a `[rows, width − 1]` mask that is 1 where the next token comes after the row's first `skipped` tokens."""
    counts = attention_mask.cumsum(dim=1)
    mask = (attention_mask * (counts > counts.new_tensor(skipped)[:, None]))[:, 1:]
    return mask if masks is None else mask.masked_scatter(mask.bool(), torch.cat(list(masks)).to(mask))


def _generation_setting(name: str, policy: Model, keywords: Mapping[str, Any]) -> Any:
    """Return the value that `generate` will use: from a keyword, else the given generation config, else the model's."""
    configs = (keywords.get("generation_config"), policy.generation_config)
    found = (getattr(config, name, None) for config in configs)
    return keywords.get(name, next((value for value in found if value is not None), None))


@torch.no_grad()
def respond(
    model: Any,
    policy: Model,
    tokenizer: Any,
    queries: Tensor | Sequence[Tensor],
    device: torch.device,
    length_sampler: Callable[[], int] | None = None,
    batch_size: int = 4,
    return_prompt: bool = True,
    pad_to_multiple_of: int | None = None,
    remove_padding: bool = True,
    **keywords: Any,
) -> Any:
    """Sample responses with the `generate` of `model`, which is or wraps the language model `policy`.

    The trainer's `generate` describes the other arguments.
    """
    is_one, responses = isinstance(queries, Tensor), []
    has_encoder = adapter_for(policy).has_encoder
    if keywords.get("return_dict_in_generate") and not (is_one and return_prompt):
        raise ValueError("return_dict_in_generate needs one prompt, and return_prompt=True.")
    prompts = checked_ids([queries] if isinstance(queries, Tensor) else queries, "query_tensor", policy, device)
    for first in range(0, len(prompts), batch_size):
        batch = prompts[first : first + batch_size]
        if length_sampler is not None:
            keywords["max_new_tokens"] = length_sampler()
        inputs = pad(batch, tokenizer, policy, "right" if has_encoder else "left", pad_to_multiple_of or 1)
        with ppo_mode(model), fp32_logits(policy), plain_sampling(policy, keywords):
            rows = model.generate(**inputs | keywords)
        start = 1 if has_encoder else inputs["input_ids"].shape[1]
        if is_one:
            return rows if return_prompt or has_encoder else rows[:, start:]
        for prompt, samples in zip(batch, rows.chunk(len(batch)), strict=True):
            kept = 1 if has_encoder else len(prompt) if return_prompt else 0
            for row in samples:
                end = (
                    _length_without_padding(row.tolist(), start, policy, tokenizer, keywords)
                    if remove_padding
                    else None
                )
                responses.append(row[start - kept : end])
    return responses


def _length_without_padding(
    tokens: list[int], start: int, policy: Model, tokenizer: Any, keywords: Mapping[str, Any]
) -> int:
    """Return a row's length up to and including its first EOS from `start` on. An EOS in the prompt is ignored."""
    stops = _generation_setting("eos_token_id", policy, keywords)
    ends = {tokenizer.eos_token_id, *(stops if isinstance(stops, list | tuple) else [stops])}
    length = next((index + 1 for index in range(start, len(tokens)) if tokens[index] in ends), len(tokens))
    filler = _generation_setting("pad_token_id", policy, keywords)
    if filler not in ends and (
        keywords.get("stopping_criteria") or _generation_setting("stop_strings", policy, keywords)
    ):
        while length > start + 1 and tokens[length - 1] == filler:
            length -= 1
    return length
