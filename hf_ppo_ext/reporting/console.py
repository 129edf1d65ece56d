"""The console's line for an update, in place of the dict of all metrics that Trainer's callbacks print."""

from collections.abc import Mapping
from typing import Any

from transformers import PrinterCallback, ProgressCallback

# The metrics that are shown, if an update has them
FORMATS = {
    "episode": "episodes {:.0f}",
    "objective/scores": "score {:.4g}",
    "objective/scores_std": "spread {:.3g}",
    "gym/success": "success {:.0%}",
    "objective/kl": "KL {:.3g}",
    "objective/response_length": "length {:.1f}",
    "objective/stop_rate": "stopped {:.0%}",
    "turns": "turns {:.1f}",
    "tools/call_frequency": "tool calls {:.2f}",
    "tools/failure_frequency": "failed {:.0%}",
    "policy/clipfrac_avg": "clipped {:.1%}",
    "policy/entropy_avg": "entropy {:.2f}",
    "val/skill": "critic's skill {:.2f}",
    "eps": "{:.3g} episodes/s",
}


def update_line(logs: Mapping[str, Any], update: int) -> str | None:
    """Return the line for a log entry, or None if the entry is not an update's."""
    if "loss" not in logs or "episode" not in logs:
        return None
    return " | ".join([f"update {update}", *(form.format(logs[key]) for key, form in FORMATS.items() if key in logs)])


class LinePrinter(PrinterCallback):
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if (line := update_line(logs, state.global_step)) is None:
            super().on_log(args, state, control, logs, **kwargs)
        elif state.is_local_process_zero:
            print(line)


class LineProgress(ProgressCallback):
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if (line := update_line(logs, state.global_step)) is None:
            super().on_log(args, state, control, logs, **kwargs)
        elif self.training_bar is not None:
            self.training_bar.write(line)


def print_lines(callbacks: list[Any]) -> None:
    """Replace Trainer's console callback with our subclass. `remove_callback` still finds it by the base class."""
    ours = {PrinterCallback: LinePrinter, ProgressCallback: LineProgress}
    callbacks[:] = [ours[type(callback)]() if type(callback) in ours else callback for callback in callbacks]
