"""The three sources of episodes: our sampler, a `rollout_func`, and the tensors that a user passes to `step`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..config import PPOConfig
from ..distributed.backends import Backend
from ..models.architectures import Model
from .datasets import Row
from .decoding import Sample
from .episodes import Episode, Episodes, Prompt, one_mask_each, quote, read_mask
from .prompts import PromptEncoder, token_ids
from .randomness import Dice, Purpose, global_random_state_kept
from .sampling import sample, stop_ids_for

ROLLOUT_KEYS = ("prompt_ids", "completion_ids", "logprobs")


class Collector:
    def __init__(
        self,
        policy: Model,
        encoder: PromptEncoder,
        backend: Backend,
        args: PPOConfig,
        rollout_func: Callable[[list[Any]], Any] | None,
    ) -> None:
        self.policy, self.encoder, self.backend, self.args = policy, encoder, backend, args
        self.rollout_func = rollout_func
        self.stop_ids = stop_ids_for(encoder.tokenizer, args.stop_token, args.stop_token_id)
        if self.stop_ids:
            token_ids(sorted(self.stop_ids), encoder.vocabulary_size, "The stop token")
        self._watching_temperature: float | None = None
        self.begin_update(0)

    def begin_update(self, step: int) -> None:
        self.dice = Dice((self.args.seed, Purpose.ROLLOUT, step), self.backend.ranks)
        self._sampled: dict[tuple[tuple[int, ...], ...], Tensor] = {}  # log-probabilities that need no second pass

    @contextmanager
    def watching(self, first_episode: int, temperature: float) -> Iterator[None]:
        """Sample on the side: the same noise each time, and no trace in training."""
        training = self.dice, self._sampled, self._watching_temperature
        self.dice = Dice((self.args.seed, Purpose.WATCHING), self.backend.ranks, first_episode)
        self._sampled, self._watching_temperature = {}, temperature
        try:
            with global_random_state_kept(self.backend.accelerator.device):
                yield
        finally:
            self.dice, self._sampled, self._watching_temperature = training

    def collect(self, rows: Sequence[Row], source: str) -> Episodes:
        with self.backend.ranks.together():
            prompts = self.encoder.encode(rows, source)
        if self.rollout_func is not None:
            return self._from_rollout_func(self.rollout_func, prompts)
        samples = self._sample(prompts, self.args.response_length)
        episodes = [
            Episode(prompt, tokens, self._has_stopped(tokens), logprobs=logprobs)
            for prompt, (tokens, logprobs) in zip(prompts, samples, strict=True)
        ]
        return Episodes(episodes, self.args.response_length)

    def generate(self, queries: Sequence[Any], length: int) -> list[list[int]]:
        with self.backend.ranks.together():
            prompts = self._read_queries(queries, [length] * len(queries))
        samples = self._sample(prompts, length)
        for prompt, (tokens, logprobs) in zip(prompts, samples, strict=True):
            self._sampled[tuple(prompt.ids), tuple(tokens)] = logprobs
        return [tokens for tokens, _ in samples]

    def from_tensors(self, queries: Sequence[Any], responses: Sequence[Any], masks: Sequence[Any] | None) -> Episodes:
        masks = one_mask_each(queries, responses, masks)
        tokens = [token_ids(ids, self.encoder.vocabulary_size, f"responses[{i}]") for i, ids in enumerate(responses)]
        prompts = self._read_queries(queries, [len(ids) for ids in tokens])
        episodes = [
            self._episode(prompt, response, mask, f"response_masks[{index}]")
            for index, (prompt, response, mask) in enumerate(zip(prompts, tokens, masks, strict=True))
        ]
        pad, eos = self.encoder.tokenizer.pad_token_id, self.encoder.tokenizer.eos_token_id
        for index, episode in enumerate(episodes):
            is_ours_or_masked = episode.logprobs is not None or (episode.actions and not episode.actions[-1])
            if episode.response[-2:] in ([pad, pad], [eos, pad]) and not is_ours_or_masked:
                raise ValueError(f"responses[{index}] ends in padding. Cut each response after its stop token.")
        return Episodes(episodes, self.args.response_length)

    def _read_queries(self, queries: Sequence[Any], response_lengths: list[int]) -> list[Prompt]:
        prompts = [
            self.encoder.from_ids(ids, f"queries[{index}]", response_length=response_lengths[index])
            for index, ids in enumerate(queries)
        ]
        self.encoder.report_truncation(prompts)
        return prompts

    def _sample(self, prompts: Sequence[Prompt], length: int) -> list[Sample]:
        ids, noise = [prompt.ids for prompt in prompts], self.dice.throw(len(prompts), length)
        temperature = self._watching_temperature or self.args.temperature
        return sample(self.backend, self.policy, ids, noise, length, temperature, self.stop_ids)

    def _has_stopped(self, response: list[int]) -> bool:
        return response[-1] in self.stop_ids if self.stop_ids else self.encoder.tokenizer.eos_token_id in response

    def _episode(self, prompt: Prompt, response: list[int], mask: Any, what: str) -> Episode:
        logprobs = self._sampled.get((tuple(prompt.ids), tuple(response)))
        return Episode(prompt, response, self._has_stopped(response), read_mask(mask, len(response), what), logprobs)

    def _from_rollout_func(self, rollout_func: Callable[[list[Any]], Any], prompts: list[Prompt]) -> Episodes:
        # The function may call `generate`, which needs every process. One without prompts borrows another's.
        contents = [prompt.ids if prompt.is_decoded else prompt.content for prompt in prompts]
        borrowed = next(first for first in self.backend.ranks.gather(contents[:1]) if first)
        output = rollout_func(contents or borrowed)
        with self.backend.ranks.together():
            if not isinstance(output, Mapping) or any(key not in output for key in ROLLOUT_KEYS):
                raise ValueError(f"rollout_func must return a dict with {ROLLOUT_KEYS}, but gave {quote(output)}.")
            for key, values in output.items():
                if prompts and (isinstance(values, list) or key.endswith("_ids")) and len(values) != len(prompts):
                    raise ValueError(f"rollout_func gave {len(values)} `{key}` for {len(prompts)} prompts.")
            episodes = [self._outside_episode(prompt, output, row) for row, prompt in enumerate(prompts)]
        return Episodes(episodes, self.args.response_length)

    def _outside_episode(self, prompt: Prompt, output: Mapping[str, Any], row: int) -> Episode:
        def what(key: str) -> str:
            return f"rollout_func's `{key}` for the prompt {quote(prompt.content)}"

        fields = {key: values[row] if isinstance(values, list | Tensor) else values for key, values in output.items()}
        response = token_ids(fields.pop("completion_ids"), self.encoder.vocabulary_size, what("completion_ids"))
        seen = self.encoder.from_ids(fields.pop("prompt_ids"), what("prompt_ids"), response_length=len(response))
        mask, logprobs = fields.pop("env_mask", None), fields.pop("logprobs")
        episode = self._episode(
            replace(seen, content=prompt.content, columns=prompt.columns | fields), response, mask, what("env_mask")
        )
        if logprobs is None:
            if self.args.importance_weight_cap is not None:
                raise ValueError(f"{what('logprobs')} is None, and importance_weight_cap needs them.")
            return episode
        if len(logprobs) != len(response):
            raise ValueError(f"{what('logprobs')} has {len(logprobs)} entries for {len(response)} tokens.")
        actions = episode.actions or [True] * len(response)
        numbers = [
            (torch.nan if x is None else float(x)) if own else 0.0 for x, own in zip(logprobs, actions, strict=True)
        ]
        episode.sampler_logprobs = torch.tensor(numbers)
        if not episode.sampler_logprobs.isfinite().all():
            raise ValueError(f"{what('logprobs')} must be finite at every token that the policy chose.")
        return episode
