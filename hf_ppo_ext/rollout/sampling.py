"""Samples from the plain tempered policy."""

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from ..models.architectures import Model, is_compiled, is_fast_family
from ..models.modes import decoding_mode
from ..models.runner import Runner
from .decoding import Sample, decode_fast, decode_plain


def stop_ids_for(tokenizer: Any, stop_token: str | None, stop_token_id: int | None) -> frozenset[int]:
    eos = tokenizer.eos_token_id
    if stop_token == "eos" and eos is None:
        raise ValueError("stop_token='eos', but the tokenizer has no EOS token. Set stop_token_id instead.")
    stops_at_eos = stop_token == "eos" or tokenizer.pad_token_id == eos  # TRL took EOS for the start of padding
    return frozenset({stop_token_id, eos if stops_at_eos else None} - {None})  # type: ignore[arg-type]


def sample(
    runner: Runner,
    policy: Model,
    prompts: Sequence[list[int]],
    noise: Sequence[Tensor],
    length: int,
    temperature: float,
    stop_ids: Collection[int],
) -> list[Sample]:
    """A response of at most `length` tokens for each prompt, decided by its `[length, 2]` noise."""

    def work(batch: list[tuple[list[int], Tensor]]) -> list[Sample]:
        ids, batch_noise = [ids for ids, _ in batch], torch.stack([row for _, row in batch])
        if is_fast_family(policy):
            return decode_fast(policy, ids, batch_noise, temperature, stop_ids, runner.most)
        return decode_plain(policy, ids, batch_noise, temperature, stop_ids, synced=runner.sharded)

    # Compiled layers would be traced again for each layer's cache.
    eager = torch.compiler.set_stance("force_eager") if is_compiled(policy) else nullcontext()
    with eager, runner.autocast(), runner.sampling(policy), decoding_mode(policy):
        items = list(zip(prompts, noise, strict=True))
        samples = runner.map(policy, work, items, [len(ids) for ids in prompts], ([0], torch.zeros(length, 2)))
    if not all(result.logprobs.isfinite().all() for result in samples):
        raise FloatingPointError("The policy's logits are not finite. Lower the learning rate, or avoid fp16 weights.")
    return samples
