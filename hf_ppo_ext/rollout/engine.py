"""The interface between the trainer and whatever samples its responses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

Seed = tuple[int, ...]  # of one episode's random numbers


@dataclass(frozen=True)
class SamplingParams:
    """How to sample.

    Attributes:
        max_tokens: The most tokens in a response.
        temperature: Logits are divided by this.
        stop_ids: A response ends with the first of these tokens.
    """

    max_tokens: int
    temperature: float
    stop_ids: frozenset[int] = frozenset()


class Completion(NamedTuple):
    """A sampled response with its stop token, and the log-probability of each token, on the CPU."""

    tokens: list[int]
    logprobs: Tensor


class RolloutEngine(Protocol):
    """Samples from the policy. Every process calls each method, equally often."""

    def generate(self, prompts: Sequence[list[int]], params: SamplingParams, seeds: Sequence[Seed]) -> list[Completion]:
        """Return one completion for each prompt and its seed, in order. There may be no prompts."""

    def weights_changed(self) -> None:
        """Take note that the policy will have other weights at the next `generate`."""
