"""The page of `hf-ppo view`: one HTML file that holds a run's curves and episodes, and the files in `page/`."""

import base64
import hashlib
import json
import math
import re
from collections import defaultdict
from importlib import resources
from pathlib import Path
from statistics import fmean
from string import Template
from typing import Any

import numpy as np

from ..data.tokenization import valid_unicode
from ..saving.folders import write_texts
from ..utils.metric_names import OWN_METRICS
from .episode_files import EPISODES_FOLDER, METRICS_FILE, EpisodeFile, episode_files, read_lines

PAGE_FILE = "episodes.html"
MAX_BYTES = 30_000_000  # of episodes in a page, which a browser then opens within a few seconds
MAX_POINTS = 1000  # of a curve
EPISODE_FIELDS = {"step": int, "ending": str, "rewards": dict, "info": str, "extra": str} | dict.fromkeys(
    ("prompt", "messages", "turn_rewards", "tokens", "values", "advantages", "logprobs"), list
)
# The trainer's metrics that get a curve, in order, with their titles. Users' own metrics follow them.
CURVES = {
    "objective/scores": "Score",
    "rewards/(.+)/mean": r"Reward: \1",
    "gym/(.+)": r"Gym: \1",
    "objective/response_length": "Length",
    "objective/kl": "KL",
    "policy/entropy_avg": "Entropy",
    "val/skill": "Critic's skill",
    r"(eval(?:_.+)?)_score": r"Score: \1",
}


def write_page(output_dir: Path, steps: range | None = None) -> Path:
    """Write the page into the run's folder of episodes, which is never uploaded, and return its path."""
    output_dir = output_dir.resolve()
    folder = output_dir if output_dir.name == EPISODES_FOLDER else output_dir / EPISODES_FOLDER
    if not output_dir.is_dir():
        raise FileNotFoundError(f"{output_dir} is not a folder. Give the output_dir of a run.")
    if not (files := episode_files(folder)):
        raise FileNotFoundError(
            f"There are no episodes in {folder}. A run writes them there after its first update, unless "
            "max_saved_episodes is 0. Give the run's output_dir, and not a checkpoint in it."
        )
    if not (wanted := [each for each in files if steps is None or each.step in steps]):
        raise ValueError(f"No episodes are of those steps. The run has the steps {files[0].step} to {files[-1].step}.")
    shown, stride = _within_budget(wanted)
    lines = ((each.split, record) for each in shown for record in read_lines(each.path, EPISODE_FIELDS))
    run = {
        "name": folder.parent.name,
        "curves": _curves(folder / METRICS_FILE),
        "episodes": [record | {"split": split} for number, (split, record) in enumerate(lines) if number % stride == 0],
        "steps_on_disk": len({each.step for each in files}),
        "stride": stride,
    }
    write_texts(folder, {PAGE_FILE: _html(run)})
    return folder / PAGE_FILE


def _within_budget(files: list[EpisodeFile]) -> tuple[list[EpisodeFile], int]:
    """Return evenly spaced files of each split that fit in a page, and a stride.

    The stride is n if those few files are so large that only every nth episode of them fits.
    """
    sizes = {each: each.path.stat().st_size for each in files}
    share = MAX_BYTES / max(MAX_BYTES, sum(sizes.values()))
    shown = []
    for split in dict.fromkeys(each.split for each in files):
        own = [each for each in files if each.split == split]
        places = np.linspace(0, len(own) - 1, max(2, int(share * len(own)))).round().astype(int)
        shown += [own[place] for place in set(places)]
    return sorted(shown), max(1, round(sum(map(sizes.__getitem__, shown)) / MAX_BYTES))


def _curves(path: Path) -> list[dict[str, Any]]:
    """Return the title and the points of each curve. A long curve has the means of neighbouring steps."""
    by_name: dict[str, dict[int, float]] = defaultdict(dict)
    for line in read_lines(path, {"step": int}) if path.exists() else ():
        for name, value in line.items():
            if isinstance(value, int | float):
                by_name[name][line["step"]] = value
    matches = ((re.fullmatch(pattern, name), title) for pattern, title in CURVES.items() for name in by_name)
    titles = {match[0]: match.expand(title) for match, title in matches if match}
    titles |= {name: name for name in by_name if name not in OWN_METRICS}
    curves = []
    for name, title in titles.items():
        points = sorted(by_name[name].items())
        size = math.ceil(len(points) / MAX_POINTS)
        runs = (points[start : start + size] for start in range(0, len(points), size))
        means = [(run[-1][0], fmean(value for _, value in run)) for run in runs]
        curves.append({"name": name, "title": title, "points": means})
    return curves


def _html(run: dict[str, Any]) -> str:
    """Fill in the page. Users' text is JSON without a `<`, so that it cannot end the element that holds it."""
    files = resources.files(__package__) / "page"
    style, script = ((files / name).read_text("utf-8") for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    data = valid_unicode(json.dumps(run, ensure_ascii=False, separators=(",", ":"))).replace("<", r"\u003c")
    template = Template((files / "page.html").read_text("utf-8"))
    return template.substitute(style=style, script=script, script_hash=digest, run=data)
