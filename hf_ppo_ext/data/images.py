"""From a user's image to the placeholders and the features that the models read."""

import warnings
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.utils._pytree import tree_leaves

from ..modeling.vision import TEXT_ONLY
from ..types import Image, TokenSequence
from ..utils.pictures import Picture, is_picture, open_picture, picture_digest
from ..utils.text import quote
from .messages import Chat
from .parts import Content, as_images, images_in, parts_of, with_images
from .tokenization import tokenize_inner, valid_unicode

# The tower is frozen, so features never go out of date. The latest images are kept for later rollouts, up to this size.
KEPT_BYTES = 2**29
# Processing is slow, so a check counts the tokens of only this many sizes of image. Others count as the smallest.
MAX_CHECKED_SIZES = 32


class ImagesRefused(ValueError):
    """The run cannot take any image, whatever the image is."""


class _ImageCache:
    """Finds an image by its digest, as long as an episode holds the image or it is among the latest."""

    def __init__(self) -> None:
        self.images: weakref.WeakValueDictionary[str, Image] = weakref.WeakValueDictionary()
        self._latest: deque[tuple[Image, int]] = deque()
        self._bytes = 0

    def add(self, image: Image) -> None:
        size = 4 * image.picture.width * image.picture.height + sum(x.nbytes for x in tree_leaves(image.features))
        self.images[image.digest], self._bytes = image, self._bytes + size
        self._latest.append((image, size))
        while self._bytes > KEPT_BYTES:
            self._bytes -= self._latest.popleft()[1]


@dataclass(frozen=True)
class ImageReader:
    """Opens, processes and encodes images. Each distinct image passes through the vision tower once.

    Attributes:
        processor: The policy's processor, if the run has one.
        token_id: The placeholder token, if the model has one.
        obstacle: Why the run cannot take images, and what to do about that. None if it can.
        tower: Turns the processor's outputs into features. Without a tower, images are only checked.
    """

    processor: Any = None
    token_id: int | None = None
    obstacle: str | None = TEXT_ONLY
    tower: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None
    _cache: _ImageCache = field(default_factory=_ImageCache)
    _layouts: dict[tuple[int, int], tuple[str, int, int, int]] = field(default_factory=dict)  # by a picture's size

    @property
    def banned(self) -> int | None:
        """The token that must not be sampled. A placeholder in a response does harm only in a batch with images."""
        return None if self.processor is None else self.token_id

    def read_chat(self, chat: Chat, what: str) -> Chat:
        """Return a plain chat with an `Image` in each image part. `what` describes the chat in error messages."""
        return with_images(chat, lambda source: self.read(source, what))

    def read_content(self, content: Content, what: str) -> Content:
        """Return the reply of a tool or an environment with its images read, and with text that a tokenizer takes."""
        if isinstance(content, str):
            return valid_unicode(content)
        return [
            part
            | ({"text": valid_unicode(part["text"])} if "text" in part else {"image": self.read(part["image"], what)})
            for part in content
        ]

    def refuse_if_unable(self, what: str) -> None:
        if self.obstacle is not None:
            raise ImagesRefused(f"{what} has an image, but {self.obstacle}.")

    def read(self, source: Any, what: str) -> Image:
        if isinstance(source, Image):
            return source
        self.refuse_if_unable(what)
        picture = open_picture(source, what)
        if self.tower is None:  # a check needs only the tokens, and a picture's size decides those
            if picture.size not in self._layouts and len(self._layouts) < MAX_CHECKED_SIZES:
                self._layouts[picture.size] = self._layout(self._process(picture, what))
            shortest = min(self._layouts.values(), key=lambda layout: len(layout[0]))
            return Image(picture, "", *self._layouts.get(picture.size, shortest))
        if (image := self._cache.images.get(digest := picture_digest(picture))) is None:
            inputs = self._process(picture, what)
            self._cache.add(image := Image(picture, digest, *self._layout(inputs), self.tower(inputs)))
        return image

    def _process(self, picture: Picture, what: str) -> Mapping[str, Any]:
        options = {"add_special_tokens": False, "return_tensors": "pt"}
        try:
            return self.processor(text=[self.processor.image_token], images=[[picture]], **options)
        except (ArithmeticError, RuntimeError, ValueError) as error:
            size = f"{picture.width} × {picture.height} pixels"
            raise ValueError(f"{what} has an image of {size}, on which the processor raises {quote(error)}.") from error

    def _layout(self, inputs: Mapping[str, Any]) -> tuple[str, int, int, int]:
        """Return the fields of an `Image` that describe its tokens."""
        ids = inputs["input_ids"][0].tolist()
        if self.token_id is None or self.token_id not in ids:
            raise ImagesRefused("The processor does not write the model's image token. Use the model's own processor.")
        text = self.processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return text, self.token_id, ids.count(self.token_id), ids.index(self.token_id)

    def expand(self, text: str, images: Sequence[Image]) -> str | None:
        """Replace each image token of a rendered chat by its image's `text`. Returns None if their numbers differ."""
        first, *pieces = text.split(self.processor.image_token)
        if len(pieces) != len(images):
            return None
        return first + "".join(image.text + piece for image, piece in zip(images, pieces, strict=True))


def check_placeholders(ids: Sequence[int], token_id: int | None, images: Sequence[Image], what: str) -> None:
    """Raise if `ids` have a placeholder that belongs to none of `images`. The model would train without the image."""
    if token_id is not None and ids.count(token_id) != sum(each.placeholders for each in images):
        raise ValueError(
            f"{what} has the model's image token without an image. Token ids cannot hold an image, so give "
            "hf_ppo_ext.PPOTrainer a dataset with a chat in its `prompt` column, and an `image` column."
        )


def with_pictures(chat: Chat) -> Chat:
    """Return a chat that `ImageReader` has read as users' code gets it, with Pillow's pictures in its image parts."""
    return with_images(chat, lambda image: image.picture)


def place_images(chat: Chat, images: Sequence[Any], what: str) -> Chat:
    """Put a column's images into the empty image parts of a plain chat, or else before the first user's text."""
    empty = sum(each is None for each in images_in(chat))
    if images and not empty:
        if (first := next((place for place, each in enumerate(chat) if each["role"] == "user"), None)) is None:
            raise ValueError(f"{what} has an image, and no message of the user to put it in. Add such a message.")
        parts = [*({"type": "image", "image": each} for each in images), *parts_of(chat[first]["content"])]
        return [*chat[:first], chat[first] | {"content": parts}, *chat[first + 1 :]]
    if empty != len(images):
        raise ValueError(
            f"{what} has {empty} empty image parts, and {len(images)} images in an `image` or `images` column. "
            "Give each part one image."
        )
    remaining = iter(images)
    return with_images(chat, lambda own: next(remaining) if own is None else own)


def warn_of_unread_images(row: Mapping[str, Any]) -> None:
    """Warn if a row whose prompt has no image holds one under another name, such as `img`."""
    for column in (name for name, cell in row.items() if any(map(is_picture, as_images(cell)[:1]))):
        warnings.warn(
            f"The model does not see the images in the column `{column}`. If it should, rename the column to `image`.",
            stacklevel=1,
        )


def refuse_cut_image(ids: Sequence[int], kept: Sequence[int], images: Sequence[Image], what: str) -> None:
    """Raise if cutting the start off `ids`, which left `kept`, has reached the first image or its opening tokens."""
    if not images or len(kept) == len(ids):
        return
    # The template may open the image with a token of its own, and a BOS token is kept too.
    needed = min(len(ids), len(ids) - ids.index(images[0].token_id) + images[0].lead + 2)
    if len(kept) < needed:
        raise ValueError(
            f"{what} has {len(ids)} tokens, and max_prompt_length={len(kept)} would cut off its image. Raise the "
            f"limit to {needed} or more, or let the processor make smaller images."
        )


def unexpanded(sequence: TokenSequence, processor: Any) -> list[int]:
    """Return the sequence's tokens with one image token for each image, for an engine that expands those itself."""
    tokenizer, tokens, images = processor.tokenizer, sequence.tokens, sequence.images_within(len(sequence.tokens))
    spans: list[tuple[int, int, list[Image]]] = []
    for image in images:
        start = tokens.index(image.token_id, spans[-1][1] if spans else 0) - image.lead
        end, shared = start + len(tokenize_inner(tokenizer, image.text)), [image]
        if spans and start < spans[-1][1]:  # the newlines between two images have become one token
            start, _, earlier = spans.pop()
            shared = [*earlier, image]
        spans.append((start, end, shared))
    for start, end, shared in reversed(spans):
        text = tokenizer.decode(tokens[start:end], clean_up_tokenization_spaces=False)
        for image in shared:
            text = text.replace(image.text, "\0", 1)
        tokens = [*tokens[:start], *tokenize_inner(tokenizer, text.replace("\0", processor.image_token)), *tokens[end:]]
    return tokens
