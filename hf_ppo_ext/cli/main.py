"""The entry point: picks the subcommand, and turns users' errors into one line."""

import os
import signal
import sys
import warnings

from ..utils.overrides import overriding
from ..utils.secrets import redact
from ..utils.text import for_console
from . import fit_critic, train, value, view
from .flags import with_flags

USAGE = """usage: hf-ppo train [--config run.yaml] [flags]    train a policy with PPO
       hf-ppo fit-critic [flags]                   make a critic for any policy
       hf-ppo value CRITIC TEXT [--json]           show a critic's value at each token
       hf-ppo view OUTPUT_DIR [--steps 100-200]    write a page on which to read a run's episodes

Add --help to a command for its flags."""


def main(arguments: list[str] | None = None) -> None:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or [""]
    command = {"train": train.run, "fit-critic": fit_critic.run, "value": value.run, "view": view.run}.get(name)
    if name in ("-h", "--help"):
        print(USAGE)
        return
    if command is None:
        sys.exit(USAGE)
    try:
        with overriding() as override:
            override(warnings, "formatwarning", lambda message, *_, **__: f"{_line('warning', message)}\n")
            command(rest)
    except KeyboardInterrupt as interrupt:
        print(for_console(f"hf-ppo: interrupted. {interrupt}".strip()), file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    except (ArithmeticError, ImportError, OSError, RuntimeError, TypeError, ValueError) as error:
        if os.environ.get("HF_PPO_TRACEBACK"):
            raise
        sys.exit(_line("error", error))


def _line(kind: str, message: object) -> str:
    return f"hf-ppo: {kind}: {for_console(with_flags(redact(' '.join(str(message).split()))))}"
