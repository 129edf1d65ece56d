"""Reading YAML without its implicit types, which would turn `No` into False, `007` into 7 and `12:30` into 750."""

import re
from typing import Any

import yaml

# The unquoted values that are unambiguous, to a reader and in every version of YAML
PLAIN_VALUE = re.compile(r"[-+]?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?|true|false|null|~", re.IGNORECASE)
TEXT_TAG = "tag:yaml.org,2002:str"


class Unquoted(str):
    """A value that was written without quotes. The type of its setting decides whether it stays a string."""

    where: str

    @property
    def is_null(self) -> bool:
        return self in ("null", "Null", "NULL", "~")


class _Loader(yaml.SafeLoader):
    """Leaves every value as text, and refuses a key that is given twice or a value that a `#` has cut off."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.lines, self.key = text.splitlines(), "the value"

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return [self.construct_object(item) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node)
        if getattr(node, "style", None):
            return node.value
        value = Unquoted(node.value or "null")
        value.where = f"`{self.key}` in line {node.start_mark.line + 1}"
        rest = "".join(self.lines[node.end_mark.line :][:1])[node.end_mark.column :].strip()
        if re.match(r"#\S" if node.value else "#", rest):
            raise ValueError(f"{value.where} is cut off at {rest[:20]!r}, which starts a comment. Put it in quotes")
        return value

    def _mapping(self, node: yaml.MappingNode) -> dict[str, Any]:
        keys = [key.value for key, _ in node.value]
        if twice := next((key for place, (key, _) in enumerate(node.value) if key.value in keys[:place]), None):
            raise ValueError(f"`{twice.value}` is given twice, again in line {twice.start_mark.line + 1}. Keep one")
        self.flatten_mapping(node)  # this applies merge keys (`<<`)
        mapping = {}
        for key, value in node.value:
            self.key = key = str(key.value)
            mapping[key] = self.construct_object(value)
        return mapping


def load_yaml(text: str) -> Any:
    """Parse YAML into dicts, lists and strings. Strings without quotes are `Unquoted`."""
    return _Loader(text).get_single_data()


def typed(value: Any) -> Any:
    """Convert the unquoted values in a free-form mapping to numbers, booleans or None. Ambiguous values raise."""
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if PLAIN_VALUE.fullmatch(value):
        return float(value) if re.search(r"\d[eE]", value) else yaml.safe_load(value.lower())
    if yaml.SafeLoader("").resolve(yaml.ScalarNode, value, (True, False)) != TEXT_TAG:
        raise ValueError(
            f"{value.where} is {value}, which may be meant as text or not. "
            "Put a text in quotes, and else write true, false or a plain number."
        )
    return str(value)
