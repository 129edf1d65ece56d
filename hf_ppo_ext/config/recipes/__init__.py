"""Named sets of settings. Each is a YAML file in this folder."""

from pathlib import Path
from typing import Any

import yaml

from ...utils.text import quote

FILES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def load_recipe(name: str) -> dict[str, Any]:
    if (path := FILES.get(str(name).lower())) is None:
        raise ValueError(f"There is no recipe {quote(name)}. Choose one of {', '.join(FILES)}.")
    return yaml.safe_load(path.read_text(encoding="utf-8"))
