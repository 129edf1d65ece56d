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
from ..types import TokenSequence
from ..utils.seeds import Seed, global_random_state_kept, uniform_noise
from .decoding import decode_stepwise, decode_with_generate
from .engine import Completion, SamplingParams
from .trial import Trial


class BuiltinEngine:
    """A `RolloutEngine` whose log-probabilities are the policy's own, and whose samples depend only on their seeds."""

    is_exact = True

    def __init__(self, policy: Model, runner: Runner, batch_size: int | None = None) -> None:
        self.policy, self.runner, self.batch_size = policy, runner, batch_size

    @property
    def cached_rows(self) -> int | None:
        return (self.batch_size or self.runner.limits.sequences) if adapter_for(self.policy).is_fast else None

    def generate(
        self, inputs: Sequence[TokenSequence], params: SamplingParams, seeds: Sequence[Seed]
    ) -> list[Completion]:
        """Sample a continuation of each input. For an encoder-decoder, all partial responses must be equally long."""
        completions = self._decode(inputs, params, seeds, self.uses_generate)
        if not all(completion.logprobs.isfinite().all() for completion in completions):
            raise FloatingPointError("The policy's logits are not finite. Lower the learning rate, or avoid fp16.")
        return completions

    def weights_changed(self) -> None:
        """Do nothing, since this engine holds no copy of the weights."""

    def _decode(
        self, inputs: Sequence[TokenSequence], params: SamplingParams, seeds: Sequence[Seed], uses_generate: bool
    ) -> list[Completion]:
        policy, runner = self.policy, self.runner
        lengths, switch = [each.length for each in inputs], adapter_for(policy).rope_switch
        if uses_generate and switch:  # `generate` would keep a row's cached keys when LongRoPE changes frequencies
            uses_generate = not runner.max_across_ranks(sum(0 <= switch - n < params.max_tokens for n in lengths))

        def decode(batch: list[tuple[TokenSequence, Seed]]) -> list[Completion]:
            rows = [sequence for sequence, _ in batch]
            noise = torch.stack([uniform_noise(seed, params.max_tokens) for _, seed in batch])
            if uses_generate:
                return decode_with_generate(policy, rows, noise, params, synced=runner.sharded)
            return decode_stepwise(policy, rows, noise, params, runner.max_across_ranks)

        # Sample without compilation, since torch would compile every layer again for that layer's own cache.
        eager = torch.compiler.set_stance("force_eager") if is_compiled(policy) else nullcontext()
        with eager, runner.autocast(), runner.sampling(policy), fp32_logits(policy), blocked_products(policy):
            requests, filler = list(zip(inputs, seeds, strict=True)), (TokenSequence.after([0]), (0,))
            limits = BatchLimits(self.batch_size or runner.limits.sequences)
            return runner.map(policy, decode, requests, lengths, filler, limits)

    @cached_property
    def uses_generate(self) -> bool:
        """Whether to sample with the model's `generate`. For a family that is not fast, a trial decides."""
        if adapter_for(self.policy).is_fast:
            return False
        with global_random_state_kept(next(self.policy.parameters()).device):
            return Trial(self.policy, self.runner).approves(partial(self._decode, uses_generate=True))
