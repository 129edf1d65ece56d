"""Importing the user's functions from the dotted paths in flags or a config file."""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

import yaml

from ..utils.text import quote
from .yaml_files import load_yaml, typed


def find_function(path: str, flag: str, default_module: str = "") -> Callable:
    """Import the function or class at a dotted path, which may start in the current folder."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    module_name, _, name = path.rpartition(".")
    if "/" in path or name == "py" or not (module_name or default_module):
        hint = " For a model, use --reward_model_path." if flag == "reward_funcs" else ""
        raise ValueError(f"--{flag} takes module.function, not {path}.{hint}")
    try:
        function = getattr(importlib.import_module(module_name or default_module), name)
    except Exception as error:
        raise ValueError(f"Cannot load {path} for --{flag}: {error!r}. Give it as module.function.") from error
    if not callable(function):
        raise ValueError(f"{path}, in --{flag}, is not a function.")
    return function


def find_reward(entry: Any) -> Callable:
    """Import a reward function by its path. For `{path: {name: value}}`, call that factory with the keywords."""
    if isinstance(entry, str) and not entry.startswith("{"):
        return find_function(entry, "reward_funcs", "trl.rewards")
    try:
        [(path, keywords)] = (typed(load_yaml(entry)) if isinstance(entry, str) else entry).items()
    except (ValueError, yaml.YAMLError) as error:
        raise ValueError(
            f"Give a reward factory as {{module.factory: {{name: value}}}}, not {quote(entry)}: {error}"
        ) from error
    factory = find_function(str(path), "reward_funcs", "trl.rewards")
    try:
        function = factory(**keywords or {})
    except Exception as error:
        raise ValueError(f"The reward factory {path} raised {error!r}. Check its arguments.") from error
    if not callable(function):
        raise ValueError(f"The reward factory {path} must return a function, but gave {quote(function)}.")
    return function
