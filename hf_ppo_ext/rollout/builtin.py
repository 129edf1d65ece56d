"""The default engine, which samples from the live policy."""

import logging
import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property

import torch
from torch import Tensor

from ..forward.cpu import blocked_products
from ..forward.logits import fp32_logits
from ..forward.runner import BatchLimits, Runner
from ..modeling.adapter import adapter_for
from ..modeling.parts import Model, base_of, is_compiled
from ..types import Episode, Prompt, Rollout, Stem
from .decoding import decode_stepwise, decode_with_generate
from .engine import Completion, SamplingParams, Seed
from .randomness import global_random_state_kept, uniform_noise

logger = logging.getLogger(__name__)

# Rows of uneven lengths, for trying a model out. Low ids are often special.
TRIAL_LENGTHS, TRIAL_TOKENS, FIRST_TRIAL_ID = (2, 7), 3, 6
# The mean gap between two ways to compute a log-probability that rounding explains, in fp32 and in 16 bits
FULL_TOLERANCE, HALF_TOLERANCE = 2e-4, 0.25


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
        """Whether to sample with the model's `generate`. A model that we do not know is tried out, once.

        Raises if the model is not causal, since a training pass could then never repeat what sampling computed.
        """
        if adapter_for(self.policy).is_fast:
            return False
        name, size = type(base_of(self.policy)).__name__, adapter_for(self.policy).vocabulary_size or math.inf
        prompts = [
            [int((FIRST_TRIAL_ID + 2 * place + length) % size) for place in range(length)] for length in TRIAL_LENGTHS
        ]
        with global_random_state_kept(next(self.policy.parameters()).device):
            responses = [prompts[1][:TRIAL_TOKENS]] * len(prompts)
            try:
                together, again = (self._score(prompts, responses) for _ in range(2))
                alone = [
                    self._score([ids], [response[:1]])[0] for ids, response in zip(prompts, responses, strict=True)
                ]
            except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
                raise ValueError(
                    f"{name} cannot run on token ids alone: {error!r}. Use a model that reads text."
                ) from error
            if not self._agree(together, again):  # it has noise, of which the trainer warns
                return True
            if not self._agree([row[:1] for row in together], alone):
                raise ValueError(
                    f"{name} gives a token another probability once later tokens or other rows are there, so PPO's "
                    "ratio would be wrong. Use a causal model: set is_decoder=True in its config, if it has that."
                )
            try:
                seeds = [(row,) for row in range(len(prompts))]
                sampled = self._decode([(ids, []) for ids in prompts], SamplingParams(TRIAL_TOKENS, 1.0), seeds, True)
            except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
                fault = f"fails with {error!r}"
            else:
                if self._agree(
                    [row.logprobs for row in sampled], self._score(prompts, [row.tokens for row in sampled])
                ):
                    return True
                fault = "disagrees with its `forward` on a padded batch"
        logger.warning(
            "The `generate` of %s %s. Sampling will use no cache, which is slow for long responses.", name, fault
        )
        return False

    def _score(self, prompts: Sequence[list[int]], responses: Sequence[list[int]]) -> list[Tensor]:
        episodes = [Episode(Prompt(ids, ""), response) for ids, response in zip(prompts, responses, strict=True)]
        return self.runner.logprobs(self.policy, Rollout.of(episodes, 0).sequences, 1.0)

    def _agree(self, first: list[Tensor], second: list[Tensor]) -> bool:
        weights = list(self.policy.parameters())
        with self.runner.autocast():
            is_exact = (
                not torch.is_autocast_enabled(weights[0].device.type)
                and torch.backends.cuda.matmul.fp32_precision != "tf32"
            )
        is_exact = is_exact and all(weight.dtype == torch.float32 for weight in weights)
        gap = (torch.cat(first) - torch.cat(second)).abs().mean()
        return not self.runner.most(bool(gap > (FULL_TOLERANCE if is_exact else HALF_TOLERANCE)))
