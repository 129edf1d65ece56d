"""Episodes in which the policy and its tools take turns. They need of an engine only `generate`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..config import OnPolicyConfig
from ..distributed.ranks import Ranks
from ..types import Prompt, Transcript
from .chats import template_keywords
from .engine import Completion, Seed
from .prompts import PromptEncoder
from .stopping import StopRules
from .tool_calls import ToolCall, ToolResult
from .tool_template import ToolTemplate
from .toolbox import Equipment, Toolbox

MALFORMED = ToolResult.error("unknown", "The tool call is malformed. Give a tool's name and its arguments.")

Sampler = Callable[[Sequence[Prompt], int, Sequence[Seed]], list[Completion]]


@dataclass
class Dialogue:
    """An episode under way. Its tokens are only ever appended to."""

    prompt: Prompt
    equipment: Equipment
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


@dataclass(frozen=True)
class TurnLoop:
    """Samples a turn, runs its calls, and goes on until no process has an open episode."""

    sample: Sampler
    toolbox: Toolbox
    template: ToolTemplate
    encoder: PromptEncoder
    stops: StopRules
    ranks: Ranks
    args: OnPolicyConfig

    def play(self, dialogues: Sequence[Dialogue]) -> None:
        """Play the episodes to their ends."""
        window = self.encoder.context_window
        while length := int(self.ranks.max(max((self._room(each) for each in dialogues if each.is_open), default=0))):
            # An engine takes one length for all. A row that it would take past the window waits for a shorter one.
            due = [each for each in dialogues if each.is_open and (not window or len(each.context) + length <= window)]
            prompts = [replace(each.prompt, ids=each.context) for each in due]
            seeds = [(*each.seed, each.rounds) if each.rounds else each.seed for each in due]
            turns = self.sample(prompts, length, seeds)
            with self.ranks.together():
                calls = [self._take_turn(each, turn) for each, turn in zip(due, turns, strict=True)]
                outputs = self.toolbox.caller.run([own or [] for own in calls])
                for each, own, results in zip(due, calls, outputs, strict=True):
                    if each.is_open:
                        self._answer(each, [MALFORMED] if own is None else results)

    def _room(self, dialogue: Dialogue) -> int:
        return self.args.response_length - len(dialogue.tokens)

    def _take_turn(self, dialogue: Dialogue, turn: Completion) -> list[ToolCall] | None:
        """Append the policy's turn, and return the calls to run, or None for a malformed one."""
        room, (tools, schemas, _) = self._room(dialogue), dialogue.equipment
        tokens = turn.tokens[:room]
        message = self.template.read(dialogue.context, tokens, schemas)
        text = {"role": "assistant", "content": self.encoder.tokenizer.decode(tokens, skip_special_tokens=True)}
        dialogue.extend(tokens, turn.logprobs[:room].tolist())
        dialogue.messages.append(message or text)
        dialogue.is_open = (
            bool(schemas and (message is None or message.get("tool_calls")))
            and self.stops.has_stopped(tokens, dialogue.prompt.is_chat)
            and dialogue.rounds != self.args.max_tool_calling_iterations
        )
        if not dialogue.is_open:
            return []
        if message is None:
            return None
        functions = (call.get("function", call) for call in message["tool_calls"])
        return [ToolCall(function["name"], function["arguments"], tools) for function in functions]

    def _answer(self, dialogue: Dialogue, results: list[ToolResult]) -> None:
        """Append the results, or end the episode if they would leave the policy no room."""
        dialogue.results += results
        if self.toolbox.pool is not None and any(result.timed_out for result in results):
            self.toolbox.pool.retire(dialogue.equipment.environment)
        keywords = self.encoder.template_keywords | template_keywords(dialogue.prompt.columns, "A prompt")
        tokens = self.template.answer(results, dialogue.tokens[-1], self.stops.ids(True), keywords)
        if len(tokens) >= self._room(dialogue):
            dialogue.is_open, dialogue.overflowed = False, True
            return
        dialogue.extend(tokens)
        dialogue.messages += [result.message for result in results]
        dialogue.rounds += 1
