"""Guided generation: sample several chunks, keep the one that the critic values most, and repeat."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from ..forward.cpu import blocked_products
from ..forward.logits import fp32_logits
from ..forward.modes import ppo_mode
from ..modeling.parts import Model, base_of
from ..sampling.decoding import draw
from ..sampling.states import DecodingState
from ..sampling.stopping import StopStrings
from ..sampling.trial import choose_state
from ..types import Prompt
from ..utils.seeds import uniform_noise

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Guidance:
    """The settings of `Critic.generate`, and its search."""

    max_new_tokens: int
    num_candidates: int
    chunk_tokens: int
    temperature: float
    seed: int
    stop_ids: Sequence[frozenset[int]]  # of each prompt
    stop_strings: StopStrings | None
    has_value_after: Callable[[int], bool]  # whether the critic was trained after a whole response of this length
    banned: int | None  # the placeholder of images

    def generate(self, policy: Model, critic: Model, prompts: Sequence[Prompt], batch_size: int) -> list[list[int]]:
        """Return a response to each prompt. A batch has up to `batch_size` candidates, but at least one prompt's."""
        size, longest = (
            max(1, batch_size // self.num_candidates),
            max((len(each.for_critic) for each in prompts), default=0),
        )
        responses: list[list[int]] = []
        with torch.no_grad(), ppo_mode(policy), ppo_mode(critic), fp32_logits(policy), blocked_products(policy):
            kinds = [choose_state(model, longest + self.max_new_tokens) for model in (policy, critic)]
            if any(each.images for each in prompts):  # the positions after an image depend on the family
                kinds = [DecodingState] * 2
            for model in (model for model, kind in zip((policy, critic), kinds, strict=True) if kind is DecodingState):
                logger.warning("%s runs without a cache here, which is slow.", type(base_of(model)).__name__)
            for first in range(0, len(prompts), size):
                batch = prompts[first : first + size]
                writer = kinds[0](policy, [each.model_input() for each in batch])
                judge = kinds[1](critic, [each.critic_input() for each in batch])
                responses += self._search(writer, judge, first, len(batch))
        return responses

    def _search(self, policy: DecodingState, critic: DecodingState, first: int, prompts: int) -> list[list[int]]:
        responses: list[list[int]] = [[] for _ in range(prompts)]
        rows, count = {prompt: prompt for prompt in range(prompts)}, self.num_candidates  # of unfinished responses
        for number, written in enumerate(range(0, self.max_new_tokens, self.chunk_tokens), start=1):
            copies = [row for row in rows.values() for _ in range(count)]
            for state in (policy, critic):
                state.select(copies, torch.tensor(copies))
            length = min(self.chunk_tokens, self.max_new_tokens - written)
            seeds = [(self.seed, number, (first + prompt) * count + each) for prompt in rows for each in range(count)]
            stops = [partial(self._stops, first + prompt, responses[prompt]) for prompt in rows for _ in range(count)]
            noise = torch.stack([uniform_noise(seed, length) for seed in seeds])
            chunks, values = self._sample(policy, critic, noise, stops, written)
            for place, prompt in enumerate(list(rows)):
                rows[prompt] = best = max(range(place * count, (place + 1) * count), key=values.__getitem__)
                if stops[best](chunks[best]):
                    del rows[prompt]
                responses[prompt] += chunks[best]
            if not rows:
                break
        return responses

    def _stops(self, prompt: int, response: list[int], chunk: list[int]) -> bool:
        return chunk[-1] in self.stop_ids[prompt] or bool(self.stop_strings and self.stop_strings.end(response + chunk))

    def _sample(
        self,
        policy: DecodingState,
        critic: DecodingState,
        noise: torch.Tensor,
        stops: Sequence[Callable[[list[int]], bool]],
        written: int,
    ) -> tuple[list[list[int]], list[float]]:
        """Add a chunk to each row of `written` tokens. Returns the chunks up to any stop, and the value of each."""
        chunks: list[list[int]] = [[] for _ in noise]
        values, running = [0.0] * len(noise), set(range(len(noise)))
        for step, token_noise in enumerate(noise.unbind(dim=1), start=1):
            logits = policy.output()
            drawn, logprobs = draw(logits, self.temperature, token_noise.to(logits.device), banned=self.banned)
            if not logprobs.isfinite().all():
                raise FloatingPointError("The policy's logits are not finite. Load it in bf16 or fp32.")
            tokens = drawn.tolist()
            before = None if self.has_value_after(written + step) else critic.output()[:, 0].tolist()
            policy.append(drawn)
            critic.append(drawn)
            for row in running:
                chunks[row].append(tokens[row])
            if ending := {row for row in running if stops[row](chunks[row]) or step == noise.shape[1]}:
                latest, running = critic.output()[:, 0].tolist(), running - ending
                for row in ending:
                    is_whole = stops[row](chunks[row]) or written + step == self.max_new_tokens
                    values[row] = before[row] if before and is_whole else latest[row]
        return chunks, values
