"""Rewriting the library's messages so that they name the command's flags, and not Python's arguments."""

import re
from dataclasses import fields

from ..critic.fitting.settings import FitSettings
from .job import JobArguments
from .train import JobConfig

ARGUMENTS = {
    "train_dataset": "dataset_name",
    "eval_dataset": "eval_dataset_name",
    "reward_model": "reward_model_path",
    "value_model": "value_model_path",
    "peft_config": "use_peft",
    "value_peft_config": "value_use_peft",
}
FLAGS = {each.name: each.name for kind in (JobArguments, JobConfig, FitSettings) for each in fields(kind)} | ARGUMENTS
_QUOTED = r"""(?<![\w=])(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""  # the user's own text, which must stay as it is
_NAME = r"(?<![\w/.`-])(`?)(\w+)(?![\w/(]|\.\w)(?:=('[^']*'|[^\s,;:`]*[^\s,;:.`)]))?\2"
_PATTERN = re.compile(f"({_QUOTED})|{_NAME}")


def with_flags(message: str) -> str:
    """Write `name=value` as `--name value`, and a setting's bare name as its flag."""

    def flag(match: re.Match) -> str:
        _, ticks, name, value = match.groups()
        if name not in FLAGS:
            return match[0]
        if not ("_" in name or ticks or value or match.start() == 0):  # an ordinary word, such as "seed"
            return match[0]
        return f"--{FLAGS[name]}" + (f" {value.strip(chr(39))}" if value and value != "True" else "")

    is_about_a_file = message.startswith("Cannot read")  # a config file has keys, and not flags
    return message if is_about_a_file else _PATTERN.sub(flag, message)
