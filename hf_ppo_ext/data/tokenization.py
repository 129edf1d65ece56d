"""Between text and token ids, for the policy's tokenizer and for a reward model's."""

from collections.abc import Sequence
from functools import partial

from transformers import PreTrainedTokenizerBase

from ..utils.text import quote

# The longest text that is accepted. It has over a million tokens, and a tokenizer needs 100 bytes of memory for each.
MAX_CHARACTERS = 5_000_000
DECODING_WINDOW = 8  # `token_texts` decodes about this many tokens at a time, so that its time is linear


def check_text(text: str, what: str) -> str:
    """Return `text`, or raise if a tokenizer cannot read it. `what` describes the text in error messages."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{what} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Shorten it.")
    if (whole := valid_unicode(text)) != text:
        raise ValueError(f"{what} has half of a surrogate pair, shown as ? in {quote(whole)}. Remove or complete it.")
    return text


def valid_unicode(text: str) -> str:
    """Replace each lone surrogate, which no tokenizer or file takes, by a question mark."""
    return text.encode(errors="replace").decode()


def any_token(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return a text that the tokenizer can read, even if it knows only a few words."""
    return [*tokenizer.all_special_tokens, "a"][0]


def added_tokens(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """Return the ids that the tokenizer puts before a text, and those that it puts after it."""
    probe = tokenizer(any_token(tokenizer), return_special_tokens_mask=True)
    ids, own = probe["input_ids"], [at for at, added in enumerate(probe["special_tokens_mask"]) if not added]
    return (ids[: own[0]], ids[own[-1] + 1 :]) if own else ([], [])


def tokenize(tokenizer: PreTrainedTokenizerBase, text: str, *, is_rendered: bool = False) -> list[int]:
    """Tokenize a text. Special tokens are added unless a chat template rendered the text, or it starts with BOS."""
    is_rendered = is_rendered or bool(tokenizer.bos_token and text.startswith(tokenizer.bos_token))
    return tokenizer(text, add_special_tokens=not is_rendered, verbose=False)["input_ids"]


def tokenize_inner(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """Tokenize a text that follows other tokens, without the space that some tokenizers put before a text."""
    lead, ids = (tokenize(tokenizer, each, is_rendered=True) for each in ("\n", f"\n{text}"))
    return ids[len(lead) :] if ids[: len(lead)] == lead else tokenize(tokenizer, text, is_rendered=True)


def truncate(tokenizer: PreTrainedTokenizerBase, ids: list[int], limit: int | None) -> list[int]:
    """Drop the first tokens of `ids` until `limit` remain, but keep any BOS that the tokenizer puts before a text."""
    if limit is None or len(ids) <= limit:
        return ids
    opening = added_tokens(tokenizer)[0] or [tokenizer.bos_token_id]
    kept = len(opening) if ids[: len(opening)] == opening and len(opening) < limit else 0
    return ids[:kept] + ids[kept - limit :]


def token_texts(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> list[str]:
    """Return what each token adds to the text. Decoding one by one would lose spaces and split characters."""
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    pieces, start, boundary, shown = [], 0, 0, 0
    for end in range(1, len(ids) + 1):
        text = decode(ids[start:end])
        whole = text if end == len(ids) else text.rstrip("\N{REPLACEMENT CHARACTER}")
        pieces.append(whole[shown:])
        shown = max(shown, len(whole))
        if whole == text and pieces[-1]:  # the window may later start here, since no character is cut
            if end - start >= DECODING_WINDOW:
                start, shown = boundary, len(decode(ids[boundary:end]))
            boundary = end
    return pieces


def extend_text(tokenizer: PreTrainedTokenizerBase, text: str, ids: Sequence[int], response: Sequence[int]) -> str:
    """Decode a response, and append it to `text`, which is the text that the prompt's `ids` end with.

    The response is decoded together with `ids`, since alone it could lose its leading space.
    """
    before, whole, alone = (
        tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        for tokens in (list(ids), [*ids, *response], list(response))
    )
    if not text or not whole.startswith(before):
        return text + alone
    added = whole[len(before) :]
    was_trimmed = added[:1].isspace() and not before[-1:].isspace()  # templates strip a prefill's last space
    return (text.rstrip() if was_trimmed else text) + added
