"""Writes docs/settings.md from the help texts: `python -m tests.support.settings_page`."""

import dataclasses
import inspect
import re

from hf_ppo_ext import OnPolicyConfig, PPOConfig
from hf_ppo_ext.config.bounds import Fixed
from hf_ppo_ext.config.transformers4 import REFUSED, Transformers4Fields
from tests.support.processes import ROOT

MARKS = {None: "", Fixed.DURING_RUN: " ¹", Fixed.WITH_OPTIMIZER: " ²", Fixed.WITH_TRAINER: " ³"}
PATH = ROOT / "docs/settings.md"
HEAD = """# Settings

This page lists every field that `PPOConfig` adds to `TrainingArguments` or changes, with its default.
Each field is also a flag of [the command line](command.md), and a key in its config files.
The page is generated from the fields' help texts.

You can [change a setting in mid-run](training.md#changing-a-setting-in-mid-run), unless it has one of these marks:

- ¹ It is fixed while a run is under way.
- ² It is fixed once the optimizer exists.
- ³ It is fixed once the trainer is built.
"""


def page():
    """Return the page. Each comment between the fields in the source becomes the heading of the fields below it."""
    fields, sections = {each.name: each for each in dataclasses.fields(PPOConfig)}, {}
    for kind in (OnPolicyConfig, PPOConfig, Transformers4Fields):
        title = "Older names"
        for comment, name in re.findall(r"^    (?:# (.*)|(\w+): )", inspect.getsource(kind), re.MULTILINE):
            title = comment or title
            if name in fields and name not in REFUSED:
                text = fields[name].metadata["help"]
                row = f"| `{name}` | `{fields[name].default!r}` | {text}{MARKS[text.fixed]} |\n"
                sections[title] = sections.get(title, "") + row
    tables = [
        f"\n## {title}\n\n| field | default | meaning |\n|---|---|---|\n{rows}" for title, rows in sections.items()
    ]
    refused = ", ".join(f"`{name}`" for name in REFUSED)
    return f"{HEAD}{''.join(tables)}\nThese older fields are accepted only at their defaults: {refused}.\n"


if __name__ == "__main__":
    PATH.write_text(page(), encoding="utf-8")
