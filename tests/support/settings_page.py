"""Writes docs/settings.md from the help texts: `python -m tests.support.settings_page`."""

import dataclasses
import inspect
import re

from hf_ppo_ext import OnPolicyConfig, PPOConfig
from hf_ppo_ext.config.bounds import Fixed
from hf_ppo_ext.config.transformers4 import Transformers4Fields
from tests.support.processes import ROOT

MARKS = {None: "", Fixed.DURING_RUN: " ¹", Fixed.WITH_OPTIMIZER: " ²", Fixed.WITH_TRAINER: " ³"}
PATH = ROOT / "docs/settings.md"
HEAD = """# Settings

Every field that `PPOConfig` adds to `TrainingArguments`, or changes. Each is also a flag and a key of a config file.
[Training](training.md) explains how they work together, and which of Trainer's own are
[refused](training.md#refused-settings). This page is generated from the help texts.

A setting [may change in mid-run](training.md#changing-a-setting-in-mid-run), unless a mark says that it is fixed:
¹ while a run is under way, ² once the optimizer exists, or ³ once the trainer is built.
"""


def page():
    """Each comment between the fields of the source is the title of those below it."""
    fields, sections = {each.name: each for each in dataclasses.fields(PPOConfig)}, {}
    for kind in (OnPolicyConfig, PPOConfig, Transformers4Fields):
        title = "Older names"
        for comment, name in re.findall(r"^    (?:# (.*)|(\w+): )", inspect.getsource(kind), re.MULTILINE):
            title = comment or title
            if name in fields:
                text = fields[name].metadata["help"]
                row = f"| `{name}` | `{fields[name].default!r}` | {text}{MARKS[text.fixed]} |\n"
                sections[title] = sections.get(title, "") + row
    return HEAD + "".join(
        f"\n## {title}\n\n| field | default | |\n|---|---|---|\n{rows}" for title, rows in sections.items()
    )


if __name__ == "__main__":
    PATH.write_text(page(), encoding="utf-8")
