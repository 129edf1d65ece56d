"""Whether another model can read the policy's token ids."""

import math
from typing import Any

from transformers import PreTrainedTokenizerBase

from .adapter import adapter_for
from .parts import Model

# Models that share a tokenizer still pad their embeddings differently: Qwen2.5 has 151,936 or 152,064 rows.
PADDING_SHARE = 0.02
PADDING_MULTIPLE = 128


def vocabulary_mismatch(
    model: Model, own_tokenizer: Any, policy: Model, tokenizer: PreTrainedTokenizerBase
) -> str | None:
    """Return evidence that `model` gives the policy's ids another meaning, or None if there is none."""
    vocabulary = tokenizer.get_vocab()
    if own_tokenizer is not None:
        for token, index in own_tokenizer.get_vocab().items():
            if vocabulary.get(token) != index and token != own_tokenizer.pad_token:
                return f"its tokenizer gives id {index} to {token!r}, and the policy's does not"
    size, policy_size = adapter_for(model).vocabulary_size, adapter_for(policy).vocabulary_size
    if size is None or policy_size is None:
        return None
    needed = max(i for i in vocabulary.values() if i < policy_size and i != tokenizer.pad_token_id) + 1
    most = math.ceil(policy_size * (1 + PADDING_SHARE) / PADDING_MULTIPLE) * PADDING_MULTIPLE
    if size < needed or (own_tokenizer is None and size > most):
        return f"it has {size} token embeddings and the policy has {policy_size}"
    return None
