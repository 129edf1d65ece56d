"""Where a response ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..config import PPOConfig
from ..data.prompts import token_ids
from ..data.tokenization import any_token
from ..modeling.adapter import adapter_for
from ..modeling.parts import Model
from ..utils.user_code import as_list

MAX_CHARACTER_BYTES = 4


def _generation_setting(policy: Model, name: str) -> list[Any]:
    return as_list(getattr(getattr(policy, "generation_config", None), name, None))


def eos_ids(tokenizer: PreTrainedTokenizerBase, policy: Model) -> frozenset[int]:
    """Return the tokenizer's EOS and those of the policy's generation config."""
    return frozenset(as_list(tokenizer.eos_token_id) + _generation_setting(policy, "eos_token_id"))


def turn_closers(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the special token with which the chat template closes the assistant's turn, if there is one."""
    chat = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Last words"}]
    try:
        _, found, closing = tokenizer.apply_chat_template(chat, tokenize=False).rpartition(chat[-1]["content"])
    except Exception:  # there is no template, or it demands another kind of chat
        return []
    added = tokenizer.added_tokens_decoder.items() if found else ()
    return [index for index, token in added if token.special and closing.lstrip().startswith(token.content)]


def end_of_turn_ids(tokenizer: PreTrainedTokenizerBase, policy: Model) -> frozenset[int]:
    """Return every EOS, and the token that closes the assistant's turn."""
    return eos_ids(tokenizer, policy) | {*turn_closers(tokenizer)}


@dataclass(frozen=True)
class ResponseEnd:
    """How a policy's responses end, so that the stop token can be restored to a response that is given as text.

    Attributes:
        text_ids: The stop tokens after a plain prompt, with the usual one first.
        chat_ids: The stop tokens after a chat, with the usual one first.
        strings: The stop strings.
        max_tokens: The length at which a response, or a gym's turn, was cut off.
        is_turn: Whether a response is one turn in a gym.
    """

    text_ids: Sequence[int]
    chat_ids: Sequence[int]
    strings: Sequence[str] = ()
    max_tokens: int | None = None
    is_turn: bool = False

    @classmethod
    def usual(cls, tokenizer: PreTrainedTokenizerBase) -> "ResponseEnd":
        """Return the default: stop at the tokenizer's EOS, and in a chat also at its end-of-turn token."""
        eos = as_list(tokenizer.eos_token_id)
        return cls(eos, list(dict.fromkeys(turn_closers(tokenizer) + eos)))

    def finished(self, ids: list[int], text: str, is_chat: bool) -> list[int]:
        """Add to the `ids` of a response the stop token that decoding left out of its `text`."""
        stops = self.chat_ids if is_chat else self.text_ids
        has_ended = (ids and ids[-1] in stops) or any(string in text for string in self.strings)
        return ids if has_ended or len(ids) == self.max_tokens else [*ids, *stops[:1]]

    def ppo_has_value_after(self, length: int) -> bool:
        """Tell whether PPO trains the critic after the last token of a whole response of `length` tokens.

        It does not after a response that was cut off. After a gym's turn it does not either: the turn's reward is
        earned with its last token, and an observation follows.
        """
        return not self.is_turn and length != self.max_tokens


@dataclass(frozen=True)
class StopStrings:
    """Texts that end a response, at the token that completes one of them."""

    strings: tuple[str, ...]
    tokenizer: PreTrainedTokenizerBase

    @cached_property
    def reach(self) -> int:
        """How many of the last tokens `end` reads."""
        return max(len(string.encode()) for string in self.strings) + MAX_CHARACTER_BYTES

    @cached_property
    def _lead(self) -> tuple[list[int], int]:
        """Ids to put before a response so that decoding keeps its leading space, and the length of their text."""
        ids = self.tokenizer.encode(any_token(self.tokenizer), add_special_tokens=False)
        return ids, len(self.tokenizer.decode(ids))

    def end(self, tokens: Sequence[int]) -> bool:
        """Tell whether the last tokens of a response hold one of the strings."""
        (lead, length), tail = self._lead, list(tokens[-self.reach :])
        # A tail that starts in the middle of a character decodes wrongly, so skip tokens until it decodes cleanly.
        for start in range(MAX_CHARACTER_BYTES):
            text = self.tokenizer.decode(lead + tail[start:], clean_up_tokenization_spaces=False)[length:]
            if not text.startswith("\N{REPLACEMENT CHARACTER}") or any(string in text for string in self.strings):
                break
        return any(string in text for string in self.strings)


class StopRules:
    """The stop tokens and stop strings of a run, from its settings, its tokenizer and its policy.

    Args:
        has_only_reward_model: Whether the run's one reward source is a `reward_model`, as in TRL. Only then do
            responses to plain text run on past EOS by default.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, policy: Model, args: PPOConfig, has_only_reward_model: bool = True
    ) -> None:
        self.response_length, self.eos = args.response_length, tokenizer.eos_token_id
        chosen = as_list(args.stop_token_id)
        if chosen:
            chosen = token_ids(chosen, adapter_for(policy).vocabulary_size, "The stop token")
        self._text_ids = self._chat_ids = frozenset(chosen)
        strings = args.stop_strings
        # An encoder-decoder has nothing to say after EOS.
        if args.stop_token == "eos" or (args.stop_token is None and adapter_for(policy).has_encoder):
            self._text_ids |= eos_ids(tokenizer, policy)
            if not self._text_ids:
                raise ValueError("stop_token='eos', but the tokenizer has no EOS token. Set stop_token_id instead.")
        elif args.stop_token is None and not (has_only_reward_model or chosen):
            self._text_ids = eos_ids(tokenizer, policy)
        elif args.stop_token is None and tokenizer.pad_token_id == self.eos:
            self._text_ids |= {*as_list(self.eos)}  # TRL took EOS for the start of padding
        if args.stop_token != "none":
            self._chat_ids |= end_of_turn_ids(tokenizer, policy)
            strings = _generation_setting(policy, "stop_strings") if strings is None else strings
        self.strings = StopStrings(tuple(strings), tokenizer) if strings else None

    def ids(self, is_chat: bool) -> frozenset[int]:
        """Return the tokens that end the response to a chat, or to any other prompt."""
        return self._chat_ids if is_chat else self._text_ids

    def response_end(self, tokenizer: PreTrainedTokenizerBase) -> ResponseEnd:
        """Return these rules in the form that is saved with a critic."""
        usual = ResponseEnd.usual(tokenizer)
        text_ids, chat_ids = (
            [*(token for token in first if token in ids), *sorted(ids.difference(first))]
            for ids, first in ((self._text_ids, usual.text_ids), (self._chat_ids, usual.chat_ids))
        )
        return ResponseEnd(text_ids, chat_ids, self.strings.strings if self.strings else (), self.response_length)

    def has_stopped(self, response: list[int], is_chat: bool) -> bool:
        """Tell whether a response ended by itself, and not at the length limit."""
        # A user's own sampler may have stopped at EOS even though this run has no stop token.
        is_early_eos = response[-1] == self.eos and len(response) < self.response_length
        return (is_early_eos and not self.ids(is_chat)) or self.ends_sampling(response, is_chat)

    def ends_sampling(self, response: list[int], is_chat: bool) -> bool:
        """Tell whether the last token of a response is a stop token, or completes a stop string."""
        return response[-1] in self.ids(is_chat) or (self.strings is not None and self.strings.end(response))

    def misses_eos(self, response: list[int], is_chat: bool) -> bool:
        """Tell whether `missing_eos_penalty` applies. Without stop tokens, an EOS anywhere avoids it, as in TRL."""
        return not self.has_stopped(response, is_chat) and bool(self.ids(is_chat) or self.eos not in response)
