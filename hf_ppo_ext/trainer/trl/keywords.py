"""The names that TRL 0.12 had for the trainer's arguments."""

from typing import Any

RENAMED = {"config": "args", "tokenizer": "processing_class", "policy": "model", "ref_policy": "ref_model"}


def take_older_names(keywords: dict[str, Any], **todays: Any) -> list[Any]:
    """Return the values of `todays` arguments, with those that came under an older name taken out of `keywords`."""
    for old, new in RENAMED.items():
        if (value := keywords.pop(old, None)) is not None:
            if todays[new] is not None and todays[new] is not value:
                raise TypeError(f"PPOTrainer got both `{new}` and its older name `{old}`. Keep `{new}`.")
            todays[new] = value
    return list(todays.values())
