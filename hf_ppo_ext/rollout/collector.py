"""The sources of episodes: the engine, alone or with tools, a `rollout_func`, and the tensors given to `step`."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..config import PPOConfig
from ..distributed.ranks import Ranks
from ..types import Episode, Prompt, Rollout
from ..utils.text import quote
from .builtin import BuiltinEngine
from .datasets import Row
from .engine import Completion, Filters, RolloutEngine, SamplingParams, Seed
from .prompts import PromptEncoder, one_mask_each, read_mask, token_ids
from .randomness import EpisodeSeeds, Purpose, global_random_state_kept
from .stopping import StopRules
from .tool_template import ToolTemplate
from .toolbox import Equipment, Toolbox
from .turns import Dialogue, TurnLoop
from .user_code import private_copy

ROLLOUT_KEYS = ("prompt_ids", "completion_ids", "logprobs")


class Collector:
    """Turns dataset rows, or a user's tensors, into a `Rollout`."""

    def __init__(
        self,
        engine: RolloutEngine,
        encoder: PromptEncoder,
        stops: StopRules,
        ranks: Ranks,
        args: PPOConfig,
        rollout_func: Callable[[list[Any]], Any] | None,
        toolbox: Toolbox,
    ) -> None:
        self.engine, self.encoder, self.ranks, self.args = engine, encoder, ranks, args
        self.stops, self.rollout_func, self.toolbox = stops, rollout_func, toolbox
        self._serves_chats = False  # whether a `rollout_func` is at work on chats
        self._eval_temperature: float | None = None
        self._eval_group_size: int | None = None
        self.begin_update(0)

    @property
    def stop_ids(self) -> frozenset[int]:
        """The tokens at which `generate` stops."""
        return self.stops.ids(self._serves_chats)

    @property
    def _group_size(self) -> int:
        return self._eval_group_size or self.args.num_generations

    def begin_update(self, step: int) -> None:
        """Take up the seeds of the update after `step` earlier ones, with the weights that those left."""
        self.weights_changed()
        self.seeds = EpisodeSeeds((self.args.seed, Purpose.ROLLOUT, step), self.ranks, 0, self.args._episodes_per_deal)

    def weights_changed(self) -> None:
        self.engine.weights_changed()
        self._sampled: dict[tuple[tuple[int, ...], ...], Tensor] = {}  # the log-probabilities that `generate` found

    @contextmanager
    def evaluating(
        self, first_episode: int, temperature: float, group_size: int = 1, key: Seed = (Purpose.EVALUATION,)
    ) -> Iterator[None]:
        """Sample with the same seeds each time for one `key`, and leave no trace in training."""
        training = self.seeds, self._sampled, self._eval_temperature, self._eval_group_size
        self.seeds = EpisodeSeeds((self.args.seed, *key), self.ranks, first_episode, group_size)
        self._sampled, self._eval_temperature, self._eval_group_size = {}, temperature, group_size
        try:
            with global_random_state_kept(self.args.device):
                yield
        finally:
            self.seeds, self._sampled, self._eval_temperature, self._eval_group_size = training

    def check(self, rows: Sequence[Row], source: str) -> None:
        """Raise if a row of the dataset called `source` cannot be a prompt."""
        self.encoder.encode(self.toolbox.advertised(rows, source), source)

    def collect(self, rows: Sequence[Row], source: str) -> Rollout:
        """Sample a response to each row of the dataset called `source`."""
        with self.ranks.together():
            rows, equipment = self.toolbox.begin(rows, source)
            prompts = self.encoder.encode(rows, source)
        if self.rollout_func is not None:
            episodes = self._from_rollout_func(self.rollout_func, prompts)
        elif self.toolbox.template is not None:
            episodes = self._with_tools(self.toolbox.template, prompts, equipment)
        else:
            samples = self._sample(prompts, self.args.response_length, self.seeds.take(len(prompts)))
            episodes = [self._episode(prompt, *sample) for prompt, sample in zip(prompts, samples, strict=True)]
        episodes = [
            replace(each, group=self.seeds.number(row) // self._group_size) for row, each in enumerate(episodes)
        ]
        return Rollout.of(episodes, self.args.response_length)

    def branch(self, episodes: Sequence[Episode], kept: int, seeds: Sequence[Seed]) -> Rollout:
        """Keep the first `kept` tokens of each response, which do not end it, and sample the rest anew."""
        prompts, begun = [each.prompt for each in episodes], [each.response[:kept] for each in episodes]
        samples = self._sample(prompts, self.args.response_length - kept, seeds, begun)
        branches, strings = [], self.stops.strings
        for prompt, start, (tokens, _) in zip(prompts, begun, samples, strict=True):
            response = start + tokens  # a stop string may lie across the cut, where the engine did not see it
            ends = (end for end in range(kept + 1, len(response)) if strings and strings.end(response[:end]))
            branches.append(self._episode(prompt, response[: next(ends, None)], None))
        return Rollout.of(branches, self.args.response_length)

    def explore(self, rows: Sequence[Row], source: str, tokens: int, temperature: float) -> Rollout:
        """Sample a response to each row, with its first `tokens` at another temperature than the rest."""
        with self.ranks.together():
            prompts = self.encoder.encode(rows, source)
        samples = self._sample(prompts, tokens, self.seeds.take(len(prompts)), temperature=temperature)
        episodes = [self._episode(prompt, ids, None) for prompt, (ids, _) in zip(prompts, samples, strict=True)]
        seeds, ends = self.seeds.take(len(prompts)), self.stops.ends_sampling
        going = [n for n, each in enumerate(episodes) if not ends(each.response, each.prompt.is_chat)]
        branches = self.branch([episodes[n] for n in going], tokens, [seeds[n] for n in going]).episodes
        for n, branch in zip(going, branches, strict=True):
            episodes[n] = branch
        return Rollout.of(episodes, self.args.response_length)

    def generate(self, queries: Sequence[Any], length: int, filters: Mapping[str, Any]) -> list[list[int]]:
        """Sample at most `length` tokens after each query, and remember their log-probabilities for `from_tensors`."""
        with self.ranks.together():
            prompts = self._read_queries(queries, [length] * len(queries))
        samples = self._sample(prompts, length, self.seeds.take(len(prompts)), **filters)
        for prompt, (tokens, logprobs) in zip(prompts, samples, strict=True):
            self._sampled[tuple(prompt.ids), tuple(tokens)] = logprobs
        return [tokens for tokens, _ in samples]

    def from_tensors(self, queries: Sequence[Any], responses: Sequence[Any], masks: Sequence[Any] | None) -> Rollout:
        """Check the arguments of `step`, and make them a rollout."""
        masks = one_mask_each(queries, responses, masks)
        tokens = [token_ids(ids, self.encoder.vocabulary_size, f"responses[{i}]") for i, ids in enumerate(responses)]
        prompts = self._read_queries(queries, [len(ids) for ids in tokens])
        episodes = [
            self._given_episode(prompt, response, mask, f"response_masks[{index}]")
            for index, (prompt, response, mask) in enumerate(zip(prompts, tokens, masks, strict=True))
        ]
        pad, eos = self.encoder.tokenizer.pad_token_id, self.encoder.tokenizer.eos_token_id
        for index, episode in enumerate(episodes):
            is_ours_or_masked = episode.logprobs is not None or (episode.mask and not episode.mask[-1])
            if episode.response[-2:] in ([pad, pad], [eos, pad]) and not is_ours_or_masked:
                raise ValueError(f"responses[{index}] ends in padding. Cut each response after its stop token.")
        return Rollout.of(episodes, self.args.response_length)

    def _read_queries(self, queries: Sequence[Any], response_lengths: list[int]) -> list[Prompt]:
        prompts = [
            self.encoder.from_ids(ids, f"queries[{index}]", response_length=response_lengths[index])
            for index, ids in enumerate(queries)
        ]
        self.encoder.report_truncation(prompts)
        return prompts

    def _filters(self, overrides: Mapping[str, Any]) -> Filters:
        if self._eval_temperature == 0:  # greedy, in terms that every engine knows
            return Filters(top_k=1)
        top_k, top_p, min_p = (overrides.get(name, getattr(self.args, name)) for name in Filters._fields)
        return Filters(int(top_k or 0), float(top_p or 1), float(min_p or 0))

    def _sample(
        self,
        prompts: Sequence[Prompt],
        length: int,
        seeds: Sequence[Seed],
        begun: Sequence[list[int]] = (),
        temperature: float | None = None,
        **filters: Any,
    ) -> list[Completion]:
        """Call the engine once for each set of stop tokens that a prompt on any process has.

        `begun` has the tokens that each response starts with, if it has any.
        """
        temperature, grouped = temperature or self._eval_temperature or self.args.temperature, self._group_size > 1
        stop_ids = [self.stops.ids(prompt.is_chat or self._serves_chats) for prompt in prompts]
        samples: dict[int, Completion] = {}
        for ids in sorted(set().union(*self.ranks.gather({*stop_ids})), key=sorted):
            rows = [row for row, own in enumerate(stop_ids) if own == ids]
            params = SamplingParams(length, temperature, ids, self.stops.strings, self._filters(filters), grouped)
            stems, own_seeds = (
                [(prompts[row].ids, begun[row] if begun else []) for row in rows],
                [seeds[row] for row in rows],
            )
            if begun and isinstance(self.engine, BuiltinEngine):  # the one engine that serves encoder-decoders
                completions = self.engine.extend(stems, params, own_seeds)
            else:
                completions = self.engine.generate([ids + start for ids, start in stems], params, own_seeds)
            samples.update(zip(rows, completions, strict=True))
        return [samples[row] for row in range(len(prompts))]

    def _with_tools(self, template: ToolTemplate, prompts: list[Prompt], equipment: list[Equipment]) -> list[Episode]:
        dialogues = [Dialogue(*parts) for parts in zip(prompts, equipment, self.seeds.take(len(prompts)), strict=True)]
        TurnLoop(self._sample, self.toolbox, template, self.encoder, self.stops, self.ranks, self.args).play(dialogues)
        return [
            self._episode(each.prompt, *each.completion(), mask=each.mask, transcript=each.transcript())
            for each in dialogues
        ]

    def _episode(self, prompt: Prompt, response: list[int], logprobs: Tensor | None, **fields: Any) -> Episode:
        if self._eval_temperature in (None, 0, self.args.temperature):  # at another, they are not the policy's
            fields["logprobs" if self.engine.is_exact else "sampler_logprobs"] = logprobs
        stopped = self.stops.has_stopped(response, prompt.is_chat)
        misses_eos = self.stops.misses_eos(response, prompt.is_chat)
        if "transcript" in fields and fields["transcript"].overflowed:  # its last stop token only ended a turn
            stopped, misses_eos = False, True
        is_trained = not (misses_eos and self.args.mask_truncated_completions)
        return Episode(prompt, response, stopped, misses_eos=misses_eos, is_trained=is_trained, **fields)

    def _given_episode(self, prompt: Prompt, response: list[int], mask: Any, what: str) -> Episode:
        logprobs = self._sampled.get((tuple(prompt.ids), tuple(response)))
        return self._episode(prompt, response, logprobs, mask=read_mask(mask, len(response), what))

    def _from_rollout_func(self, rollout_func: Callable[[list[Any]], Any], prompts: list[Prompt]) -> list[Episode]:
        # The function may call `generate`, which needs every process. One without prompts borrows another's.
        contents = [prompt.ids if prompt.is_decoded else prompt.content for prompt in prompts]
        borrowed = next(first for first in self.ranks.gather(contents[:1]) if first)
        self._serves_chats = all(self.ranks.gather(all(prompt.is_chat for prompt in prompts)))
        with self.ranks.together():
            try:
                output = rollout_func(private_copy(contents or borrowed))
            except SystemExit as error:
                raise RuntimeError(f"rollout_func raised {error!r}.") from error
            finally:
                self._serves_chats = False
            if not isinstance(output, Mapping) or any(key not in output for key in ROLLOUT_KEYS):
                raise ValueError(f"rollout_func must return a dict with {ROLLOUT_KEYS}, but gave {quote(output)}.")
            for key, values in output.items():
                if prompts and (isinstance(values, list) or key.endswith("_ids")) and len(values) != len(prompts):
                    raise ValueError(f"rollout_func gave {len(values)} `{key}` for {len(prompts)} prompts.")
            return [self._outside_episode(prompt, output, row) for row, prompt in enumerate(prompts)]

    def _outside_episode(self, prompt: Prompt, output: Mapping[str, Any], row: int) -> Episode:
        def what(key: str) -> str:
            return f"rollout_func's `{key}` for the prompt {quote(prompt.content)}"

        fields = {key: values[row] if isinstance(values, list | Tensor) else values for key, values in output.items()}
        response = token_ids(fields.pop("completion_ids"), self.encoder.vocabulary_size, what("completion_ids"))
        seen = self.encoder.from_ids(fields.pop("prompt_ids"), what("prompt_ids"), response_length=len(response))
        padded_length = max(seen.padded_length, prompt.padded_length)
        mask, logprobs = fields.pop("env_mask", None), fields.pop("logprobs")
        episode = self._given_episode(
            replace(seen, content=prompt.content, columns={**prompt.columns, **fields}, padded_length=padded_length),
            response,
            mask,
            what("env_mask"),
        )
        if logprobs is None:
            if self.args.importance_weight_cap is not None:
                raise ValueError(f"{what('logprobs')} is None, and importance_weight_cap needs them.")
            return episode
        if len(logprobs) != len(response):
            raise ValueError(f"{what('logprobs')} has {len(logprobs)} entries for {len(response)} tokens.")
        actions = episode.mask or [True] * len(response)
        numbers = [
            (torch.nan if x is None else float(x)) if own else 0.0 for x, own in zip(logprobs, actions, strict=True)
        ]
        if not all(map(math.isfinite, numbers)):
            raise ValueError(f"{what('logprobs')} must be finite at every token that the policy chose.")
        return replace(episode, sampler_logprobs=torch.tensor(numbers))
