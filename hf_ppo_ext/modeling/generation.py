"""Calls of a model's own `generate` that sample from the distribution that PPO scores."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from transformers import GenerationConfig

from ..utils.overrides import overriding
from .parts import Model, base_of

# The fields of a generation config that leave the distribution as it is
KEPT_FIELDS = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "forced_bos_token_id"),
    *("max_length", "max_new_tokens", "stop_strings", "use_cache", "cache_implementation"),
)


@contextmanager
def plain_sampling(policy: Model, keywords: Mapping[str, Any], **changes: Any) -> Iterator[None]:
    """Make plain sampling the default of a call of `generate` with `keywords`, whatever the checkpoint prefers.

    `changes` replace further fields of the model's generation config, for as long.
    """
    model = base_of(policy)
    kept = {name: getattr(model.generation_config, name, None) for name in KEPT_FIELDS}
    beams = keywords.get("num_beams") or getattr(keywords.get("generation_config"), "num_beams", None) or 1
    sampling = {"do_sample": True, "top_k": 0} if beams == 1 else {}  # transformers' own top_k is 50
    with overriding() as override:
        override(model, "generation_config", GenerationConfig(**kept | sampling | changes))
        if model is not policy:  # PEFT hands its own to the model
            override(policy, "generation_config", model.generation_config)
        yield
