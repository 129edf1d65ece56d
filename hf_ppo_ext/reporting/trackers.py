"""Logging what Trainer's tracker callbacks leave out: tables of completions and episodes, and the git commit."""

import os
import warnings
from typing import Any

import pandas
from transformers import TrainerCallback
from transformers.integrations import CometCallback, MLflowCallback, TensorBoardCallback, TrackioCallback, WandbCallback

from ..saving.folders import COMPLETIONS_FOLDER
from ..saving.git import GitState
from ..utils.text import for_markdown, markdown_table
from .completions import Record
from .tables import of_one_type

STEP_AXIS = "train/global_step"  # what Trainer's own metrics are plotted against


class Trackers(TrainerCallback):
    """Runs after the trackers' own callbacks, and writes to the runs that they opened."""

    def __init__(self, callback_handler: Any, git: GitState | None) -> None:
        self.handler, self.git = callback_handler, git
        self.tensorboard_folder: str | None = None

    def _find(self, kind: type) -> Any:
        return next((callback for callback in self.handler.callbacks if isinstance(callback, kind)), None)

    def _wandb(self) -> Any:
        callback = self._find(WandbCallback)
        return callback._wandb if callback and callback._wandb.run is not None else None

    def _trackio(self) -> Any:
        callback = self._find(TrackioCallback)
        return callback._trackio if callback and callback._initialized else None

    def _comet(self) -> Any:
        return getattr(self._find(CometCallback), "_experiment", None)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not state.is_world_process_zero:
            return
        writer = getattr(self._find(TensorBoardCallback), "tb_writer", None)
        if writer is not None:
            self.tensorboard_folder = writer.get_logdir()
        if self.git is None:
            return
        config = {"git_commit": self.git.commit, "git_dirty": self.git.dirty}
        if writer is not None:
            writer.add_text("git", markdown_table([list(config), [*map(str, config.values())]]))
        if wandb := self._wandb():
            wandb.config.update(config, allow_val_change=True)
            wandb.run.tags = tuple(dict.fromkeys([*(wandb.run.tags or ()), self.git.tag]))
        if trackio := self._trackio():
            trackio.config.update(config)
        if experiment := self._comet():
            experiment.log_parameters(config)
        if mlflow := self._find(MLflowCallback):
            mlflow._ml_flow.set_tags(config)

    def log_table(self, title: str, records: list[Record], step: int) -> None:
        """Send rows that hold prompts and responses to each tracker that takes tables, and may have them."""
        if not records:
            return
        names = dict.fromkeys(name for record in records for name in record)
        columns = {name: of_one_type([record.get(name) for record in records]) for name in names}
        frame = pandas.DataFrame(columns, dtype=object)  # or None in a text column would become NaN
        trackio = self._trackio()
        if trackio and self.handler.is_private():  # any later run of the project may sync all of it to a public Space
            warnings.warn("The run is private, so Trackio gets no samples. They are in output_dir.", stacklevel=1)
            trackio = None
        for tracker in filter(None, (self._wandb(), trackio)):
            tracker.log({title: tracker.Table(dataframe=frame), STEP_AXIS: step})
        if experiment := self._comet():
            experiment.log_table(f"{title}-{step}.csv", tabular_data=frame)
        if self.tensorboard_folder is not None:
            # A separate TensorBoard run, so that the metrics can be pushed to the Hub without the samples.
            folder = os.path.join(self.tensorboard_folder, COMPLETIONS_FOLDER)
            rows = [[for_markdown(cell) for cell in row] for row in frame.itertuples(index=False)]
            with self._find(TensorBoardCallback)._SummaryWriter(log_dir=folder) as writer:
                writer.add_text(title, markdown_table([[*map(for_markdown, frame)], *rows]), step)
