"""A `processing_class`, which is a tokenizer, or a processor that holds a tokenizer and also prepares images."""

import copy
from contextlib import suppress
from typing import Any

from transformers import AutoProcessor, PreTrainedTokenizerBase, ProcessorMixin

from .adapter import adapter_for
from .loading import find_tokenizer
from .parts import Model


def processor_of(processing_class: Any) -> ProcessorMixin | None:
    """Return `processing_class` if it prepares images, and otherwise None."""
    return processing_class if hasattr(processing_class, "image_processor") else None


def tokenizer_of(processing_class: Any) -> PreTrainedTokenizerBase:
    """Return the tokenizer. That of a processor gets the processor's chat template, which knows image parts."""
    if not isinstance(processing_class, ProcessorMixin):
        return processing_class
    tokenizer = processing_class.tokenizer
    if processing_class.chat_template not in (None, tokenizer.chat_template):
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = processing_class.chat_template
    return tokenizer


def find_processing_class(name: str, model: Model, needs_images: bool | None, **keywords: Any) -> Any:
    """Load the processor or the tokenizer that is stored with a model. Returns None if there is neither.

    Args:
        name: The model's id or folder.
        model: The model. One that cannot read images gets its tokenizer.
        needs_images: Whether there will be images. None means that images may come. The processor is then
            returned only if it loads and has the tokenizer's chat template, so that a run on text stays the same.
        keywords: For `from_pretrained`.
    """
    tokenizer = find_tokenizer(name, **keywords)
    if tokenizer is None or needs_images is False or adapter_for(model).why_no_images:
        return tokenizer
    with suppress(*(() if needs_images else (ImportError, OSError, ValueError))):  # some processors need torchvision
        processor = processor_of(AutoProcessor.from_pretrained(name, **keywords))
        if processor is not None and (needs_images or tokenizer.chat_template in (None, processor.chat_template)):
            return processor
    return tokenizer
