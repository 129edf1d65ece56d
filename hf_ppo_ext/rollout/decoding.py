"""Token-by-token decoding of a batch of prompts: a lean loop for fast families, `generate` for the rest."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import Cache, DynamicCache, GenerationConfig
from transformers.cache_utils import DynamicLayer

from ..forward.packing import PackedBatch
from ..forward.passes import logits_at
from ..modeling.parts import Model, base_of
from ..types import TokenSequence
from .engine import Completion, SamplingParams
from .stopping import StopStrings

DRAW_BLOCK = 256
# Dropping rows copies the cache, so it waits until this share of the batch has finished.
DROP_SHARE = 1 / 8


def draw(logits: Tensor, temperature: float, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Draw one token per row from `softmax(logits / temperature)`, and return it with its log-probability.

    It inverts the cumulative distribution in two stages, a block and then a token in it, one column of `noise`
    each. That keeps the running sums short and exact, and is several times faster than `torch.multinomial`.
    """
    rows, size = logits.shape
    shifted = functional.pad(logits.float(), (0, -size % DRAW_BLOCK), value=-torch.inf)
    shifted = shifted.sub_(shifted.amax(dim=1, keepdim=True)).div_(temperature)
    weights = shifted.exp().view(rows, -1, DRAW_BLOCK)
    block_weights = weights.sum(dim=2)
    block = _invert(block_weights, noise[:, 0])
    within = _invert(weights[torch.arange(rows, device=logits.device), block], noise[:, 1])
    tokens = (block * DRAW_BLOCK + within).clamp_(max=size - 1)  # past the end only for NaN, which is reported later
    return tokens, shifted.gather(1, tokens[:, None])[:, 0] - block_weights.sum(dim=1).log()


def _invert(weights: Tensor, uniform: Tensor) -> Tensor:
    cumulative = weights.cumsum(dim=1)
    threshold = (1 - uniform[:, None]) * cumulative[:, -1:]  # above 0, so a weight of 0 is never drawn
    return (cumulative < threshold).sum(dim=1)


def _cut_at_stop(tokens: Tensor, logprobs: Tensor, params: SamplingParams) -> list[Completion]:
    samples = []
    for row, row_logprobs in zip(tokens.tolist(), logprobs.cpu(), strict=True):
        length = params.kept_length(row)
        samples.append(Completion(row[:length], row_logprobs[:length]))
    return samples


def _at_stop_string(tokens: Tensor, strings: StopStrings) -> Tensor:
    return torch.tensor([strings.end(row) for row in tokens[:, -strings.reach :].tolist()], device=tokens.device)


class _ReservedLayer(DynamicLayer):
    """A layer's keys and values, with memory reserved for the response, so that no token copies the old ones."""

    def __init__(self, keys: Tensor, values: Tensor, reserve: int) -> None:
        super().__init__()
        self.dtype, self.device, self.is_initialized = keys.dtype, keys.device, True
        self.buffers = [functional.pad(states, (0, 0, 0, reserve)) for states in (keys, values)]
        self._show(keys.shape[2])

    def _show(self, length: int) -> None:
        self.keys, self.values = (buffer[:, :, :length] for buffer in self.buffers)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self._show(self.keys.shape[2] + 1)
        self.keys[:, :, -1:], self.values[:, :, -1:] = key_states, value_states
        return self.keys, self.values

    def keep(self, rows: Tensor, skipped_columns: int) -> None:
        self.buffers = [buffer[rows.to(self.device), :, skipped_columns:] for buffer in self.buffers]
        self._show(self.keys.shape[2] - skipped_columns)


class _Batch:
    """The rows that are still decoding, with their prompts left-padded in the cache."""

    def __init__(self, policy: Model, prompts: Sequence[list[int]], reserve: int) -> None:
        self.policy = policy
        keywords = inspect.signature(base_of(policy).forward).parameters
        self.cache_keyword = "cache" if "cache" in keywords else "past_key_values"  # transformers renamed it
        width = max(map(len, prompts))
        packed = PackedBatch(policy, [TokenSequence(ids, values_at=[len(ids) - 1]) for ids in prompts])
        prefilled = DynamicCache()
        self.logits, _ = logits_at(policy, packed.value_index, self._with_cache(packed.inputs, prefilled))

        self.rows = torch.arange(len(prompts), device=packed.device)
        self.positions = torch.tensor([len(ids) for ids in prompts], device=packed.device)
        self.width = width
        offsets = (torch.arange(width, device=packed.device) - (width - self.positions[:, None])).clamp(min=0)
        index = torch.tensor(packed.starts, device=packed.device)[:, None] + offsets

        def unpack(states: Tensor) -> Tensor:
            return states.transpose(1, 2).flatten(0, 1)[index.to(states.device)].transpose(1, 2)

        layers = []
        while prefilled.layers:  # free each packed layer as soon as it is copied
            layer = prefilled.layers.pop(0)
            layers.append(_ReservedLayer(unpack(layer.keys), unpack(layer.values), reserve))
        self.cache = Cache(layers=layers)

    def _with_cache(self, inputs: dict[str, Any], cache: Cache) -> dict[str, Any]:
        return {**inputs, self.cache_keyword: cache, "use_cache": True}

    def advance(self, tokens: Tensor) -> None:
        columns = torch.arange(self.width + 1, device=tokens.device)
        inputs = {
            "input_ids": tokens[:, None],
            "position_ids": self.positions[:, None],
            "attention_mask": columns >= self.width - self.positions[:, None],
        }
        self.logits = self.policy(**self._with_cache(inputs, self.cache), return_dict=True).logits[:, -1]
        self.positions, self.width = self.positions + 1, self.width + 1

    def keep(self, rows: Tensor) -> None:
        self.rows, self.positions = self.rows[rows], self.positions[rows]
        padding = self.width - int(self.positions.max())
        self.width -= padding
        for layer in self.cache.layers:
            layer.keep(rows, padding)


def decode_fast(
    policy: Model,
    prompts: Sequence[list[int]],
    noise: Tensor,
    params: SamplingParams,
    most: Callable[[int], int],
) -> list[Completion]:
    """Prefill without padding, keep no logits, and drop rows as they finish."""
    length, stop_ids = params.max_tokens, params.stop_ids
    batch = _Batch(policy, prompts, reserve=length - 1)
    noise = noise.to(batch.rows.device)
    tokens = batch.rows.new_zeros(len(prompts), length)
    logprobs = noise.new_zeros(len(prompts), length)
    stops = batch.rows.new_tensor(list(stop_ids))
    running = torch.ones_like(batch.rows, dtype=torch.bool)
    for step in range(length):
        drawn, drawn_logprobs = draw(batch.logits.to(noise.device), params.temperature, noise[batch.rows, step])
        tokens[batch.rows, step], logprobs[batch.rows, step] = drawn, drawn_logprobs
        if step == length - 1:
            break
        if stop_ids or params.stop_strings:
            running &= ~torch.isin(drawn, stops)
            if params.stop_strings:
                running &= ~_at_stop_string(tokens[batch.rows, : step + 1], params.stop_strings)
            count = int(running.sum())
            if most(count) == 0:
                break
            if len(running) > 1 and count <= len(running) * (1 - DROP_SHARE):
                # A process that is done keeps one row, to go on serving its shards to the others.
                kept = running.nonzero()[:, 0] if count else batch.rows.new_zeros(1)
                batch.keep(kept)
                drawn, running = drawn[kept], running[kept]
        batch.advance(drawn)
    return _cut_at_stop(tokens, logprobs, params)


def decode_with_generate(
    policy: Model,
    prompts: Sequence[list[int]],
    noise: Tensor,
    params: SamplingParams,
    *,
    synced: bool,
) -> list[Completion]:
    """Let the model's `generate` manage its cache, and force it to the tokens that `draw` picks."""
    device, width = next(policy.parameters()).device, max(map(len, prompts))
    input_ids = torch.tensor([[0] * (width - len(ids)) + ids for ids in prompts], device=device)
    mask = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts], device=device)
    drawn: list[tuple[Tensor, Tensor]] = []

    def force_drawn_token(_ids: Tensor, logits: Tensor) -> Tensor:
        drawn.append(draw(logits, params.temperature, noise[:, len(drawn)].to(logits.device)))
        return torch.full_like(logits, -torch.inf).scatter_(1, drawn[-1][0][:, None], 0)

    strings = params.stop_strings
    criteria = [lambda ids, _scores, **_: _at_stop_string(ids[:, width:], strings)] if strings else None
    # `generate` fills unset fields from the checkpoint's settings, such as its repetition penalty.
    model = base_of(policy)
    checkpoint_settings, model.generation_config = model.generation_config, GenerationConfig()
    try:
        model.generate(
            input_ids=input_ids,
            attention_mask=mask,
            logits_processor=[force_drawn_token],
            stopping_criteria=criteria,
            max_new_tokens=params.max_tokens,
            eos_token_id=list(params.stop_ids) or None,
            pad_token_id=0,
            do_sample=False,
            use_cache=True,
            synced_gpus=synced,
        )
    finally:
        model.generation_config = checkpoint_settings
    tokens, logprobs = (torch.stack(column, dim=1) for column in zip(*drawn, strict=True))
    return _cut_at_stop(tokens, logprobs, params)
