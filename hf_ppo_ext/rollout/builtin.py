"""The default engine, which samples from the live policy."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from ..forward.cpu import blocked_products
from ..forward.runner import Runner
from ..modeling.adapter import adapter_for
from ..modeling.parts import Model, is_compiled
from .decoding import decode_fast, decode_with_generate
from .engine import Completion, SamplingParams, Seed
from .randomness import uniform_noise


@dataclass
class BuiltinEngine:
    """A `RolloutEngine` whose log-probabilities are the policy's own, and whose samples depend only on their seeds."""

    policy: Model
    runner: Runner

    def generate(self, prompts: Sequence[list[int]], params: SamplingParams, seeds: Sequence[Seed]) -> list[Completion]:
        policy, runner = self.policy, self.runner

        def decode(batch: list[tuple[list[int], Seed]]) -> list[Completion]:
            ids = [ids for ids, _ in batch]
            noise = torch.stack([uniform_noise(seed, params.max_tokens) for _, seed in batch])
            if adapter_for(policy).is_fast:
                return decode_fast(policy, ids, noise, params, runner.most)
            return decode_with_generate(policy, ids, noise, params, synced=runner.sharded)

        # Compiled layers would be traced again for each layer's cache.
        eager = torch.compiler.set_stance("force_eager") if is_compiled(policy) else nullcontext()
        with eager, runner.autocast(), runner.sampling(policy), blocked_products(policy):
            requests = list(zip(prompts, seeds, strict=True))
            completions = runner.map(policy, decode, requests, [len(ids) for ids in prompts], ([0], (0,)))
        if not all(completion.logprobs.isfinite().all() for completion in completions):
            raise FloatingPointError("The policy's logits are not finite. Lower the learning rate, or avoid fp16.")
        return completions

    def weights_changed(self) -> None:
        """Do nothing, since this engine holds no copy of the weights."""
