"""Sampling with transformers' continuous batching."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available, is_kernels_available

from ..backends.replicated import Backend
from ..config import PPOConfig
from ..modeling.parts import Model, base_of
from ..types import TokenSequence
from ..utils.overrides import overriding
from ..utils.seeds import Seed, global_random_state_seeded
from .engine import Completion, SamplingParams, cut_at_stops

MEMORY_SHARE = 0.5  # of the device's memory, for the key-value cache. Training needs the rest.
CPU_PAGE, CPU_BATCH_TOKENS = 256, 512  # on a CPU, the tokens in a page of the cache and in one forward pass


class ContinuousBatchingEngine:
    """A `RolloutEngine` on `generate_batch`, which reads the live weights."""

    is_exact = False
    cached_rows: int | None = None

    def __init__(self, policy: Model, backend: Backend, args: PPOConfig) -> None:
        self.policy, self.backend = policy, backend
        given = args.transformers_continuous_batching_config
        self.settings = {
            "max_requests_per_batch": args.local_rollout_sampling_batch_size,
            **(given if isinstance(given, dict) else {}),
        }
        if backend.sharded:
            raise ValueError("Continuous batching cannot read sharded weights. Use DDP, ZeRO-2 or use_vllm.")
        if args.device.type == "cuda" and not _gets_flash_attention(policy, backend.compute_dtype(policy)):
            warnings.warn(
                "Without flash attention, continuous batching has no CUDA graphs, and is probably slower than the "
                "built-in engine. Install flash-attn or kernels and use bf16, or turn it off.",
                stacklevel=1,
            )
        if not backend.needs_wrapping:  # an unsupported model family can only be found by trying it
            try:
                self.generate([TokenSequence.after([0])], SamplingParams(2, 1.0), [(0,)])
            except Exception as error:
                raise ValueError(
                    f"Continuous batching failed on {type(base_of(policy)).__name__}: {error!r}. "
                    "Turn use_transformers_continuous_batching off."
                ) from error

    def generate(
        self, inputs: Sequence[TokenSequence], params: SamplingParams, seeds: Sequence[Seed]
    ) -> list[Completion]:
        prompts = [each.tokens for each in inputs]
        model, device = base_of(self.policy), self.backend.accelerator.device
        generation = GenerationConfig(
            do_sample=True,
            max_new_tokens=params.max_tokens,
            temperature=params.temperature,
            top_k=params.filters.top_k,
            top_p=params.filters.top_p,
            min_p=params.filters.min_p or None,
            eos_token_id=sorted(params.stop_ids) or -1,
        )
        memory: dict[str, Any] = {"max_memory_percent": MEMORY_SHARE}
        if device.type == "cpu":  # `generate_batch` would reserve that share of all RAM, however little it needs
            pages = sum(math.ceil((len(ids) + params.max_tokens) / CPU_PAGE) + 1 for ids in prompts)
            memory = {"num_blocks": 2 * pages + 1, "max_batch_tokens": CPU_BATCH_TOKENS}
        with (
            self.backend.ranks.together(),
            global_random_state_seeded(device, min(seeds, default=(0,))),
            self._for_inference(),
        ):
            config = ContinuousBatchingConfig(**memory | self.settings | {"return_logprobs": True})
            results = list(model.generate_batch(prompts, generation, config, progress_bar=False).values())
            errors = [result.error for result in results if result.error]
            if errors or len(results) < len(prompts):
                raise RuntimeError(f"Continuous batching failed: {errors[0] if errors else 'see the log above'}")
        return cut_at_stops(((result.generated_tokens, result.logprobs) for result in results), params)

    def weights_changed(self) -> None:
        """Do nothing, since this engine holds no copy of the weights."""

    @contextmanager
    def _for_inference(self) -> Iterator[None]:
        """Use eval mode, and weights in the compute dtype, since autocast does not reach `generate_batch`'s thread."""
        dtype = self.backend.compute_dtype(self.policy)
        originals = {weight: weight.data for weight in self.policy.parameters() if weight.is_floating_point()}
        with overriding() as override:
            for module in self.policy.modules():
                override(module, "training", False)
            try:
                for weight, data in originals.items():
                    weight.data = data.to(dtype)
                yield
            finally:
                for weight, data in originals.items():
                    weight.data = data


def _gets_flash_attention(policy: Model, dtype: torch.dtype) -> bool:
    """Tell whether the policy has flash attention, or `generate_batch` can switch to it."""
    is_installed = is_flash_attn_2_available() or is_flash_attn_3_available() or is_kernels_available()
    return "flash" in base_of(policy).config._attn_implementation or (is_installed and dtype != torch.float32)
