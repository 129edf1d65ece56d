"""An episode as a JSON record, and which episodes to keep. docs/formats.md lists the fields.

A field has the same type in every record, so that `datasets` can read all files of a run as one table. That is why
tool calls and users' columns, whose shapes vary, are stored as JSON text.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..algorithm.advantages import at_last_token, discounted_returns, move_to_unmasked
from ..data.messages import functions_of, message_text, reasoning_of
from ..data.parts import images_in
from ..data.tokenization import token_texts
from ..types import Episode, Rollout, RolloutEvaluation, Scores
from ..utils.pictures import thumbnail
from ..utils.secrets import REDACTED, redact
from .completions import Record
from .tables import as_json_value

DIGITS = 4  # significant digits of the numbers at each token
CONTEXT_TOKENS = 8  # a response is decoded after this much of its prompt, since alone it could lose its leading space


class Candidate(NamedTuple):
    """An episode that may be kept.

    Attributes:
        draw: A random number. The fair sample consists of the episodes with the lowest draws.
        episode: The episode's row in its rollout, or its record.
    """

    score: float | None
    draw: float
    episode: Any


def choose(candidates: Sequence[Candidate], limit: int) -> list[tuple[str, Candidate]]:
    """Return at most `limit` candidates, each with the reason that it is kept: "best", "worst" or "sample".

    Choosing from each batch or process first, and then from what they chose, is the same as choosing from all.
    """
    by_draw = sorted(candidates, key=lambda each: each.draw)
    # Among equal scores the highest draw is the extreme. Taking the lowest would rob the sample of its rare scores.
    scored = [each for each in reversed(by_draw) if each.score is not None]
    best, worst = (pick(scored, key=lambda each: each.score or 0.0, default=None) for pick in (max, min))
    chosen = [("sample", each) for each in by_draw if each is not best and each is not worst]
    if best is not None and worst is not None:
        chosen[:0] = [("sample", best)] if best is worst else [("best", best), ("worst", worst)]
    return chosen[:limit]


@dataclass(frozen=True)
class JudgedRollout:
    """A rollout with all the numbers that its records hold.

    Attributes:
        returns: `[episodes, tokens]`, the discounted rewards that really followed each position.
    """

    rollout: Rollout
    scores: Scores
    old: RolloutEvaluation
    advantages: Tensor
    returns: Tensor

    @classmethod
    def held_out(cls, rollout: Rollout, scores: Scores, old: RolloutEvaluation, rewards: Tensor, gamma: float) -> Self:
        """Judge an evaluation's rollout. Nothing trains on it, so its advantages are simply returns less values."""
        beyond = at_last_token(gamma * old.last_values, rollout.policy_mask)  # as in training, for a truncated episode
        returns = discounted_returns(rewards + beyond, rollout.value_mask, gamma)
        return cls(rollout, scores, old, returns - old.values, returns)

    def record(self, row: int, tokenizer: PreTrainedTokenizerBase, response_length: int) -> Record:
        """Describe the episode in `row`, with its secrets masked."""
        episode, scores, old = self.rollout.episodes[row], self.scores, self.old
        length, lead = len(episode.response), episode.prompt.ids[-CONTEXT_TOKENS:]
        chosen = self.rollout.policy_mask[row, :length].tolist()
        tokens = token_texts(tokenizer, [*lead, *episode.response])[len(lead) :]
        # The stretches of tokens that the policy chose, and those between them
        spans = [slice(*ends) for ends in pairwise([0, *accumulate(len([*run]) for _, run in groupby(chosen))])]
        rewards = move_to_unmasked(scores.per_token[row, None], self.rollout.policy_mask[row, None])[0].tolist()
        start = int(self.rollout.value_mask[row].int().argmax())
        extra = {name: as_json_value(cells[row]) for name, cells in scores.extra_columns.items() if row < len(cells)}

        def per_token(numbers: Tensor) -> list[float | None]:
            return [x if is_chosen else None for x, is_chosen in zip(_rounded(numbers[row]), chosen, strict=False)]

        texts = {
            "prompt": _prompt_messages(episode),
            "messages": _response_messages(episode, spans, chosen, tokenizer),
            "tokens": tokens,
        }
        return {
            "group": episode.group,
            "score": scores.totals[row].item() if episode.is_scored else None,
            "rewards": {redact(name): totals[row].item() for name, totals in scores.by_source.items()},
            "turn_rewards": [sum(rewards[span]) for span in spans if chosen[span.start]],
            "ending": _ending(episode, response_length),
            "start_value": old.values[row, start].item(),
            "outcome": self.returns[row, start].item(),
            "info": _as_text(episode.transcript and episode.transcript.info),
            "extra": _as_text(extra),
            **_with_thumbnails(_without_secrets(texts, spans), episode),
            "values": per_token(old.values),
            "advantages": per_token(self.advantages),
            "logprobs": per_token(old.logprobs),
            "kl": None if old.ref_logprobs is None else per_token(old.kl),
        }


def _rounded(numbers: Tensor) -> list[float]:
    """Round to `DIGITS` significant digits, which halves the size of a file."""
    exact = numbers.detach().double().nan_to_num().numpy()
    scale = 10 ** np.clip(DIGITS - 1 - np.floor(np.log10(np.abs(exact).clip(1e-30))), 0, 20)
    return (np.round(exact * scale) / scale).tolist()


def _as_text(columns: Mapping[str, Any] | None) -> str:
    return redact(json.dumps(redact(columns), ensure_ascii=False)) if columns else "{}"


def _ending(episode: Episode, response_length: int) -> str:
    if episode.transcript is not None:
        return episode.transcript.ending
    if episode.stopped:
        return "finished"
    return "response_length" if len(episode.response) >= response_length else "truncated"


def _message(message: Mapping[str, Any]) -> dict[str, str]:
    calls = as_json_value(functions_of(message))
    return {
        "role": str(message["role"]),
        "name": str(message.get("name") or ""),
        "content": message_text(message),
        "reasoning": str(reasoning_of(message) or ""),
        "tool_calls": json.dumps(calls, ensure_ascii=False) if calls else "",
    }


def _prompt_messages(episode: Episode) -> list[dict[str, str]]:
    content = episode.prompt.content
    return [*map(_message, content if isinstance(content, list) else [{"role": "text", "content": content}])]


def _response_messages(
    episode: Episode, spans: Sequence[slice], chosen: Sequence[bool], tokenizer: PreTrainedTokenizerBase
) -> list[dict[str, str]]:
    """Return the transcript. Without one, each stretch of the response is a message."""
    if episode.transcript is not None:
        return [*map(_message, episode.transcript.messages)]
    roles = ("assistant" if chosen[span.start] else "environment" for span in spans)
    texts = (tokenizer.decode(episode.response[span], skip_special_tokens=True) for span in spans)
    return [_message({"role": role, "content": text}) for role, text in zip(roles, texts, strict=True)]


def _with_thumbnails(texts: Record, episode: Episode) -> Record:
    """Give each message its `images`, as `data:` URIs with spaces between them. Masking secrets would corrupt those."""
    chats = {"prompt": episode.prompt.content, "messages": episode.transcript and episode.transcript.messages}

    def images(chat: Any, place: int) -> str:
        return " ".join(map(thumbnail, images_in(chat[place : place + 1]))) if isinstance(chat, list) else ""

    return texts | {
        name: [message | {"images": images(chat, place)} for place, message in enumerate(texts[name])]
        for name, chat in chats.items()
    }


def _without_secrets(texts: Record, spans: Sequence[slice]) -> Record:
    """Mask the secrets in an episode's `prompt`, `messages` and `tokens`."""
    stretches = [texts["tokens"][span] for span in spans]
    parts = [part for message in (*texts["prompt"], *texts["messages"]) for part in message.values()]
    everything = "\n".join([*parts, *map("".join, stretches)])
    if redact(everything) == everything:  # one search is much faster than a search in each message
        return texts
    tokens = [token for stretch in stretches for token in _masked_tokens(stretch)]
    return {"prompt": redact(texts["prompt"]), "messages": redact(texts["messages"]), "tokens": tokens}


def _masked_tokens(tokens: Sequence[str]) -> list[str]:
    """Mask the secrets in the text that `tokens` spell. The mask goes to a secret's first token."""
    text = "".join(tokens)
    first, *later = redact(text).split(REDACTED)
    characters, end = [*first, *[""] * (len(text) - len(first))], len(first)
    for number, piece in enumerate(later, 1):  # only what `redact` left is put back, so no secret can get through
        start = len(text) - len(piece) if number == len(later) else max(text.find(piece, end + 1), end + 1)
        characters[end : end + 1] = [REDACTED]
        characters[start : start + len(piece)] = piece
        end = start + len(piece)
    return ["".join(characters[start:end]) for start, end in pairwise([0, *accumulate(map(len, tokens))])]
