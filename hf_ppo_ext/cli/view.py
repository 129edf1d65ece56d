"""`hf-ppo view`: write a page on which to read the episodes of a run."""

import argparse
import re
import sys
from pathlib import Path

from ..reporting.viewer import write_page
from ..utils.text import for_console


def _steps(text: str) -> range:
    match = re.fullmatch(r"(\d+)|(\d*)-(\d*)", text.replace(" ", ""))
    steps = match and range(int(match[1] or match[2] or 0), int(match[1] or match[3] or sys.maxsize - 1) + 1)
    if not steps:
        raise argparse.ArgumentTypeError(
            f"{text!r} is no range of steps. Write 150, 100-200, or 100- for all from 100."
        )
    return steps


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("hf-ppo view", description="Write a run's episodes as one HTML file.")
    parser.add_argument("output_dir", type=Path, help="the run's output_dir. The run may still be going on.")
    parser.add_argument("--steps", type=_steps, help="the steps whose episodes to include: 150, 100-200 or 100-")
    options = parser.parse_args(arguments)
    print(for_console(str(write_page(options.output_dir.expanduser(), options.steps))))
