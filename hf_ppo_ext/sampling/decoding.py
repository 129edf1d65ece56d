"""Token-by-token decoding of a batch of prompts: a lean loop of our own, or the model's `generate`."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import GenerationConfig

from ..modeling.adapter import adapter_for
from ..modeling.parts import Model, base_of, on_device
from ..types import STATE_WIDTH, CachedPrefix, TokenSequence
from ..utils.overrides import overriding
from .engine import NO_FILTERS, Completion, Filters, SamplingParams, cut_at_stops
from .states import DecodingState, PackedCacheState

DRAW_BLOCK = 256  # `draw` cuts the vocabulary into blocks of this many tokens
# Dropping finished rows copies the cache, so they are dropped only once they are this share of the batch.
DROP_SHARE = 1 / 8
# Looking for stop tokens makes the host wait for an accelerator, so the loop looks only once in this many tokens.
SYNC_INTERVAL = 8


def draw(
    logits: Tensor, temperature: float, noise: Tensor, filters: Filters = NO_FILTERS, banned: int | None = None
) -> tuple[Tensor, Tensor]:
    """Draw one token per row from `softmax(logits / temperature)`, and return it with its log-probability.

    This is inverse transform sampling in two stages. The first column of `noise` picks a block of the vocabulary, and
    the second picks a token in that block. Two stages keep the cumulative sums short and precise, and are several times
    faster than `torch.multinomial`.

    `filters` limit which tokens can be drawn, and the token `banned` never is. The log-probability ignores both, as it
    does in training.
    """
    rows, size = logits.shape
    shifted = functional.pad(logits.float(), (0, -size % DRAW_BLOCK), value=-torch.inf)
    shifted = shifted.sub_(shifted.amax(dim=1, keepdim=True)).div_(temperature)
    weights = shifted.exp().view(rows, -1, DRAW_BLOCK)
    block_weights = weights.sum(dim=2)
    total = block_weights.sum(dim=1)
    if banned is not None:
        allowed = shifted.index_fill(1, torch.tensor([banned], device=logits.device), -torch.inf)
        weights = allowed.sub_(allowed.amax(dim=1, keepdim=True)).exp_().view_as(weights)
    if filters != NO_FILTERS or banned is not None:
        weights = _filtered(weights.flatten(1), filters).view_as(weights)
        block_weights = weights.sum(dim=2)
    block = _inverse_cdf(block_weights, noise[:, 0])
    within = _inverse_cdf(weights[torch.arange(rows, device=logits.device), block], noise[:, 1])
    tokens = (block * DRAW_BLOCK + within).clamp_(max=size - 1)  # only NaN logits exceed this, and raise later
    return tokens, shifted.gather(1, tokens[:, None])[:, 0] - total.log()


def _filtered(weights: Tensor, filters: Filters) -> Tensor:
    """Apply top-k, top-p and min-p in that order, by zeroing weights. Each row's largest weight must be 1."""
    if filters.top_k or filters.top_p < 1:
        ranked, tokens = weights.topk(min(filters.top_k or weights.shape[1], weights.shape[1]))
        if filters.top_p < 1:
            cumulative = ranked.cumsum(dim=1)
            ranked = ranked * (cumulative - ranked < filters.top_p * cumulative[:, -1:])
        weights = torch.zeros_like(weights).scatter_(1, tokens, ranked)
    return weights * (weights >= filters.min_p)


def _inverse_cdf(weights: Tensor, uniform: Tensor) -> Tensor:
    """Pick a column of each row in proportion to its weight, given one uniform random number for each row."""
    cumulative = weights.cumsum(dim=1)
    threshold = (1 - uniform[:, None]) * cumulative[:, -1:]  # above 0, so a weight of 0 is never drawn
    return (cumulative < threshold).sum(dim=1)


def decode_stepwise(
    policy: Model, inputs: Sequence[TokenSequence], noise: Tensor, params: SamplingParams, max_across_ranks: Callable
) -> list[Completion]:
    """Sample a continuation of each input. Logits are not stored, and finished rows are dropped from the batch.

    Args:
        policy: The model, in `ppo_mode`.
        inputs: Each row's prompt, with any response so far.
        noise: `[rows, max_tokens, 2]` uniform random numbers, from which `draw` picks the tokens.
        params: How to sample.
        max_across_ranks: Returns the maximum of a count over the processes that must decode in lockstep.
    """
    adapter, length = adapter_for(policy), params.max_tokens

    def start(sequences: Sequence[TokenSequence], reserve: int) -> DecodingState:
        if adapter.is_fast:
            return PackedCacheState(policy, sequences, reserve, params.grouped)
        return DecodingState(policy, sequences)

    # The state after a response's last token needs one more pass, so with states a row ends one step later.
    lag = int(params.keeps_states and adapter.is_fast)
    state, switch = start(inputs, length - 1 + lag), adapter.rope_switch
    device = (logits := state.output()).device
    # `rows` lists the inputs that are still being decoded, and `index` holds the same numbers on the device.
    rows, index, noise = list(range(len(inputs))), torch.arange(len(inputs), device=device), noise.to(device)
    tokens, logprobs = index.new_zeros(len(inputs), length), noise.new_zeros(len(inputs), length)
    interval = 1 if device.type == "cpu" else SYNC_INTERVAL
    finished: set[int] = set()
    cached: dict[int, CachedPrefix] = {}
    keeps_cache = params.keeps_cache and not switch
    reach = params.stop_strings.reach if params.stop_strings else 0
    states = state.hidden.new_empty(len(inputs), length + 1, state.hidden.shape[1]) if lag else None
    for step in range(1, length + 1 + lag):
        if states is not None:
            states[index, step - 1] = state.hidden
        if step > length:
            break
        drawn, drawn_logprobs = draw(logits, params.temperature, noise[index, step - 1], params.filters, params.banned)
        tokens[index, step - 1], logprobs[index, step - 1] = drawn, drawn_logprobs
        if step == length + lag:
            break
        if (params.stop_ids or params.stop_strings) and (seen := step - lag) and seen % interval == 0:
            latest = tokens[index, max(0, seen - interval - reach) : seen].tolist()
            for row, ids in zip(rows, latest, strict=True):
                if any(params.stops(ids, len(ids) - back) for back in range(interval)):
                    finished.add(row)
            running = [place for place, row in enumerate(rows) if row not in finished]
            if max_across_ranks(len(running)) == 0:
                break
            if len(rows) > 1 and len(running) <= len(rows) * (1 - DROP_SHARE):
                running = running or [0]  # keep one row, since other processes still need this process's shards
                if keeps_cache:
                    cached |= state.prefixes({place: row for place, row in enumerate(rows) if place not in running})
                kept = index.new_tensor(running)
                rows, index, drawn = [rows[place] for place in running], index[kept], drawn[kept]
                state.select(running, kept)
        if switch and any(inputs[row].length + step - 1 == switch for row in rows):
            # LongRoPE changes its frequencies at this length, so the cached keys must be computed again.
            written = zip(rows, tokens[index, :step].tolist(), strict=True)
            state = start([inputs[row].extended(ids) for row, ids in written], length - step - 1 + lag)
        else:
            state.append(drawn)
        logits = state.output()
    cached |= state.prefixes(dict(enumerate(rows))) if keeps_cache else {}
    completions = cut_at_stops(zip(tokens.tolist(), logprobs.tolist(), strict=True), params)
    completions = completions if states is None else _with_states(completions, states)
    return [completion._replace(cached=cached.get(row)) for row, completion in enumerate(completions)]


def decode_with_generate(
    policy: Model, sequences: Sequence[TokenSequence], noise: Tensor, params: SamplingParams, *, synced: bool
) -> list[Completion]:
    """Sample through the model's `generate`, which manages the cache, but force the tokens that `draw` picks."""
    adapter = adapter_for(policy)
    inputs = on_device(adapter.generation_inputs(sequences), next(policy.parameters()).device)
    drawn: list[tuple[Tensor, Tensor]] = []
    states: list[Tensor] = []
    # The state after a response's last token needs one more pass, so with states a row ends one step later.
    lag = int(params.keeps_states and adapter.has_plain_backbone and not (adapter.has_encoder or adapter.rope_switch))

    def force_drawn_token(_ids: Tensor, logits: Tensor) -> Tensor:
        own_noise = noise[:, min(len(drawn), params.max_tokens - 1)].to(logits.device)
        drawn.append(draw(logits, params.temperature, own_noise, params.filters, params.banned))
        return torch.full_like(logits, -torch.inf).scatter_(1, drawn[-1][0][:, None], 0)

    def has_stopped(ids: Tensor, _scores: Any, **_: Any) -> Tensor:
        length = len(drawn) - lag
        return ids.new_tensor([length and params.stops(row, length) for row in ids[:, -len(drawn) :].tolist()]).bool()

    def keep_state(_backbone: Any, _inputs: Any, output: Any) -> None:
        states.append(output.last_hidden_state[:, -1, :STATE_WIDTH].clone())

    # Hide the checkpoint's generation config, or `generate` would apply settings such as its repetition penalty.
    with overriding() as override, adapter.backbone.register_forward_hook(keep_state) if lag else nullcontext():
        override(base_of(policy), "generation_config", GenerationConfig())
        base_of(policy).generate(
            **inputs,
            logits_processor=[force_drawn_token],
            stopping_criteria=[has_stopped] if params.stop_strings or lag else None,
            max_new_tokens=params.max_tokens + lag,
            eos_token_id=None if lag else list(params.stop_ids) or None,
            pad_token_id=0,
            do_sample=False,
            use_cache=True,
            synced_gpus=synced,
        )
    tokens, logprobs = (torch.stack(column, dim=1) for column in zip(*drawn[: params.max_tokens], strict=True))
    completions = cut_at_stops(zip(tokens.tolist(), logprobs.tolist(), strict=True), params)
    # A model that goes round its backbone's `forward`, as OPT does, gives no states.
    return _with_states(completions, torch.stack(states, dim=1)) if states else completions


def _with_states(completions: Sequence[Completion], states: Tensor) -> list[Completion]:
    """Give each completion its share of the `[rows, steps, width]` hidden states."""
    own = (states[row, : len(each.tokens) + 1].to("cpu", copy=True) for row, each in enumerate(completions))
    return [each._replace(states=rows) for each, rows in zip(completions, own, strict=True)]
