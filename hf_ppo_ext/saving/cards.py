"""The model cards of the policy and the critic."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from huggingface_hub import ModelCard, ModelCardData, metadata_load

from ..modeling.critics import HEAD_FILE
from ..modeling.loading import find_file, is_hub_id
from ..reports import TARGET_NAMES
from ..utils.text import as_code, for_markdown, markdown_table
from ..utils.version import VERSION
from .card_facts import CardFacts, score_metric
from .folders import CARD, GENERATED_CARD_MARKER, is_users_card, write_texts
from .plots import CALIBRATION_PLOT, TRAINING_CURVE, line_plot
from .snippets import AdapterBase, Example, critic_usage, policy_usage, serving_usage, source_arguments
from .uses import critic_uses

CRITIC_KEY = "value_model"  # the metadata field of the policy's card that names the critic's repo
LIBRARIES = ("transformers", "trl", "peft", "accelerate", "datasets", "torch")
# The label and the explanation of each metric that a card shows
POLICY_FIGURES = {
    "objective/kl": (
        "KL",
        "How far the policy has moved from its start, in nats per response. Near 0, noise can make it negative.",
    ),
    "objective/response_length": ("Response length", "The mean number of tokens in a response, at update {step}."),
    "episode": ("Episodes", "The number of episodes that the model was trained on."),
}
CRITIC_FIGURES = {
    "eval_value_error": ("Error, held out", "The critic's squared error on held-out prompts. Lower is better."),
    "eval_value_constant_error": ("A constant's error, held out", "The error of always predicting the mean."),
    "val/error": ("Error in training", "The critic's squared error on new episodes, at update {step}."),
    "val/constant_error": (
        "A constant's error in training",
        "The error of always predicting the mean of those episodes.",
    ),
    "episode": POLICY_FIGURES["episode"],
}

TEMPLATES = Path(__file__).parent / "templates"


class Card(NamedTuple):
    """A card's text, and the pictures that it shows, by file name."""

    text: str
    pictures: dict[str, str]

    def write(self, folder: Path) -> None:
        """Write the card and its pictures to `folder`. A card of the user's own is kept."""
        write_texts(folder, self.pictures | ({} if is_users_card(folder / CARD) else {CARD: self.text}))


class TrainingDetails(NamedTuple):
    """How a network was trained, as its card describes it.

    Attributes:
        base: The id or folder of the model that the network started from.
        licence: The base model's licence, as fields of a card's metadata.
        adapter: The settings of the adapter that was trained, if any.
        rewards: The weight of each reward source, by name.
        reward_descriptions: What some of those sources say about themselves, by name.
    """

    base: str
    licence: dict[str, str]
    tags: list[str]
    adapter: dict[str, Any]
    rewards: dict[str, float]
    reward_descriptions: dict[str, str]
    several_turns: bool
    example: Example


def licence_of(name: str, source: dict[str, Any]) -> dict[str, str]:
    """Return the licence's fields from the card in the repo or folder `name`, or nothing if that cannot be read."""
    with suppress(OSError, ValueError, yaml.YAMLError):  # an unreadable card must not stop a save
        data = (name and (path := find_file(name, CARD, source)) and metadata_load(path)) or {}
        found = {key: data[key] for key in ("license", "license_name", "license_link") if data.get(key)}
        if not str(found.get("license_link")).startswith("https://"):  # a relative link would be dead on our card
            found.pop("license_link", None)
        return found
    return {}


def policy_card(facts: CardFacts, details: TrainingDetails, adapter: AdapterBase | None, auto_class: str) -> Card:
    """Render the card of a policy. `adapter` is None for a whole model."""
    base = facts.finetuned_from or details.base
    if facts.resumed_rewards is not None:
        details = details._replace(rewards=facts.resumed_rewards)
    datasets = [name if is_hub_id(name) else os.path.basename(name.rstrip("/")) for name in facts.datasets]
    metadata = {"library_name": "peft" if adapter else "transformers", CRITIC_KEY: facts.critic_repo}
    task = "image-text-to-text" if details.example.shows_image else "text-generation"
    return _render(
        "policy.md",
        facts,
        details,
        _metadata(facts, details._replace(base=base), pipeline_tag=task, **metadata),
        _training_curve(facts, "objective/scores", "mean score"),
        is_adapter=adapter is not None,
        base=is_hub_id(base) and _link(base),  # a local path does not belong on a card
        datasets=", ".join(map(as_code, datasets)),
        dataset_args=", ".join(map(as_code, facts.dataset_args)),
        critic=facts.critic_repo and _link(facts.critic_repo, facts.revision),
        scores=_scores(facts),
        figures=_figures(facts, POLICY_FIGURES),
        usage=policy_usage(source_arguments(facts.policy_repo, facts.revision), adapter, auto_class, details.example),
    )


def critic_card(facts: CardFacts, details: TrainingDetails, backbone: type | None, **head: Any) -> Card:
    """Render the card of a critic.

    `backbone` is the class of the saved backbone, or None if the critic is saved as a classifier. `head` has the
    template's variables `meaning`, `needs_context`, `offset` and `pads_with_eos`.
    """
    fit, report, settings = facts.critic_fit, facts.critic_report, facts.hyperparameters
    source = source_arguments(facts.critic_repo, facts.critic_revision or facts.revision)
    skill = facts.metrics.get("eval_value_skill", facts.metrics.get("val/skill", 1))
    is_useless = skill <= 0 if fit is None else fit.error >= fit.constant_error
    is_text_classifier = backbone is None and not details.example.shows_image
    task = "text-classification" if is_text_classifier else None
    return _render(
        "critic.md",
        facts,
        details,
        _metadata(
            facts, details._replace(tags=["value-model", *details.tags]), library_name="transformers", pipeline_tag=task
        ),
        _critic_pictures(facts),
        policy=facts.policy_repo and _link(facts.policy_repo, facts.revision),
        limits=", ".join(f"{name} {settings[name]}" for name in ("temperature", "response_length") if name in settings),
        warning=report.warning if report else is_useless and "This critic is no better than a constant.",
        uses=critic_uses(report, details.several_turns),
        figures=_figures(facts, CRITIC_FIGURES),
        usage=critic_usage(source, backbone, head["offset"], details.example),
        serving=is_text_classifier and serving_usage(source, head["offset"], details.example),
        **head | {"fit": fit, "report": report, "source": source, "head_file": backbone and HEAD_FILE},
    )


def _metadata(facts: CardFacts, details: TrainingDetails, **more: Any) -> ModelCardData:
    datasets = [name for name in facts.datasets if is_hub_id(name)] or None
    more |= {"language": facts.language, "datasets": datasets} | (
        {"license": facts.license} if facts.license else details.licence
    )
    tags = list(dict.fromkeys(["generated_from_trainer", "hf_ppo_ext", "ppo", *details.tags, *facts.tags]))
    return ModelCardData(base_model=details.base if is_hub_id(details.base) else None, tags=tags, **more)


def _render(
    template: str,
    facts: CardFacts,
    details: TrainingDetails,
    data: ModelCardData,
    pictures: dict[str, str],
    **values: Any,
) -> Card:
    """Render a card: `template` is its body, and card.md has the parts that both cards share."""
    frame, body = ((TEMPLATES / name).read_text(encoding="utf-8") for name in ("card.md", template))
    chosen = {name: value for name, value in facts.hyperparameters.items() if name not in facts.defaults}
    defaults = {name: value for name, value in facts.hyperparameters.items() if name in facts.defaults}
    values["title"] = for_markdown(facts.model_name or (facts.policy_repo or "PPO policy").split("/")[-1])
    values["chosen"], values["adapter"] = _table(chosen), _table(details.adapter)
    values["rewards"], values["several_turns"] = _reward_list(details), details.several_turns
    values["folded"] = {
        "Hyperparameters at their defaults": _table(defaults),
        "Final metrics": _table({name: f"{value:.5g}" for name, value in facts.metrics.items()}),
        "Library versions": _table({"hf_ppo_ext": VERSION} | {name: version(name) for name in LIBRARIES}),
    }
    values |= {"marker": GENERATED_CARD_MARKER, "pictures": pictures, "git": facts.git, "target_names": TARGET_NAMES}
    text = frame.replace("{{ body }}", body.strip())
    return Card(str(ModelCard.from_template(data, template_str=text, table=markdown_table, **values)), pictures)


def _reward_list(details: TrainingDetails) -> str:
    descriptions = {name: f": {for_markdown(text)}" for name, text in details.reward_descriptions.items()}
    return "\n".join(
        f"- {as_code(name)} with weight {weight:g}{descriptions.get(name, '')}"
        for name, weight in details.rewards.items()
    )


def _table(rows: Mapping[str, Any]) -> str:
    return markdown_table([["name", "value"], *([*map(as_code, row)] for row in rows.items())]) if rows else ""


def _number(value: float | None) -> str:
    return "not measured" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.3g}"


def _figures(facts: CardFacts, figures: Mapping[str, tuple[str, str]]) -> str:
    shown = {name: texts for name, texts in figures.items() if name in facts.metrics}
    rows = [
        [label, _number(facts.metrics[name]), text.format(step=facts.logged_step)]
        for name, (label, text) in shown.items()
    ]
    return markdown_table([["figure", "value", "meaning"], *rows]) if rows else ""


def _scores(facts: CardFacts) -> str:
    """Return the table of mean scores before and after training."""
    rows = []
    for name, before in ({"": None} | facts.scores_before).items():
        if (after := facts.metrics.get(score_metric(name))) is not None or before is not None:
            rows.append(["Held-out prompts" + (f", {as_code(name)}" if name else ""), _number(before), _number(after)])
    if (curve := facts.curves.get("objective/scores")) and len(curve) > 1:
        (first, before), (last, after) = curve[0], curve[-1]
        rows.append([f"Training prompts, at updates {first} and {last}", _number(before), _number(after)])
    return markdown_table([["mean score on", "before", "after"], *rows]) if rows else ""


def _training_curve(facts: CardFacts, metric: str, label: str, lowest: float = -math.inf) -> dict[str, str]:
    points = [(step, max(value, lowest)) for step, value in facts.curves.get(metric, ())]
    return {TRAINING_CURVE: line_plot({"": points}, "update", label)} if len(points) > 1 else {}


def _critic_pictures(facts: CardFacts) -> dict[str, str]:
    pictures = _training_curve(facts, "val/skill", "skill against a constant, from −1", -1)
    if (fit := facts.critic_fit) is not None:
        errors = {"critic": fit.errors, "constant": [(step, fit.constant_error) for step in (0, fit.errors[-1][0])]}
        pictures[TRAINING_CURVE] = line_plot(errors, "step of the fit", "held-out squared error")
    if facts.critic_report is not None:
        lines = {name: [each[:2] for each in place.calibration] for name, place in facts.critic_report.places.items()}
        pictures[CALIBRATION_PLOT] = line_plot(lines, "the critic's value", "mean outcome", diagonal=True)
    return pictures


def _link(repo: str, revision: str | None = None) -> str:
    return f"[{repo}](https://huggingface.co/{repo}{f'/tree/{revision}' if revision else ''})"
