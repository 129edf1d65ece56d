"""The restricted view of the settings that callbacks get, and our versions of Trainer's stock callbacks."""

from collections.abc import Callable
from typing import Any

from transformers import EarlyStoppingCallback, TrainerCallback
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from ..config import PPOConfig
from ..distributed.ranks import Ranks
from ..reporting.console import print_lines
from ..utils.secrets import protect, redact


def protect_secrets(args: PPOConfig) -> None:
    """Keep the tokens and passwords in `args` usable, but out of its pickles and its `repr`."""
    args.__dict__.update({name: protect(value, name) for name, value in vars(args).items()})


def choose_best_metric(args: PPOConfig, callbacks: list[Any], eval_dataset: Any) -> None:
    """Default early stopping to `eval_score`. With a dict of eval sets, that means the first set's score."""
    if args.metric_for_best_model is None and any(isinstance(each, EarlyStoppingCallback) for each in callbacks):
        args.metric_for_best_model, args.greater_is_better = "eval_score", args.greater_is_better is not False
    if isinstance(eval_dataset, dict) and args.metric_for_best_model in ("score", "eval_score"):
        args.metric_for_best_model = f"eval_{next(iter(eval_dataset))}_score"


def _view_for_callbacks(args: PPOConfig, is_private: Callable[[], bool], use_cache: bool) -> PPOConfig:
    """Return a live view of `args` that hides secrets and turns off pushing to the Hub.

    Stock callbacks need this. W&B's and DVCLive's save through a stock Trainer, which would push. ClearML's logs every
    field. Trackio's syncs its whole project to a Space.
    """
    settings = args.__dict__
    masks: dict[str, Callable[[Any], Any]] = {
        "push_to_hub": lambda _: False,
        "hub_token": lambda _: None,
        **{name: redact for name, value in settings.items() if name != "hub_token" and redact(value) != value},
        "use_cache": lambda _: use_cache,  # which a stock Trainer writes to the policy's config
        "hub_private_repo": lambda asked: True if is_private() else asked,
        "trackio_static_space_id": lambda space: False if is_private() else space,  # a static Space is public
    }

    def masked(name: str) -> property:
        return property(lambda _: masks[name](settings.get(name)), lambda _, value: settings.update({name: value}))

    def as_plain_config(view: PPOConfig, protocol: int) -> tuple:
        return object.__new__, (type(args),), settings | {name: getattr(view, name) for name in masks}

    members = {name: masked(name) for name in masks} | {"__reduce_ex__": as_plain_config}
    view: Any = object.__new__(type(type(args).__name__, (type(args),), members))
    view.__dict__ = settings  # shared, so that a callback can still change a setting
    return view


class GuardedCallbacks(CallbackHandler):
    """Replaces Trainer's `stock` callback handler, and passes callbacks the restricted view of the settings."""

    def __init__(self, stock: CallbackHandler, is_private: Callable[[], bool], use_cache: bool) -> None:
        self.__dict__.update(vars(stock))
        print_lines(self.callbacks)
        self.is_private, self.use_cache = is_private, use_cache
        self.view: PPOConfig | None = None

    def call_event(self, event: str, args: PPOConfig, state: Any, control: Any, **kwargs: Any) -> Any:
        if self.view is None or vars(self.view) is not vars(args):
            self.view = _view_for_callbacks(args, self.is_private, self.use_cache)
        return super().call_event(event, self.view, state, control, **kwargs)


class CheckpointOnSignal(TrainerCallback):
    """Implements `enable_jit_checkpoint`: after a signal, all processes save and stop at the end of the update."""

    def __init__(self, stock: JITCheckpointCallback, ranks: Ranks) -> None:
        self.stock, self.ranks = stock, ranks
        self.has_stopped_run = False

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.has_stopped_run = bool(self.ranks.max(self.stock.jit_manager.is_checkpoint_requested))
        if self.has_stopped_run:
            self.stock.jit_manager.is_checkpoint_requested = False
            control.should_save = control.should_training_stop = True

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.stock.on_train_end(args, state, control)
