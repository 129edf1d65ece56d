"""Making a model's own `generate` sample from the distribution that PPO trains on."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from transformers import GenerationConfig

from ..utils.overrides import overriding
from .parts import Model, base_of

# The fields of a generation config that do not change the distribution
KEPT_FIELDS = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "forced_bos_token_id"),
    *("max_length", "max_new_tokens", "stop_strings", "use_cache", "cache_implementation"),
)


@contextmanager
def plain_sampling(policy: Model, keywords: Mapping[str, Any], **changes: Any) -> Iterator[None]:
    """Make `generate` default to plain sampling within the block, whatever the checkpoint's generation config says.

    `keywords` are those that `generate` will get. `changes` override further fields of the generation config.
    """
    model = base_of(policy)
    kept = {name: getattr(model.generation_config, name, None) for name in KEPT_FIELDS}
    beams = keywords.get("num_beams") or getattr(keywords.get("generation_config"), "num_beams", None) or 1
    sampling = {"do_sample": True, "top_k": 0} if beams == 1 else {}  # transformers' default top_k is 50
    with overriding() as override:
        override(model, "generation_config", GenerationConfig(**kept | sampling | changes))
        if model is not policy:  # PEFT overwrites the base model's generation config with its own
            override(policy, "generation_config", model.generation_config)
        yield
