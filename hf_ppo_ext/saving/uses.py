"""Which uses of a critic its measurements support. The critic's card advises only those."""

from typing import NamedTuple

from ..reports import Agreement, CriticReport


class Use(NamedTuple):
    """A use of a critic, whether the figures support it, and the figures or the reason that there are none."""

    name: str
    is_supported: bool
    evidence: str


def critic_uses(report: CriticReport | None, several_turns: bool) -> list[Use]:
    """Judge each use by the figure that measures it. Without a report, nothing is known about any use."""
    if report is None:
        return []
    uses = [_judging_prompts(report.start)]
    if not several_turns:  # `rank` and `generate` act on one reply, and the report measures whole episodes
        uses.append(_choosing("Ranking finished responses to one prompt, with `rank`", report.end, "responses"))
        uses.append(_choosing("Guiding generation, with `generate`", report.middle, "half-written responses"))
    return uses


def _judging_prompts(place: Agreement) -> Use:
    name = "Telling hard prompts from easy ones, with `score`"
    if place.correlation is None or place.interval is None:
        return Use(name, False, "The values or the outcomes were the same for all held-out prompts.")
    low, high = place.interval
    evidence = f"The correlation of a prompt's value with its mean outcome is {place.correlation:.2f}"
    return _verdict(name, place, low > 0, f"{evidence} (95% interval {low:.2f} to {high:.2f}).")


def _choosing(name: str, place: Agreement | None, candidates: str) -> Use:
    if place is None or place.ranking is None:
        return Use(name, False, f"The measurement had no two {candidates} to one prompt with different outcomes.")
    evidence = f"The critic prefers the better of two {candidates} in {place.ranking}. Guessing would give 50%."
    return _verdict(name, place, place.ranking.interval[0] > 0.5, evidence)


def _verdict(name: str, place: Agreement, beats_chance: bool, evidence: str) -> Use:
    caveat = "" if place.beats_constant else " The critic's squared error here is no lower than a constant's."
    return Use(name, beats_chance and place.beats_constant, evidence + caveat)
