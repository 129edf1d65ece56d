"""The default engine, which samples from the live policy."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property, partial

import torch

from ..forward.cpu import blocked_products
from ..forward.logits import fp32_logits
from ..forward.runner import BatchLimits, Runner
from ..modeling.adapter import adapter_for
from ..modeling.parts import Model, is_compiled
from ..types import Stem
from .decoding import decode_stepwise, decode_with_generate
from .engine import Completion, SamplingParams, Seed
from .randomness import global_random_state_kept, uniform_noise
from .trial import Trial


class BuiltinEngine:
    """A `RolloutEngine` whose log-probabilities are the policy's own, and whose samples depend only on their seeds."""

    is_exact = True

    def __init__(self, policy: Model, runner: Runner, batch_size: int | None = None) -> None:
        self.policy, self.runner, self.limits = policy, runner, BatchLimits(batch_size or runner.limits.sequences)

    def generate(self, prompts: Sequence[list[int]], params: SamplingParams, seeds: Sequence[Seed]) -> list[Completion]:
        return self.extend([(ids, []) for ids in prompts], params, seeds)

    def weights_changed(self) -> None:
        """Do nothing, since this engine holds no copy of the weights."""

    def extend(self, stems: Sequence[Stem], params: SamplingParams, seeds: Sequence[Seed]) -> list[Completion]:
        """Go on with responses that have begun. An encoder-decoder's must be of one length."""
        completions = self._decode(stems, params, seeds, self.uses_generate)
        if not all(completion.logprobs.isfinite().all() for completion in completions):
            raise FloatingPointError("The policy's logits are not finite. Lower the learning rate, or avoid fp16.")
        return completions

    def _decode(
        self, stems: Sequence[Stem], params: SamplingParams, seeds: Sequence[Seed], uses_generate: bool
    ) -> list[Completion]:
        policy, runner, adapter = self.policy, self.runner, adapter_for(self.policy)
        lengths, switch = [len(prompt) + len(response) for prompt, response in stems], adapter.rope_switch
        if uses_generate and switch:  # it would keep a row's cache across LongRoPE's switch
            uses_generate = not runner.most(sum(0 <= switch - length < params.max_tokens for length in lengths))

        def decode(batch: list[tuple[Stem, Seed]]) -> list[Completion]:
            rows = [stem for stem, _ in batch]
            noise = torch.stack([uniform_noise(seed, params.max_tokens) for _, seed in batch])
            if uses_generate:
                return decode_with_generate(policy, rows, noise, params, synced=runner.sharded)
            return decode_stepwise(policy, rows, noise, params, runner.most, cached=adapter.is_fast)

        # Compiled layers would be traced again for each layer's cache.
        eager = torch.compiler.set_stance("force_eager") if is_compiled(policy) else nullcontext()
        with eager, runner.autocast(), runner.sampling(policy), fp32_logits(policy), blocked_products(policy):
            requests = list(zip(stems, seeds, strict=True))
            return runner.map(policy, decode, requests, lengths, (([0], []), (0,)), self.limits)

    @cached_property
    def uses_generate(self) -> bool:
        """Whether to sample with the model's `generate`. A model that we do not know is tried out, once."""
        if adapter_for(self.policy).is_fast:
            return False
        with global_random_state_kept(next(self.policy.parameters()).device):
            return Trial(self.policy, self.runner).approves(partial(self._decode, uses_generate=True))
