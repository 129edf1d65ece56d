"""The interface between the trainer and whatever samples its responses."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..types import CachedPrefix, TokenSequence
from ..utils.seeds import Seed
from .stopping import StopStrings


class Filters(NamedTuple):
    """The top-k, top-p and min-p limits on which tokens may be drawn. The defaults allow every token."""

    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


NO_FILTERS = Filters()


@dataclass(frozen=True)
class SamplingParams:
    """How to sample.

    Attributes:
        max_tokens: The most tokens in a response.
        temperature: Logits are divided by this.
        stop_ids: A response ends with the first of these tokens.
        stop_strings: A response also ends with the token that completes one of these strings.
        filters: Applied after the temperature. An exact engine returns the unfiltered log-probabilities.
        grouped: Whether prompts repeat, so that it saves time to prefill each distinct prompt only once.
        keeps_cache: Whether to return each response's key-value cache, because another turn will follow.
        keeps_states: Whether to return the policy's hidden states, if the engine has them.
        banned: The placeholder of images. A response that had this token would be taken to hold an image.
    """

    max_tokens: int
    temperature: float
    stop_ids: frozenset[int] = frozenset()
    stop_strings: StopStrings | None = None
    filters: Filters = NO_FILTERS
    grouped: bool = False
    keeps_cache: bool = False
    keeps_states: bool = False
    banned: int | None = None

    def stops(self, tokens: list[int], length: int) -> bool:
        """Tell whether a response ends after the first `length` of `tokens`."""
        strings = self.stop_strings
        return tokens[length - 1] in self.stop_ids or bool(
            strings and strings.end(tokens[max(0, length - strings.reach) : length])
        )

    def kept_length(self, tokens: list[int]) -> int:
        """Return how many of the sampled `tokens` belong to the response."""
        return next((length for length in range(1, len(tokens)) if self.stops(tokens, length)), len(tokens))


class Completion(NamedTuple):
    """A sampled response with its stop token, and the log-probability of each token, on the CPU."""

    tokens: list[int]
    logprobs: Tensor
    cached: CachedPrefix | None = None
    states: Tensor | None = None  # `[tokens + 1, width]`: the hidden state before each token, and after the last


def cut_at_stops(rows: Iterable[tuple[Sequence[int], Sequence[float]]], params: SamplingParams) -> list[Completion]:
    """Cut each row of sampled tokens and log-probabilities after its first stop, and return them as completions."""
    completions = []
    for tokens, logprobs in rows:
        length = params.kept_length(list(tokens))
        completions.append(Completion(list(tokens[:length]), torch.tensor(logprobs[:length], dtype=torch.float32)))
    return completions


class RolloutEngine(Protocol):
    """Samples from the policy. Every process calls each method, equally often.

    Attributes:
        is_exact: Whether the engine's log-probabilities are the policy's own, so that PPO need not recompute them.
    """

    is_exact: bool

    @property
    def cached_rows(self) -> int | None:
        """The most episodes whose key-value caches the engine keeps at once, or None if it returns no cache."""

    def generate(
        self, inputs: Sequence[TokenSequence], params: SamplingParams, seeds: Sequence[Seed]
    ) -> list[Completion]:
        """Sample a continuation of each input, which is a prompt and any response so far. `inputs` may be empty."""

    def weights_changed(self) -> None:
        """Tell the engine that the policy's weights have changed since the last `generate`."""
