"""Episodes that the user's code puts together: for `step`, or in a `rollout_func`."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..data.images import check_placeholders
from ..data.prompts import one_mask_each, read_mask, token_ids
from ..sampling.engine import Completion
from ..types import Episode, Prompt, Rollout
from ..utils.deadlines import watched
from ..utils.overrides import overriding
from ..utils.text import quote
from ..utils.user_code import private_copy
from .request import RolloutRequest
from .sampler import Sampler
from .sources import EpisodeSource

ROLLOUT_KEYS = ("prompt_ids", "completion_ids", "logprobs")


@dataclass
class UserSampling:
    """The calls of `trainer.generate` that belong to one rollout.

    Attributes:
        serves_chats: Whether queries are the ids of chats, so that their responses stop at the end of the turn.
        samples: What the engine gave for each query and response, so that the update need not compute that again.
    """

    sampler: Sampler
    request: RolloutRequest
    serves_chats: bool = False
    calls: int = 0
    samples: dict[Hashable, Completion] = field(default_factory=dict)

    def generate(self, queries: Sequence[Any], max_tokens: int, filters: Mapping[str, Any]) -> list[list[int]]:
        """Sample up to `max_tokens` after each query. `filters` replace the config's."""
        with self.sampler.ranks.together():
            prompts = self._read_queries(queries, [max_tokens] * len(queries))
        self.calls += 1
        request = replace(self.request, filters=filters)
        if self.serves_chats:  # a prompt whose content is a list counts as a chat
            prompts = [replace(prompt, content=[]) for prompt in prompts]
        samples = self.sampler.sample(request, prompts, request.seeds.take(len(prompts), self.calls), max_tokens)
        for prompt, sample in zip(prompts, samples, strict=True):
            self.samples[prompt.model_input(sample.tokens).key] = sample
        return [sample.tokens for sample in samples]

    def episode(self, prompt: Prompt, response: list[int], mask: Any, what: str) -> Episode:
        """Make an episode of a response that the user hands in. `what` is the mask's name in errors."""
        check_placeholders(response, self.request.encoder.chat_format.images.banned, (), "A response")
        sample, mask = self.samples.get(prompt.model_input(response).key), read_mask(mask, len(response), what)
        logprobs, states = (sample.logprobs, sample.states) if sample else (None, None)
        if states is not None and mask is not None:
            states = states[torch.tensor([*mask, True])]
        return self.sampler.episode(self.request, prompt, response, logprobs, mask=mask, states=states)

    def rollout(self, queries: Sequence[Any], responses: Sequence[Any], masks: Sequence[Any] | None) -> Rollout:
        """Check the arguments of `step`, and make them a rollout."""
        masks, encoder = one_mask_each(queries, responses, masks), self.request.encoder
        tokens = [token_ids(ids, encoder.vocabulary_size, f"responses[{i}]") for i, ids in enumerate(responses)]
        rows = zip(self._read_queries(queries, [len(ids) for ids in tokens]), tokens, masks, strict=True)
        episodes = [self.episode(*row, f"response_masks[{index}]") for index, row in enumerate(rows)]
        pad, eos = encoder.tokenizer.pad_token_id, encoder.tokenizer.eos_token_id
        for index, episode in enumerate(episodes):
            is_ours_or_masked = episode.logprobs is not None or (episode.mask and not episode.mask[-1])
            if episode.response[-2:] in ([pad, pad], [eos, pad]) and not is_ours_or_masked:
                raise ValueError(f"responses[{index}] ends in padding. Cut each response after its stop token.")
        return Rollout.of(episodes, self.request.args.response_length)

    def _read_queries(self, queries: Sequence[Any], response_lengths: list[int]) -> list[Prompt]:
        encoder, rows = self.request.encoder, enumerate(zip(queries, response_lengths, strict=True))
        prompts = [encoder.from_ids(ids, f"queries[{index}]", response_length=length) for index, (ids, length) in rows]
        encoder.report_truncation(prompts)
        return prompts


class FunctionSource(EpisodeSource):
    """Collects episodes by calling the user's `rollout_func`.

    Attributes:
        sampling: Handles the function's calls of `trainer.generate` while it runs, and is None otherwise.
    """

    can_branch = False

    def __init__(self, sampler: Sampler, function: Callable[[list[Any]], Any]) -> None:
        super().__init__(sampler)
        self.function = function
        self.sampling: UserSampling | None = None

    def _episodes(self, request: RolloutRequest) -> list[Episode]:
        ranks, prompts = self.sampler.ranks, self._prompts(request)
        contents = [prompt.ids if prompt.is_decoded else prompt.content for prompt in prompts]
        # The function may call `generate`, which needs every process. A process without prompts borrows some.
        borrowed = next(first for first in ranks.gather(contents[:1]) if first)
        sampling = UserSampling(self.sampler, request, all(ranks.gather(all(prompt.is_chat for prompt in prompts))))
        with ranks.together(), watched(lambda: "rollout_func"), overriding() as override:
            override(self, "sampling", sampling)
            try:
                output = self.function(private_copy(contents or borrowed))
            except SystemExit as error:
                raise RuntimeError(f"rollout_func raised {error!r}.") from error
            if not isinstance(output, Mapping) or any(key not in output for key in ROLLOUT_KEYS):
                raise ValueError(f"rollout_func must return a dict with {ROLLOUT_KEYS}, but gave {quote(output)}.")
            for key, values in output.items():
                if prompts and (_is_per_prompt(values) or key.endswith("_ids")) and len(values) != len(prompts):
                    raise ValueError(f"rollout_func gave {len(values)} `{key}` for {len(prompts)} prompts.")
            return [_read_episode(sampling, prompt, output, row) for row, prompt in enumerate(prompts)]


def _is_per_prompt(values: Any) -> bool:
    return isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0


def _read_episode(sampling: UserSampling, prompt: Prompt, output: Mapping[str, Any], row: int) -> Episode:
    """Check one row of a `rollout_func`'s output, and make it an episode."""

    def what(key: str) -> str:
        return f"rollout_func's `{key}` for the prompt {quote(prompt.content)}"

    encoder = sampling.request.encoder
    fields = {key: values[row] if _is_per_prompt(values) else values for key, values in output.items()}
    response = token_ids(fields.pop("completion_ids"), encoder.vocabulary_size, what("completion_ids"))
    seen = encoder.from_ids(fields.pop("prompt_ids"), what("prompt_ids"), response_length=len(response))
    mask, logprobs, width = (
        fields.pop("env_mask", None),
        fields.pop("logprobs"),
        max(seen.padded_length, prompt.padded_length),
    )
    seen = replace(seen, content=prompt.content, columns={**prompt.columns, **fields}, padded_length=width)
    seen = encoder.add_context(seen, f"The prompt {quote(prompt.content)}", len(response))
    episode = sampling.episode(seen, response, mask, what("env_mask"))
    if logprobs is None:
        if sampling.request.args.importance_weight_cap is not None:
            raise ValueError(f"{what('logprobs')} is None, and importance_weight_cap needs them.")
        return episode
    if len(logprobs) != len(response):
        raise ValueError(f"{what('logprobs')} has {len(logprobs)} entries for {len(response)} tokens.")
    actions = episode.mask or [True] * len(response)
    numbers = [(torch.nan if x is None else float(x)) if own else 0.0 for x, own in zip(logprobs, actions, strict=True)]
    if not all(map(math.isfinite, numbers)):
        raise ValueError(f"{what('logprobs')} must be finite at every token that the policy chose.")
    return replace(episode, sampler_logprobs=torch.tensor(numbers))
