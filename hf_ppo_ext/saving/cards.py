"""The model cards of the policy and the critic."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any, NamedTuple

from huggingface_hub import ModelCard, ModelCardData

from ..modeling.critics import HEAD_FILE, Meaning
from ..modeling.loading import is_hub_id
from ..reports import TARGET_NAMES, CriticFit, CriticReport
from ..utils.secrets import redact
from ..utils.text import as_code, for_markdown, markdown_table
from .plots import CALIBRATION_PLOT, TRAINING_CURVE, Points, line_plot
from .provenance import GitState
from .snippets import AdapterBase, critic_usage, policy_usage, source_arguments

CRITIC_KEY = "value_model"  # the metadata field of the policy's card that names the critic's repo
MARKER = "<!-- Written by hf_ppo_ext. Remove this line, and your edits will be kept. -->"
LIBRARIES = ("hf_ppo_ext", "transformers", "trl", "peft", "accelerate", "datasets", "torch")
POLICY_FIGURES = {
    "eval_score": "Mean score on held-out prompts",
    "objective/scores": "Mean score in training, at update {step}",
    "objective/kl": "KL from the reference, in nats per response",
    "objective/response_length": "Mean response length, in tokens",
    "episode": "Episodes trained on",
}
CRITIC_FIGURES = {
    "eval_value_explained_variance": "Explained variance of single returns, on held-out prompts",
    "val/explained_variance": "Explained variance in training, at update {step}",
    "episode": "Episodes trained on",
}

RETURN = "the expected return: the reward that is still to come, after any normalisation and discounting."
MEANINGS = {
    "score": "the expected final score, on the reward's own scale. **The KL penalty is not in it.**",
    "returns": f"{RETURN} **The KL penalty is not in it**: there was none.",
    "returns_with_kl": f"{RETURN} **The KL penalty is in it.**",
    None: "an estimate of the reward. Its files record no training that would say on which scale.",
}


@dataclass
class CardFacts:
    """What the cards say beyond what the models show.

    Attributes:
        defaults: The names of the `hyperparameters` that nobody set.
        logged_step: The update that the training `metrics` are from.
        curves: For some logged metrics, the update and the value of each entry.
        critic_revision: The critic's branch, if it is not the policy's `revision`.
        critic_fit: How the critic was fitted, unless it has changed since.
        critic_report: How it was measured, unless it has changed since.
    """

    policy_repo: str | None = None
    critic_repo: str | None = None
    revision: str | None = None
    model_name: str | None = None
    datasets: list[str] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)
    language: str | None = None
    license: str | None = None
    finetuned_from: str | None = None
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    logged_step: int = 0
    git: GitState | None = None
    dataset_args: list[str] = field(default_factory=list)
    defaults: set[str] = field(default_factory=set)
    curves: dict[str, Points] = field(default_factory=dict)
    critic_revision: str | None = None
    critic_fit: CriticFit | None = None
    critic_report: CriticReport | None = None

    def update(self, keywords: Mapping[str, Any]) -> None:
        """Take the keywords of Trainer's `create_model_card`, and TRL's `dataset_name`."""
        for name, value in keywords.items():
            if value is None:
                continue
            values = redact([value] if isinstance(value, str) else list(value))
            if name in ("dataset_name", "dataset", "dataset_tags"):
                self.datasets = list(dict.fromkeys(self.datasets + values))
            elif name == "dataset_args":
                self.dataset_args = values
            elif name in ("tags", "tasks"):
                self.tags = list(dict.fromkeys(self.tags + values))
            elif name in ("model_name", "language", "license", "finetuned_from"):
                setattr(self, name, value)
            else:
                raise TypeError(f"A model card has no {name!r}. It takes dataset_name, tags, license and language.")


class Card(NamedTuple):
    """A card's text, and the pictures that it shows, by file name."""

    text: str
    pictures: dict[str, str]


def policy_card(facts: CardFacts, base: str, adapter: AdapterBase | None, tags: list[str], auto_class: str) -> Card:
    """Write the card of a policy that started from `base`. `adapter` is None for a whole model."""
    base = facts.finetuned_from or base
    start = _link(base) if is_hub_id(base) else "a local model"  # a path should stay private
    introduction = f"{'An adapter for' if adapter else 'A version of'} {start}, trained with PPO"
    datasets = [name if is_hub_id(name) else os.path.basename(name.rstrip("/")) for name in facts.datasets]
    introduction += f" on prompts from {', '.join(map(as_code, datasets))}." if datasets else "."
    if facts.dataset_args:
        introduction += f" Dataset configuration: {', '.join(map(as_code, facts.dataset_args))}."
    if facts.critic_repo:
        introduction += f" Its critic is {_link(facts.critic_repo, facts.revision)}."
    pictures = _training_curve(facts, "objective/scores", "mean score")
    usage = policy_usage(source_arguments(facts.policy_repo, facts.revision), adapter, auto_class)
    sections = [f"# {for_markdown(_title(facts))}", introduction, *_figures(facts, POLICY_FIGURES), *_shown(pictures)]
    sections += ["## Usage", f"```python\n{usage}\n```"]
    metadata = {"library_name": "peft" if adapter else "transformers", CRITIC_KEY: facts.critic_repo}
    return Card(_text(facts, base, sections, tags, pipeline_tag="text-generation", **metadata), pictures)


def critic_card(
    facts: CardFacts,
    base: str,
    *,
    meaning: Meaning | None,
    offset: float,
    pads_with_eos: bool,
    tags: list[str],
    backbone: type | None,
) -> Card:
    """Write the card of a critic. `backbone` is the class that its repo holds, where that is no classifier."""
    fit, report = facts.critic_fit, facts.critic_report
    source = source_arguments(facts.critic_repo, facts.critic_revision or facts.revision)
    if fit is None:
        pictures = _training_curve(facts, "val/explained_variance", "explained variance")
    else:
        constant = [(step, fit.constant_error) for step in (0, fit.errors[-1][0])]
        curve = line_plot({"critic": fit.errors, "constant": constant}, "step of the fit", "held-out squared error")
        pictures = {TRAINING_CURVE: curve}
    if report is not None:
        lines = {name: [each[:2] for each in place.calibration] for name, place in report.places.items()}
        pictures[CALIBRATION_PLOT] = line_plot(lines, "the critic's value", "mean outcome", diagonal=True)
    sections = [
        f"# {for_markdown(_title(facts))} critic",
        *_purpose(facts, meaning),
        *_quality(facts),
        *_shown(pictures),
    ]
    sections += ["## Usage", f"```python\n{critic_usage(source, backbone)}\n```"]
    sections += _differences(source, offset, pads_with_eos, backbone)
    task = "text-classification" if backbone is None else None
    text = _text(facts, base, sections, ["value-model", *tags], library_name="transformers", pipeline_tag=task)
    return Card(text, pictures)


def _purpose(facts: CardFacts, meaning: Meaning | None) -> list[str]:
    policy = _link(facts.policy_repo, facts.revision) if facts.policy_repo else "one policy"
    settings = facts.hyperparameters
    limits = [f"{name} {settings[name]}" for name in ("temperature", "response_length") if name in settings]
    return [
        f"The critic (value model) of {policy}. Given a prompt and any part of a response, it tells how well that "
        "policy will do. Use it to flag hard prompts, to rank responses or to guide generation, with no reward model.",
        f"Its number is {MEANINGS[meaning]} It holds only for that policy, for prompts like those of training, "
        + (f"and for its sampling ({', '.join(limits)})." if limits else "and for its sampling."),
    ]


def _quality(facts: CardFacts) -> list[str]:
    fit, report = facts.critic_fit, facts.critic_report
    if report is None:
        explained = next((facts.metrics[name] for name in [*CRITIC_FIGURES][:2] if name in facts.metrics), 1)
        is_useless = explained <= 0 if fit is None else fit.error >= fit.constant_error
        warning = ["> **Warning:** this critic is no better than a constant."] if is_useless else []
        return [*warning, *(_figures(facts, CRITIC_FIGURES) if fit is None else [str(fit)])]
    (header, *rows), (bins, *calibration) = report.table(), report.calibration_table()
    outcomes = f"{report.continuations} continuations" if report.continuations else "the given responses"
    return [
        *([f"> **Warning:** {report.warning}"] if report.warning else []),
        f"On held-out prompts, the value of each prefix is compared with the mean outcome of {outcomes}. "
        f"An outcome is {TARGET_NAMES[report.target]}.",
        markdown_table(header, rows),
        'The ceiling is what a perfect critic would show against so few continuations, and "without noise" is the '
        "correlation divided by it. Each bin below holds an equal share of the prefixes.",
        markdown_table(bins, calibration),
        *([] if fit is None else [str(fit)]),
    ]


def _differences(source: str, offset: float, pads_with_eos: bool, backbone: type | None) -> list[str]:
    """Say where the card's code and `Critic` disagree."""
    notes = ["`Critic` puts a chat through the chat template, ready for the assistant. Give this code the result."]
    if offset:
        notes.append(f"This head has no bias. Add {offset:.6g}, the config's `value_offset`, as `Critic` does.")
    if backbone is not None:
        notes.append(
            f"transformers has no such classifier, so the repo holds a backbone, and its head in `{HEAD_FILE}`."
        )
    elif pads_with_eos:
        notes.append(
            "The tokenizer pads with EOS, so the pipeline reads the value before a final EOS, and `Critic` after."
        )
    return [
        f"`hf_ppo_ext.Critic.from_pretrained({source})` gives the same number for a text, and can also `rank` "
        "responses and guide `generate`. The two differ in this:",
        "\n".join(f"- {note}" for note in notes),
    ]


def _text(facts: CardFacts, base: str, sections: list[str], tags: list[str], **metadata: Any) -> str:
    """Put the metadata before `sections`, and the details of the run after them."""
    data = ModelCardData(
        base_model=base if is_hub_id(base) else None,
        datasets=[name for name in facts.datasets if is_hub_id(name)] or None,
        language=facts.language,
        license=facts.license,
        tags=list(dict.fromkeys(["generated_from_trainer", "hf_ppo_ext", "ppo", *tags, *facts.tags])),
        **metadata,
    )
    sections = [MARKER, *sections, "## Training"]
    if chosen := {name: value for name, value in facts.hyperparameters.items() if name not in facts.defaults}:
        sections.append(_table(chosen))
    if facts.git is not None:
        tree = "dirty: it had uncommitted changes" if facts.git.dirty else "clean"
        sections.append(f"Trained from git commit `{facts.git.commit}`. The tree was {tree}.")
    folded = {
        "Hyperparameters at their defaults": {k: v for k, v in facts.hyperparameters.items() if k in facts.defaults},
        "Final metrics": {name: f"{value:.5g}" for name, value in facts.metrics.items()},
        "Library versions": {name: version(name) for name in LIBRARIES},
    }
    for title, rows in folded.items():
        sections += [f"<details><summary>{title}</summary>", _table(rows), "</details>"] if rows else []
    return str(ModelCard(f"---\n{data.to_yaml()}\n---\n\n" + "\n\n".join(sections) + "\n"))


def _table(rows: Mapping[str, Any]) -> str:
    return markdown_table(["name", "value"], [[as_code(name), as_code(value)] for name, value in rows.items()])


def _figures(facts: CardFacts, meanings: Mapping[str, str]) -> list[str]:
    numbers = {
        meaning.format(step=facts.logged_step): facts.metrics[name]
        for name, meaning in meanings.items()
        if name in facts.metrics
    }
    rows = [[meaning, f"{x:,}" if isinstance(x, int) else f"{x:.3g}"] for meaning, x in numbers.items()]
    return [markdown_table(["figure", "value"], rows)] if rows else []


def _training_curve(facts: CardFacts, metric: str, label: str) -> dict[str, str]:
    points = facts.curves.get(metric, ())
    return {TRAINING_CURVE: line_plot({"": points}, "update", label)} if len(points) > 1 else {}


def _shown(pictures: Mapping[str, str]) -> list[str]:
    captions = {TRAINING_CURVE: "Training curve", CALIBRATION_PLOT: "Calibration plot"}
    return [f"![{captions[name]}]({name})" for name in pictures]


def _link(repo: str, revision: str | None = None) -> str:
    return f"[{repo}](https://huggingface.co/{repo}{f'/tree/{revision}' if revision else ''})"


def _title(facts: CardFacts) -> str:
    return facts.model_name or (facts.policy_repo or "PPO policy").split("/")[-1]
