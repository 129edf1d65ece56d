"""The one place that decides about a setting that changed after the trainer was built."""

from collections.abc import Collection
from dataclasses import fields
from typing import Any

from ..utils.user_code import private_copy
from .bounds import Fixed, declared_rules
from .settings import OnPolicyConfig

# Those of Trainer's own fields that it reads only once. Our fields say this where they are declared.
INHERITED = {
    Fixed.DURING_RUN: (
        *("max_steps", "num_train_epochs", "per_device_train_batch_size", "gradient_accumulation_steps"),
        *("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "data_seed", "train_sampling_strategy"),
    ),
    Fixed.WITH_OPTIMIZER: ("optim", "optim_args", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
    Fixed.WITH_TRAINER: (
        *("fp16", "use_cpu", "gradient_checkpointing", "activation_checkpointing", "use_liger_kernel"),
        *("torch_compile", "fsdp", "deepspeed"),
    ),
}


class SettingWatcher:
    """Remembers the settings as they were last accepted, and checks what has changed since."""

    def __init__(self, args: OnPolicyConfig) -> None:
        self._fixed = {name: point for point, names in INHERITED.items() for name in names}
        self._fixed |= dict(declared_rules(type(args), "fixed"))
        self.accept(args)

    def accept(self, args: OnPolicyConfig) -> None:
        """Take the present settings as those that later ones are compared with."""
        self._accepted = private_copy(_values(args))

    def check(self, args: OnPolicyConfig, reached: Collection[Fixed]) -> set[str]:
        """Return the names of the changed settings.

        Raises if a setting is fixed by one of the `reached` points, or if the config would now refuse to be built.
        """
        changed = [name for name, value in _values(args).items() if value != self._accepted[name]]
        for name in changed:
            if (point := self._fixed.get(name)) and point in reached:
                raise ValueError(f"{name} cannot change {point.value}.")
        if changed:
            args.validate()
        return set(changed)


def _values(args: OnPolicyConfig) -> dict[str, Any]:
    return {each.name: vars(args).get(each.name) for each in fields(args)}
