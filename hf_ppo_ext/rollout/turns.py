"""The loop of turns that tools and gyms share. Sampled ids are only appended to, and never tokenized again."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..data.images import with_pictures
from ..data.messages import Chat, message_text
from ..data.parts import images_in
from ..data.tokenization import MAX_CHARACTERS
from ..sampling.engine import Completion
from ..types import CachedPrefix, Ending, Episode, Image, Prompt, Transcript
from ..utils.seeds import Purpose, Seed
from .request import RolloutRequest
from .sources import EpisodeSource

MAX_CHARACTERS_PER_TOKEN = 512  # an upper bound, to reject a reply that cannot fit without tokenizing it


@dataclass
class Dialogue:
    """An episode under way.

    Attributes:
        number: Its place among the episodes of all processes.
        mask: True at the policy's tokens.
        turn_starts: Where in `tokens` each of the policy's turns begins.
        rewards: The environment's reward for each turn, by the index in `tokens` of the turn's last token.
        errors: The error message that each failed tool call returned to the policy.
        has_stopped: Whether the latest turn ended by itself, and not at a limit.
        ending: Why the episode ended, or None while it goes on. `Transcript` explains this field and the next three.
        cached: The engine's key-value cache of the tokens so far.
        states: For each turn, the policy's hidden state before each token and after the last, if the engine kept them.
        images: The images of the replies.
    """

    prompt: Prompt
    number: int
    seed: Seed
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)
    messages: Chat = field(default_factory=list)
    turn_starts: list[int] = field(default_factory=list)
    rewards: dict[int, float] = field(default_factory=dict)
    calls: int = 0
    errors: list[str] = field(default_factory=list)
    has_stopped: bool = False
    ending: Ending | None = None
    is_interrupted: bool = False
    last_reply: list[int] | None = None
    info: dict[str, float] | None = None
    cached: CachedPrefix | None = None
    states: list[Tensor] = field(default_factory=list)
    images: list[Image] = field(default_factory=list)
    _lead: list[int] | None = None

    @property
    def is_open(self) -> bool:
        return self.ending is None

    @property
    def turns(self) -> int:
        return len(self.turn_starts)

    @property
    def turn(self) -> list[int]:
        """The tokens of the policy's latest turn, until it is answered."""
        return self.tokens[self.turn_starts[-1] :]

    @property
    def lead(self) -> list[int]:
        """The tokens just before the latest turn: the prompt, or the reply to the previous turn."""
        return self.prompt.ids if self._lead is None else self._lead

    def seed_for(self, call: int) -> Seed:
        """Return the seed of the user's code that answers the latest turn."""
        return Purpose.USER_CODE, *self.seed, self.turns, call

    def add_turn(self, turn: Completion, limit: int) -> None:
        tokens = turn.tokens[:limit]
        self.turn_starts.append(len(self.tokens))
        self.tokens += tokens
        self.logprobs += turn.logprobs[:limit].tolist()
        self.mask += [True] * len(tokens)
        self.states += [] if turn.states is None else [turn.states[: len(tokens) + 1]]
        known = len(self.prompt.ids) + len(self.tokens)  # the cache may run past this row's stop, if other rows went on
        self.cached = turn.cached and replace(turn.cached, length=min(turn.cached.length, known))

    def add_reply(self, messages: Chat, tokens: list[int]) -> None:
        self.messages += with_pictures(messages)
        self.images += images_in(messages)
        self.tokens += tokens
        self.logprobs += [0.0] * len(tokens)
        self.mask += [False] * len(tokens)
        self._lead = tokens

    def end(self, ending: Ending, *, is_interrupted: bool) -> None:
        self.ending, self.is_interrupted, self.cached = ending, is_interrupted, None

    def episode_states(self) -> Tensor | None:
        """Return the states as `Episode.states` has them. Of the states after a turn, only the last is kept."""
        return torch.cat([*(turn[:-1] for turn in self.states[:-1]), self.states[-1]]) if self.states else None

    def transcript(self) -> Transcript:
        assert self.ending is not None
        rewards = [self.rewards.get(place, 0.0) for place in range(len(self.tokens))]
        outcome = self.ending, self.is_interrupted, self.last_reply, self.info
        return Transcript(self.messages, self.turns, self.calls, self.errors, rewards, *outcome)


class TurnSource(EpisodeSource, ABC):
    """Alternates policy turns and replies until the episodes of all processes have ended."""

    can_branch = False

    @abstractmethod
    def _begin(self, request: RolloutRequest) -> list[Prompt]:
        """Start an episode for each row, and return their prompts."""

    @abstractmethod
    def _replies(self, request: RolloutRequest, dialogues: Sequence[Dialogue]) -> list[Chat]:
        """Add each dialogue's latest turn to its `messages` and act on it. Return a reply for each, or end it.

        The image parts of a reply hold what `ImageReader` has read.
        """

    @abstractmethod
    def _reply_tokens(self, request: RolloutRequest, dialogue: Dialogue, reply: Chat) -> list[int]:
        """Return the tokens from the end of the latest turn to the start of the next."""

    def _episodes(self, request: RolloutRequest) -> list[Episode]:
        sampler = self.sampler
        with sampler.ranks.together():
            prompts = self._begin(request)
        seeds = request.seeds.take(len(prompts))
        dialogues = [Dialogue(each, request.seeds.number(row), seeds[row]) for row, each in enumerate(prompts)]
        most = int(sampler.ranks.max(len(dialogues)))
        size = sampler.engine.cached_rows or most or 1  # limits memory: each open episode holds a cache
        for first in range(0, most, size):
            self._play(request, dialogues[first : first + size])
        episodes = []
        for each in dialogues:
            parts: dict[str, Any] = {
                "mask": each.mask,
                "transcript": each.transcript(),
                "states": each.episode_states(),
                "images": each.images,
            }
            episodes.append(sampler.episode(request, each.prompt, each.tokens, torch.tensor(each.logprobs), **parts))
        return episodes

    def _play(self, request: RolloutRequest, dialogues: Sequence[Dialogue]) -> None:
        ranks, window = self.sampler.ranks, request.encoder.context_window
        while length := int(ranks.max(max((_limit(request, each) for each in dialogues if each.is_open), default=0))):
            # All rows share one `max_tokens`. A row that could overrun the context window waits for a lower limit.
            due = [
                d
                for d in dialogues
                if d.is_open and (not window or len(d.prompt.ids) + len(d.tokens) + length <= window)
            ]
            self._sample_turns(request, due, length)
            with ranks.together():
                for dialogue, reply in zip(due, self._replies(request, due), strict=True):
                    if dialogue.is_open:
                        self._answer(request, dialogue, reply)

    def _sample_turns(self, request: RolloutRequest, dialogues: Sequence[Dialogue], length: int) -> None:
        inputs = [each.prompt.model_input(each.tokens, each.images)._replace(cached=each.cached) for each in dialogues]
        seeds = [(*each.seed, each.turns) if each.turns else each.seed for each in dialogues]
        are_chats = [each.prompt.is_chat for each in dialogues]
        turns = self.sampler.generate(request, inputs, are_chats, seeds, length, keeps_cache=True)
        for dialogue, turn, is_chat in zip(dialogues, turns, are_chats, strict=True):
            dialogue.add_turn(turn, _limit(request, dialogue))
            dialogue.has_stopped = request.stops.has_stopped(dialogue.turn, is_chat)

    def _answer(self, request: RolloutRequest, dialogue: Dialogue, reply: Chat) -> None:
        """Append the reply, or end the episode if it would leave the policy no room."""
        room, characters = _room(request, dialogue), sum(len(message_text(message)) for message in reply)
        if characters < min(room * MAX_CHARACTERS_PER_TOKEN, MAX_CHARACTERS // 8):  # escaping can lengthen the text
            tokens = self._reply_tokens(request, dialogue, reply)
            if len(tokens) < room:
                return dialogue.add_reply(reply, tokens)
        dialogue.end("response_length", is_interrupted=True)


def _room(request: RolloutRequest, dialogue: Dialogue) -> int:
    return request.args.response_length - len(dialogue.tokens)


def _limit(request: RolloutRequest, dialogue: Dialogue) -> int:
    """Return the most tokens that the next turn may have."""
    room = _room(request, dialogue)
    return min(room, request.args.max_turn_length or room)
