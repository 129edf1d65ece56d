"""Keep tokens and passwords out of saved files, cards and trackers."""

import re
from collections.abc import Mapping
from typing import Any, Self

from huggingface_hub import get_token
from trl.trainer import utils as trl_utils

REDACTED = "<REDACTED>"
MIN_LENGTH = 8  # a shorter secret would also match ordinary text
_URL_CREDENTIALS = re.compile(r"(?<=://)[^\s/]+(?=@)|(?<=[?&]token=)[^\s&]+|(?<=[?&]api_key=)[^\s&]+")
_SECRET_NAME = re.compile(
    r"^token$|(hub|hf|access|api).?(token|key)|auth(?!or)|authori[sz]ation|secret(s?$|.?(key|token|id))|password",
    re.IGNORECASE,
)
_known_secrets: set[str] = set()  # the tokens that were passed as settings


class Secret(str):
    """A string that works as usual, except that its pickle and `repr` hold `masked` in place of the text."""

    masked: str | None

    def __new__(cls, text: str, masked: str | None = None) -> Self:
        secret = super().__new__(cls, text)
        secret.masked = masked
        if len(text) >= MIN_LENGTH and masked is None:
            _known_secrets.add(str(text))
        return secret

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return (type(None), ()) if self.masked is None else (str, (self.masked,))

    def __deepcopy__(self, memo: dict) -> Self:
        return self

    def __repr__(self) -> str:
        return repr(self.masked or REDACTED)


def redact(value: Any) -> Any:
    """Return a copy of a text, or of nested lists and dicts, with the secrets replaced.

    The secrets are those that trl finds, the user's Hub tokens, the credentials in a URL, and the value of any key with
    a name like `token` or `password`.
    """
    if isinstance(value, Mapping):
        return {key: REDACTED if _is_named_secret(key, item) else redact(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(redact, value))
    if not isinstance(value, str):
        return value
    text = value
    for secret in (*_known_secrets, get_token() or ""):
        text = text.replace(secret, REDACTED) if len(secret) >= MIN_LENGTH else text
    text = trl_utils.redact_secrets(_URL_CREDENTIALS.sub(REDACTED, text))
    return value if text == value else text  # so that a string enum keeps its type


def refuse_secrets(keywords: Mapping[str, Any], where: str) -> None:
    """Raise if `keywords` hold a secret. This is for what a saved model needs, which masking would change."""
    for name, masked in redact(keywords).items():
        if masked != keywords[name]:
            raise ValueError(
                f"{name!r} in {where} looks like a token or a password, by its name or by its text. The critic's "
                "config and the model cards must hold it unchanged. Remove the secret, or reword it if it is none."
            )


def protect(value: Any, name: str) -> Any:
    """Return the setting called `name`, with each secret in it wrapped in a `Secret`."""
    if _is_named_secret(name, value):
        return Secret(value)
    if type(value) is dict and redact(value) != value:
        return {key: protect(item, key) for key, item in value.items()}
    return Secret(value, masked) if type(value) is str and (masked := redact(value)) != value else value


def _is_named_secret(name: Any, value: Any) -> bool:
    return isinstance(value, str) and _SECRET_NAME.search(str(name)) is not None
