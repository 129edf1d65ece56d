"""Evaluating a critic: its values of held-out prefixes, against the outcomes of their continuations."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...backends.replicated import Backend
from ...data.datasets import count_rows
from ...reports import Agreement, CriticReport, Target
from ...types import Episode, TokenSequence
from ...wrappers.wrapper import PolicyAndValueWrapper
from .agreement import Prefix, measure_agreement
from .examples import Example
from .sampling import OutcomeSampler, half_length, progress_bar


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
        return self._report(target, continuations, half, start, middle, end)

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
        return self._report("score", None, half, *shares)

    def _report(self, target: Target, continuations: int | None, half: int, *places: dict) -> CriticReport:
        start, middle, end = map(self._agreement, places)
        if start is None or end is None:
            raise ValueError("Every reward source gave None for the held-out episodes, so there is nothing to measure.")
        return CriticReport(target, continuations, half, start, middle, end)

    def _agreement(self, states: dict[int, tuple[TokenSequence, list[float]]]) -> Agreement | None:
        """Compare values with outcomes over all processes. `states` maps a number to a prefix and its outcomes."""
        values = self.backend.values_of(self.networks, [sequence for sequence, _ in states.values()])
        prefixes = {
            number: Prefix(value.item(), scored, sequence.prompt_key)
            for (number, (sequence, outcomes)), value in zip(states.items(), values, strict=True)
            if (scored := [outcome for outcome in outcomes if not math.isnan(outcome)])
        }
        everyones = self.backend.ranks.merge(prefixes)
        return measure_agreement([*everyones.values()]) if everyones else None


def _after(episode: Episode, tokens: int) -> TokenSequence:
    return episode.prompt.critic_input(episode.response[:tokens])
