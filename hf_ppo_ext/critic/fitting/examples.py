"""What a critic is fitted to: token sequences, with a target at some of their positions."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...data.datasets import each_row
from ...data.messages import plain_chat
from ...data.prompts import PromptEncoder, token_ids
from ...data.tokenization import check_text
from ...sampling.stopping import ResponseEnd
from ...types import Episode, TokenSequence
from ...utils.rows import place_of
from ...utils.text import quote

RESPONSE_COLUMNS, SCORE_COLUMNS = ("completion", "response"), ("score", "reward")


class Example(NamedTuple):
    """One training example for the critic.

    Attributes:
        sequence: Its tokens, with `values_at` where there is a target.
        targets: One for each of those positions.
        origin: An id shared with the episodes that branch from it, so that they stay on one side of the split.
        has_context: Whether its tokens begin with a `critic_context`.
    """

    sequence: TokenSequence
    targets: list[float]
    origin: Hashable
    has_context: bool = False

    @classmethod
    def of(cls, episode: Episode, targets: Tensor, origin: Hashable, skipped: int = 0) -> "Example":
        """Take the target before each token that the policy chose, from `skipped` on, and after the last token.

        A target that is the same at every position, as a score is, is also taken after the last token of each turn.
        """
        mask = episode.mask or [True] * len(episode.response)
        columns = [*(column for column, is_state in enumerate(mask) if is_state and column >= skipped), len(mask)]
        if (targets == targets[0]).all():
            columns = sorted({*columns, *(column + 1 for column in columns[:-1])})
        sequence = episode.prompt.critic_input(episode.response, episode.images).at_columns(values=columns)
        return cls(sequence, targets[columns].tolist(), origin, episode.prompt.critic_ids is not None)


def scored_examples(
    dataset: Any, name: str, encoder: PromptEncoder, end: ResponseEnd, use_context: bool
) -> list[Example]:
    """Read rows of a prompt, a response and its score. The score is the target at every position."""
    examples = []
    for index, row in each_row(dataset):
        what, [prompt] = f"The example in {place_of(index, row, name)}", encoder.encode([(index, row)], name)
        prompt = prompt if use_context else replace(prompt, critic_ids=None)
        response, score = (row[find_column(row, names, what)] for names in (RESPONSE_COLUMNS, SCORE_COLUMNS))
        text = check_text(_response_text(response, what), what)
        if not isinstance(score, Real) or not math.isfinite(score):
            raise ValueError(f"{what} has the score {quote(score)}. Give a finite number, or remove the row.")
        ids = end.finished(encoder.chat_format.encode_response(text), text, prompt.is_chat)
        ids = token_ids(ids, encoder.vocabulary_size, f"The response in {place_of(index, row, name)}")
        length = encoder.positions_needed(len(prompt.for_critic), len(ids))
        if length > (encoder.context_window or length):
            raise ValueError(f"{what} needs {length} positions of the model's {encoder.context_window}. Shorten it.")
        examples.append(Example.of(Episode(prompt, ids), torch.full([len(ids) + 1], float(score)), index))
    return examples


def find_column(row: Mapping[str, Any], names: Sequence[str], what: str) -> str:
    """Return the row's one column that has one of `names`, in any letter case."""
    found = [column for column in row if column.strip().lower() in names]
    if len(found) != 1:
        raise ValueError(
            f"{what} needs one column called {' or '.join(names)}, and has {quote(list(row))}. "
            "Without a reward, each row is a prompt with a scored response."
        )
    return found[0]


def _response_text(response: Any, what: str) -> str:
    if isinstance(response, list) and len(response) == 1 and isinstance(response[0], Mapping):
        [message] = plain_chat([{"role": "assistant", **response[0]}], what)
        response = response if message.keys() & {"tool_calls", "reasoning_content", "thinking"} else message["content"]
    if not isinstance(response, str):
        raise ValueError(f"{what} has the response {quote(response)}. Give a text, or a list of one message of text.")
    return response
