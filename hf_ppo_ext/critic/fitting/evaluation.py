"""Evaluating a critic: its values of held-out prefixes, against the outcomes of their continuations."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...backends.replicated import Backend
from ...data.datasets import count_rows
from ...reports import CriticReport, Target
from ...types import Episode, TokenSequence
from ...wrappers.wrapper import PolicyAndValueWrapper
from .agreement import Prefix, measure_agreement, measure_ranking
from .examples import Example
from .sampling import OutcomeSampler, half_length, progress_bar

RANKED_PER_PROMPT = 8  # of the sampled responses, since the critic has to read each one

States = dict[int, tuple[TokenSequence, list[float]]]  # by a number that no other process uses: a prefix, its outcomes


@dataclass(frozen=True)
class CriticEvaluator:
    """Measures the critic at the start, in the middle and at the end of responses. Every process calls it."""

    networks: PolicyAndValueWrapper
    backend: Backend

    def on_prompts(
        self, sampler: OutcomeSampler, dataset: Any, target: Target, prefixes: int, continuations: int
    ) -> CriticReport:
        """Sample a group from each prompt, and `continuations` more from the middle of `prefixes` of those episodes."""
        draws_tasks = sampler.rollouts.world.pool is not None  # an environment draws any number of tasks from one row
        prompts = prefixes if draws_tasks else min(prefixes, count_rows(dataset) or prefixes)
        per_prompt = math.ceil(prefixes / prompts)
        size = max(continuations, per_prompt)
        rows = sampler.checked_rows(
            dataset, "eval_dataset", prompts, np.random.default_rng([sampler.args.seed, *sampler.key])
        )
        with progress_bar(sampler.args, "Measuring the critic", prompts * size, "episode") as bar:
            outcomes = sampler.sample(rows, "eval_dataset", size, bar)
            lengths = self.backend.ranks.merge(
                {number: len(each.episode.response) for number, each in outcomes.items()}
            )
            if not lengths:
                raise ValueError("eval_dataset has no rows.")
            half, in_turn = half_length(lengths.values()), sorted(lengths, key=lambda number: (number % size, number))
            unfinished = [
                number for number in in_turn if lengths[number] > half and sampler.rollouts.source.can_branch
            ][:prefixes]
            bar.total += len(unfinished) * continuations
            middles = [number for number in unfinished if number in outcomes]
            parents = [(n * continuations + k, outcomes[n].episode) for n in middles for k in range(continuations)]
            followed = [each.targets[half].item() for each in sampler.branch(parents, half, bar)]

        def state(number: int, tokens: int, results: list[float]) -> tuple[int, tuple[TokenSequence, list[float]]]:
            return number, (_after(outcomes[number].episode, tokens), results)

        tasks = defaultdict(list)  # an environment with a generator of its own gives a group different prompts
        for number, each in outcomes.items():
            tasks[number // size, each.episode.prompt.critic_input().key].append(number)
        start = dict(state(own[0], 0, [outcomes[n].targets[0].item() for n in own]) for own in tasks.values())
        middle = dict(state(n, half, followed[row * continuations :][:continuations]) for row, n in enumerate(middles))
        ends = [number for number in in_turn[:prefixes] if number in outcomes]
        end = dict(state(number, lengths[number], [outcomes[number].targets[-1].item()]) for number in ends)
        ranked = [n for n, each in outcomes.items() if n % size < RANKED_PER_PROMPT and each.episode.mask is None]
        halves = dict(state(n, half, [outcomes[n].targets[half].item()]) for n in ranked if lengths[n] > half)
        wholes = dict(state(n, lengths[n], [outcomes[n].targets[-1].item()]) for n in ranked)
        places = [self._prefixes(states) for states in (start, middle, end)]
        return _report(target, continuations, half, places, [self._prefixes(_merged(x)) for x in (halves, wholes)])

    def on_examples(self, examples: Sequence[Example]) -> CriticReport:
        """Measure against scored responses. Those that share a prefix are its continuations."""
        ranks, half = self.backend.ranks, half_length([len(each.targets) - 1 for each in examples])
        places: list[dict[Hashable, tuple[TokenSequence, list[float]]]] = [{}, {}, {}]
        for example in examples:
            response = example.sequence.response
            for place, tokens in zip(places, (0, half, len(response)), strict=True):
                if place is places[-1] or tokens < len(response):
                    prefix = example.sequence.with_response(response[:tokens])
                    place.setdefault(prefix.key, (prefix, []))[1].append(example.targets[-1])
        shares = [dict([*enumerate(place.values())][ranks.index :: ranks.size]) for place in places]
        prefixes = [self._prefixes(share) for share in shares]
        return _report("score", None, half, prefixes, prefixes[1:])

    def _prefixes(self, states: States) -> list[Prefix]:
        """Give each state its value, and return those of all processes that have an outcome."""
        values = self.backend.values_of(self.networks, [sequence for sequence, _ in states.values()])
        prefixes = {
            number: Prefix(value.item(), scored, sequence.prompt_key, sequence.key)
            for (number, (sequence, outcomes)), value in zip(states.items(), values, strict=True)
            if (scored := [outcome for outcome in outcomes if not math.isnan(outcome)])
        }
        return [*self.backend.ranks.merge(prefixes).values()]


def _report(
    target: Target, continuations: int | None, half: int, places: list[list[Prefix]], ranked: list[list[Prefix]]
) -> CriticReport:
    """`places` has the prefixes of the start, the middle and the end, and `ranked` those to order at the last two."""
    start, middle, end = (
        replace(measure_agreement(prefixes), ranking=measure_ranking(rivals)) if prefixes else None
        for prefixes, rivals in zip(places, [[], *ranked], strict=True)
    )
    if start is None or end is None:
        raise ValueError("Every reward source gave None for the held-out episodes, so there is nothing to measure.")
    return CriticReport(target, continuations, half, start, middle, end)


def _merged(states: States) -> States:
    """Merge the states that have the same prefix, so that the critic reads each prefix once."""
    numbers: dict[Hashable, int] = {}
    merged: States = {}
    for number, (sequence, outcomes) in states.items():
        merged.setdefault(numbers.setdefault(sequence.key, number), (sequence, []))[1].extend(outcomes)
    return merged


def _after(episode: Episode, tokens: int) -> TokenSequence:
    return episode.prompt.critic_input(episode.response[:tokens], episode.images)
