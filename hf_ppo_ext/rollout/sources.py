"""The base class of episode sources, which samples one response to each prompt."""

from dataclasses import replace

from ..types import Episode, Prompt, Rollout
from .request import RolloutRequest
from .sampler import Sampler


class EpisodeSource:
    """Turns a request into a rollout. Every process calls `collect`, with or without rows.

    Attributes:
        can_branch: Whether an episode can be resampled from its middle. It cannot if user code may hold state.
    """

    can_branch = True

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler

    def collect(self, request: RolloutRequest) -> Rollout:
        numbered = ((request.seeds.number(row), each) for row, each in enumerate(self._episodes(request)))
        episodes = [replace(each, group=number // request.group_size) for number, each in numbered]
        return Rollout.of(episodes, request.args.response_length)

    def _episodes(self, request: RolloutRequest) -> list[Episode]:
        return self._respond(request, self._prompts(request))

    def _prompts(self, request: RolloutRequest) -> list[Prompt]:
        with self.sampler.ranks.together():
            return request.encoder.encode(request.rows, request.dataset)

    def _respond(self, request: RolloutRequest, prompts: list[Prompt]) -> list[Episode]:
        sampler, seeds = self.sampler, request.seeds.take(len(prompts))
        samples = sampler.sample(request, prompts, seeds, request.args.response_length)
        return [
            sampler.episode(request, prompt, each.tokens, each.logprobs, states=each.states)
            for prompt, each in zip(prompts, samples, strict=True)
        ]
