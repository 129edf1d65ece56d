"""Checking on a few tokens that a model outside `FAST_FAMILIES` samples correctly, before a run relies on it."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..forward.runner import Runner
from ..modeling.adapter import adapter_for
from ..modeling.parts import Model, base_of, compute_dtype
from ..types import Episode, Prompt, Rollout, TokenSequence
from ..utils.seeds import Seed
from .engine import Completion, SamplingParams
from .states import DecodingState, ModelCacheState

logger = logging.getLogger(__name__)

PROMPT_LENGTHS, RESPONSE_LENGTH = (2, 7), 3
FIRST_ID = 6  # lower ids are often special tokens
# The largest mean difference between log-probabilities that counts as rounding, in fp32 and in 16 bits
FULL_TOLERANCE, HALF_TOLERANCE = 2e-4, 0.25
# The same two limits for the difference between a cached and an uncached pass, relative to the size of the output
CACHE_TOLERANCES = (2e-3, 0.1)
MODEL_ERRORS = (AttributeError, IndexError, KeyError, TypeError, ValueError)

Decode = Callable[[list[TokenSequence], SamplingParams, list[Seed]], list[Completion]]


class Trial:
    """Checks that a policy's forward passes agree with each other and with its sampling. Every process takes part."""

    def __init__(self, policy: Model, runner: Runner) -> None:
        self.policy, self.runner, self.name = policy, runner, type(base_of(policy)).__name__
        size = adapter_for(policy).vocabulary_size or sys.maxsize
        self.prompts = [[(FIRST_ID + 2 * i + length) % size for i in range(length)] for length in PROMPT_LENGTHS]
        with runner.autocast():
            in_fp32 = all(compute_dtype(weight) == torch.float32 for weight in policy.parameters())
        self.is_exact = in_fp32 and torch.backends.cuda.matmul.fp32_precision != "tf32"

    def approves(self, decode: Decode) -> bool:
        """Tell whether `decode` gives the same log-probabilities as a training pass.

        Raises if the model is not causal or cannot read text, since then no sampler would work.
        """
        try:
            is_repeatable, is_causal = self._compare_passes()
        except MODEL_ERRORS as error:
            raise ValueError(
                f"{self.name} fails on a short text with {error!r}. Use a model that reads text."
            ) from error
        if not is_repeatable:  # a model with random outputs cannot be checked, and the trainer warns of it later
            return True
        if not is_causal:
            raise ValueError(
                f"{self.name} gives a token another probability once later tokens or other rows are there, so PPO's "
                "ratio would be wrong. Use a causal model: set is_decoder=True in its config, if it has that."
            )
        inputs = [TokenSequence.after(ids) for ids in self.prompts]
        try:
            sampled = decode(inputs, SamplingParams(RESPONSE_LENGTH, 1.0), [(row,) for row in range(len(inputs))])
        except (*MODEL_ERRORS, RuntimeError) as error:
            fault = f"fails with {error!r}"
        else:
            recomputed = self._score(self.prompts, [row.tokens for row in sampled])
            if self._agree([row.logprobs for row in sampled], recomputed):
                return True
            fault = "disagrees with its `forward` on a padded batch"
        logger.warning("The `generate` of %s %s. Sampling will use no cache, which is slow.", self.name, fault)
        return False

    def _compare_passes(self) -> tuple[bool, bool]:
        """Return whether the policy's passes are repeatable, and whether they are causal."""
        prompts, (first, *rest) = self.prompts, self.prompts[-1]
        together, again = (self._score(prompts, [[first, *rest[:RESPONSE_LENGTH]]] * len(prompts)) for _ in range(2))
        if self.is_exact:
            others = [self._score([ids], [[first]])[0] for ids in prompts]
        else:  # in 16 bits a different batch shape alone changes the result, so vary only the later tokens
            others = self._score(prompts, [[first, *rest[-RESPONSE_LENGTH:]]] * len(prompts))
        return self._agree(together, again), self._agree([row[:1] for row in together], [row[:1] for row in others])

    def _score(self, prompts: Sequence[list[int]], responses: Sequence[list[int]]) -> list[Tensor]:
        episodes = [Episode(Prompt(ids, ""), response) for ids, response in zip(prompts, responses, strict=True)]
        return self.runner.logprobs(self.policy, Rollout.of(episodes, 0).sequences, 1.0)

    def _agree(self, first: list[Tensor], second: list[Tensor]) -> bool:
        gap = (torch.cat(first) - torch.cat(second)).abs().mean()
        return not self.runner.max_across_ranks(not gap <= (FULL_TOLERANCE if self.is_exact else HALF_TOLERANCE))


def choose_state(model: Model, longest: int) -> type[DecodingState]:
    """Choose `ModelCacheState` if the model's cache is valid up to `longest` tokens and matches uncached passes."""
    adapter = adapter_for(model)
    if longest > (adapter.rope_switch or longest):  # cached keys become invalid at LongRoPE's switch
        return DecodingState
    ids = [(FIRST_ID + place) % (adapter.vocabulary_size or FIRST_ID) for place in range(5)]

    def outputs(kind: type[DecodingState]) -> Iterator[Tensor]:
        state = kind(model, [TokenSequence.after(ids), TokenSequence.after(ids[:2])])
        for tokens in (ids[:3], ids[2:]):
            state.select([1, 0, 0], torch.tensor([1, 0, 0]))
            state.append(torch.tensor(tokens))
            yield state.output().float()

    expected = torch.cat([*outputs(DecodingState)])
    try:
        gap = (torch.cat([*outputs(ModelCacheState)]) - expected).abs().mean()
    except (*MODEL_ERRORS, RuntimeError):
        return DecodingState
    is_exact = all(compute_dtype(weight) == torch.float32 for weight in model.parameters())
    return ModelCacheState if gap <= expected.abs().mean() * CACHE_TOLERANCES[not is_exact] else DecodingState
