"""Sampling what a request asks for with an engine, and making episodes of the results."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ..distributed.ranks import Ranks
from ..sampling.engine import Completion, Filters, RolloutEngine, SamplingParams
from ..types import Episode, Prompt, Rollout, TokenSequence
from ..utils.seeds import Seed
from .request import RolloutRequest


@dataclass
class Sampler:
    """Samples responses with an engine, and builds episodes. Every process must take part, even with no prompts."""

    engine: RolloutEngine
    ranks: Ranks

    def sample(
        self,
        request: RolloutRequest,
        prompts: Sequence[Prompt],
        seeds: Sequence[Seed],
        max_tokens: int,
        begun: Sequence[list[int]] = (),
    ) -> list[Completion]:
        """Sample up to `max_tokens` after each prompt, or after its response so far in `begun`."""
        inputs = [prompt.model_input(begun[row] if begun else ()) for row, prompt in enumerate(prompts)]
        return self.generate(request, inputs, [prompt.is_chat for prompt in prompts], seeds, max_tokens)

    def generate(
        self,
        request: RolloutRequest,
        inputs: Sequence[TokenSequence],
        are_chats: Sequence[bool],
        seeds: Sequence[Seed],
        max_tokens: int,
        keeps_cache: bool = False,
    ) -> list[Completion]:
        """Sample up to `max_tokens` after each input. `keeps_cache` keeps the cache for a further turn."""
        args, stops = request.args, request.stops
        temperature = request.temperature or args.temperature
        top_k, top_p, min_p = (request.filters.get(name, getattr(args, name)) for name in Filters._fields)
        filters = Filters(int(top_k or 0), float(top_p or 1), float(min_p or 0))
        if request.temperature == 0:  # greedy sampling, expressed as settings that every engine has
            filters = Filters(top_k=1)
        stop_ids = [stops.ids(is_chat) for is_chat in are_chats]
        samples: dict[int, Completion] = {}
        for ids in sorted(set().union(*self.ranks.gather({*stop_ids})), key=sorted):  # one call per set of stop ids
            rows = [row for row, own in enumerate(stop_ids) if own == ids]
            params = SamplingParams(
                max_tokens,
                temperature,
                ids,
                stops.strings,
                filters,
                request.group_size > 1,
                keeps_cache,
                request.keeps_states,
                request.encoder.chat_format.images.banned,
            )
            completions = self.engine.generate([inputs[row] for row in rows], params, [seeds[row] for row in rows])
            samples.update(zip(rows, completions, strict=True))
        return [samples[row] for row in range(len(inputs))]

    def episode(
        self, request: RolloutRequest, prompt: Prompt, response: list[int], logprobs: Tensor | None, **fields: Any
    ) -> Episode:
        """Make an episode of a response, with the engine's log-probabilities of its tokens if there are any."""
        if request.temperature in (None, 0, request.args.temperature):  # PPO needs outputs at the training temperature
            fields["logprobs" if self.engine.is_exact else "sampler_logprobs"] = logprobs
        stopped = request.stops.has_stopped(response, prompt.is_chat)
        misses_eos = request.stops.misses_eos(response, prompt.is_chat)
        if transcript := fields.get("transcript"):  # a final stop token may have ended only a turn
            stopped = transcript.ending in ("finished", "truncated")
            misses_eos = not stopped
        is_trained = not (misses_eos and request.args.mask_truncated_completions)
        return Episode(prompt, response, stopped, misses_eos=misses_eos, is_trained=is_trained, **fields)

    def branch(
        self, request: RolloutRequest, episodes: Sequence[Episode], kept: int, seeds: Sequence[Seed]
    ) -> list[Episode]:
        """Keep the first `kept` tokens of each response, which must not end in a stop, and resample the rest."""
        prompts, begun = [each.prompt for each in episodes], [each.response[:kept] for each in episodes]
        samples = self.sample(request, prompts, seeds, request.args.response_length - kept, begun)
        branches, strings = [], request.stops.strings
        for prompt, start, sample in zip(prompts, begun, samples, strict=True):
            response = start + sample.tokens  # a stop string may lie across the cut, where the engine did not see it
            ends = (end for end in range(kept + 1, len(response)) if strings and strings.end(response[:end]))
            branches.append(self.episode(request, prompt, response[: next(ends, None)], None))
        return branches

    def explore(self, request: RolloutRequest, tokens: int, temperature: float) -> Rollout:
        """Sample a response to each row, with its first `tokens` at another temperature than the rest."""
        with self.ranks.together():
            prompts = request.encoder.encode(request.rows, request.dataset)
        starts = self.sample(
            replace(request, temperature=temperature), prompts, request.seeds.take(len(prompts)), tokens
        )
        episodes = [
            self.episode(request, prompt, each.tokens, None) for prompt, each in zip(prompts, starts, strict=True)
        ]
        seeds, ends = request.seeds.take(len(prompts), call=2), request.stops.ends_sampling
        going = {n: each for n, each in enumerate(episodes) if not ends(each.response, each.prompt.is_chat)}
        branches = dict(
            zip(going, self.branch(request, [*going.values()], tokens, [seeds[n] for n in going]), strict=True)
        )
        return Rollout.of([branches.get(n, each) for n, each in enumerate(episodes)], request.args.response_length)
