"""Episodes in which the policy and its tools take turns. They need of an engine only `generate`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ...sampling.engine import Completion
from ...types import Episode, Prompt, Rollout, Transcript
from ...utils.seeds import Seed
from ..request import RolloutRequest
from ..sampler import Sampler
from ..sources import EpisodeSource
from .calls import ToolCall, ToolCaller, ToolResult
from .template import ToolTemplate
from .toolbox import EpisodeTools, Toolbox

MALFORMED = ToolResult.error("unknown", "The tool call is malformed. Give a tool's name and its arguments.")


@dataclass
class Dialogue:
    """An episode under way. Its tokens are only ever appended to."""

    prompt: Prompt
    tools: EpisodeTools
    seed: Seed
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)
    messages: list[dict[str, Any]] = field(default_factory=list)
    results: list[ToolResult] = field(default_factory=list)
    rounds: int = 0  # of tool calls that were answered
    is_open: bool = True
    overflowed: bool = False

    @property
    def context(self) -> list[int]:
        return self.prompt.ids + self.tokens

    def extend(self, tokens: list[int], logprobs: list[float] | None = None) -> None:
        """Append tokens: the policy's if they come with log-probabilities."""
        self.tokens += tokens
        self.logprobs += [0.0] * len(tokens) if logprobs is None else logprobs
        self.mask += [logprobs is not None] * len(tokens)

    def completion(self) -> Completion:
        return Completion(self.tokens, torch.tensor(self.logprobs))

    def transcript(self) -> Transcript:
        return Transcript(self.messages, len(self.results), sum(r.failed for r in self.results), self.overflowed)


class ToolSource(EpisodeSource):
    """Samples a turn, runs its calls, and goes on until no process has an open episode."""

    can_branch = False

    def __init__(self, sampler: Sampler, toolbox: Toolbox) -> None:
        super().__init__(sampler)
        self.toolbox = toolbox

    def release(self, rollout: Rollout) -> None:
        if self.toolbox.pool is not None:
            self.toolbox.pool.release([each.prompt.columns["environments"] for each in rollout.episodes])

    def _episodes(self, request: RolloutRequest) -> list[Episode]:
        with self.sampler.ranks.together():
            rows, tools = self.toolbox.begin(request.rows, request.dataset)
            prompts = request.encoder.encode(rows, request.dataset)
        if self.toolbox.template is None:  # an environment with no tools
            return self._respond(request, prompts)
        dialogues = [Dialogue(*parts) for parts in zip(prompts, tools, request.seeds.take(len(prompts)), strict=True)]
        self._play(request, self.toolbox.template, dialogues)
        episode = partial(self.sampler.episode, request)
        return [episode(d.prompt, *d.completion(), mask=d.mask, transcript=d.transcript()) for d in dialogues]

    def _play(self, request: RolloutRequest, template: ToolTemplate, dialogues: Sequence[Dialogue]) -> None:
        settings, ranks, window = request.settings, self.sampler.ranks, request.encoder.context_window
        caller = ToolCaller(self.toolbox.loop, settings.tool_timeout or None, settings.tools_in_threads)
        while length := int(ranks.max(max((_room(request, each) for each in dialogues if each.is_open), default=0))):
            # An engine takes one length for all. A row that it would take past the window waits for a shorter one.
            due = [each for each in dialogues if each.is_open and (not window or len(each.context) + length <= window)]
            seeds = [(*each.seed, each.rounds) if each.rounds else each.seed for each in due]
            turns = self.sampler.sample(request, [d.prompt for d in due], seeds, length, [d.tokens for d in due])
            with ranks.together():
                calls = [_take_turn(request, template, each, turn) for each, turn in zip(due, turns, strict=True)]
                for each, own, results in zip(due, calls, caller.run([own or [] for own in calls]), strict=True):
                    if self.toolbox.pool is not None and any(result.timed_out for result in results):
                        self.toolbox.pool.retire(each.tools.environment)
                    if each.is_open:
                        _answer(request, template, each, [MALFORMED] if own is None else results)


def _room(request: RolloutRequest, dialogue: Dialogue) -> int:
    return request.settings.response_length - len(dialogue.tokens)


def _take_turn(
    request: RolloutRequest, template: ToolTemplate, dialogue: Dialogue, turn: Completion
) -> list[ToolCall] | None:
    """Append the policy's turn, and return the calls to run, or None for a malformed one."""
    room, (tools, schemas, _) = _room(request, dialogue), dialogue.tools
    tokens = turn.tokens[:room]
    message = template.read(dialogue.context, tokens, schemas)
    text = {"role": "assistant", "content": request.encoder.tokenizer.decode(tokens, skip_special_tokens=True)}
    dialogue.extend(tokens, turn.logprobs[:room].tolist())
    dialogue.messages.append(message or text)
    dialogue.is_open = (
        bool(schemas and (message is None or message.get("tool_calls")))
        and request.stops.has_stopped(tokens, dialogue.prompt.is_chat)
        and dialogue.rounds != request.settings.max_tool_calling_iterations
    )
    if not dialogue.is_open or message is None:
        return None if dialogue.is_open else []
    functions = (call.get("function", call) for call in message["tool_calls"])
    return [ToolCall(function["name"], function["arguments"], tools) for function in functions]


def _answer(request: RolloutRequest, template: ToolTemplate, dialogue: Dialogue, results: list[ToolResult]) -> None:
    """Append the results, or end the episode if they would leave the policy no room."""
    dialogue.results += results
    encode = partial(request.encoder.chat_format.encode, row=dialogue.prompt.columns, what="A prompt")
    tokens = template.answer(results, dialogue.tokens[-1], request.stops.ids(True), encode)
    if len(tokens) >= _room(request, dialogue):
        dialogue.is_open, dialogue.overflowed = False, True
        return
    dialogue.extend(tokens)
    dialogue.messages += [result.message for result in results]
    dialogue.rounds += 1
