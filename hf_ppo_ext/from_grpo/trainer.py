"""`PPOTrainer` with the signature of `GRPOTrainer`."""

import copy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from peft import PeftConfig
from transformers import TrainerCallback

from ..modeling.loading import source_name
from ..modeling.parts import Model, Name
from ..trainer import ppo
from .config import PPOConfig


class PPOTrainer(ppo.PPOTrainer):
    """PPO for a script that was written for GRPO. `hf_ppo_ext.PPOTrainer` explains the arguments that both have.

    Args:
        quantization_config: For a `model` that is given by id.
    """

    def __init__(
        self,
        model: Model | Name,
        reward_funcs: Any = None,
        args: PPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: PeftConfig | None = None,
        tools: Sequence[Callable] | None = None,
        rollout_func: Callable | None = None,
        environment_factory: Callable | Mapping[str, Callable] | None = None,
        *,
        value_model: Any = None,
        value_peft_config: PeftConfig | None = None,
        gym_factory: Callable | None = None,
    ) -> None:
        if args is None:
            args = PPOConfig(f"{Path(model if isinstance(model, Name) else source_name(model)).name}-PPO")
        if not isinstance(args, PPOConfig):
            kind = f"{type(args).__module__}.{type(args).__name__}"
            raise TypeError(f"`args` is a {kind}. Import the config from hf_ppo_ext.from_grpo too.")
        args = copy.copy(args.by_rollout())  # the trainer fills in settings, and the user's config stays as it is
        if quantization_config is not None:
            if not isinstance(model, Name) or "quantization_config" in (args.model_init_kwargs or {}):
                raise ValueError("quantization_config is for a `model` given by id, and only once. Remove it.")
            args.model_init_kwargs = {**(args.model_init_kwargs or {}), "quantization_config": quantization_config}
        super().__init__(
            args,
            getattr(processing_class, "tokenizer", processing_class),  # a processor holds one
            model,
            train_dataset=train_dataset,
            value_model=value_model,
            eval_dataset=eval_dataset,
            optimizers=optimizers,
            callbacks=callbacks,
            peft_config=peft_config,
            reward_funcs=reward_funcs,
            reward_processing_classes=reward_processing_classes,
            rollout_func=rollout_func,
            value_peft_config=value_peft_config,
            tools=tools,
            environment_factory=environment_factory,
            gym_factory=gym_factory,
        )
