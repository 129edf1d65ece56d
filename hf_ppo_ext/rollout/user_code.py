"""What keeps a user's reward function, rollout function or collator from harming the run."""

import copy
from typing import Any

import numpy as np
from torch import Tensor


def private_copy(value: Any) -> Any:
    """Copy nested containers and arrays. Other objects, such as clients and environments, stay the same ones."""
    if isinstance(value, dict):
        copied = copy.copy(value)
        copied.update({key: private_copy(item) for key, item in value.items()})
        return copied
    if type(value) in (list, tuple, set):
        return type(value)(item if type(item) is int else private_copy(item) for item in value)
    if isinstance(value, Tensor):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray) else value
