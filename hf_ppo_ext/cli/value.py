"""`hf-ppo value`: print a text with each token coloured by a critic's value."""

import argparse
import json

from rich.console import Console
from rich.text import Text
from transformers.utils import logging

from ..critic.critic import Critic
from ..utils.text import for_console

LOW, HIGH = (244, 165, 130), (146, 197, 222)  # orange and blue, which colour-blind readers can tell apart


def _shade(share: float) -> str:
    end, strength = (HIGH if share > 0.5 else LOW), abs(2 * share - 1)
    return "black on rgb({},{},{})".format(*(round(255 + (channel - 255) * strength) for channel in end))


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("hf-ppo value", description="Show a critic's value after each token of a text.")
    parser.add_argument("critic", help="the critic's Hub id or folder")
    parser.add_argument("text")
    parser.add_argument("--chat", action="store_true", help="treat the text as a user's message in a chat")
    parser.add_argument("--image", action="append", help="an image file to put before the text; implies --chat")
    parser.add_argument("--context", help="for a critic that was trained with a critic_context")
    parser.add_argument("--json", action="store_true", help="print the tokens and their values as JSON")
    options = parser.parse_args(arguments)

    logging.disable_progress_bar()
    logging.set_verbosity_error()
    content = [{"role": "user", "content": options.text}] if options.chat or options.image else options.text
    row = {"prompt": content, "images": options.image}
    [(tokens, values)] = Critic.from_pretrained(options.critic).token_values([row], context=options.context)
    if options.json:
        print(json.dumps({"score": values[-1], "tokens": tokens, "values": values}))
        return
    low, high = min(values), max(values)
    shades = [_shade((value - low) / (high - low) if high > low else 0.5) for value in values]
    console = Console()
    console.print(Text.assemble(*zip(map(for_console, tokens), shades, strict=True)))
    lowest, highest = (f"lowest {low:.4g}", _shade(0)), (f"highest {high:.4g}", _shade(1))
    console.print(Text.assemble(lowest, " ", highest, f" at the end {values[-1]:.4g}"))
