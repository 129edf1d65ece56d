"""The licence of a base model, which holds for the models that are made from it."""

from contextlib import suppress
from typing import Any

import yaml
from huggingface_hub import metadata_load

from ..modeling.loading import find_file
from .folders import CARD


def licence_of(name: str, source: dict[str, Any]) -> dict[str, str]:
    """Return the licence's fields from the card in the repo or folder `name`, or nothing if that cannot be read."""
    with suppress(OSError, ValueError, yaml.YAMLError):  # no save may fail for this
        data = (name and (path := find_file(name, CARD, source)) and metadata_load(path)) or {}
        found = {key: data[key] for key in ("license", "license_name", "license_link") if data.get(key)}
        if not str(found.get("license_link")).startswith("https://"):  # a file beside that card, and not beside ours
            found.pop("license_link", None)
        return found
    return {}
