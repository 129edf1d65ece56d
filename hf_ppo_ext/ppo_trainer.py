"""What TRL's `ppo_trainer` module offered, for scripts that import from it."""

import sys
from types import ModuleType
from typing import Any

from accelerate.utils.memory import clear_device_cache as empty_cache
from trl.models.utils import prepare_deepspeed, unwrap_model_for_generation
from trl.trainer.utils import disable_dropout_in_model, log_table_to_comet_experiment, pad, selective_log_softmax

from .classic.models import create_reference_model
from .config import PPOConfig
from .trainer import PPOTrainer
from .trainer.trl.helpers import (
    INVALID_LOGPROB,
    OnlineTrainerState,
    batch_generation,
    exact_div,
    first_true_indices,
    forward,
    generate,
    get_reward,
    masked_mean,
    masked_var,
    masked_whiten,
    print_rich_table,
    truncate_response,
)
from .wrappers.wrapper import PolicyAndValueWrapper

__all__ = [
    "INVALID_LOGPROB",
    "OnlineTrainerState",
    "PPOConfig",
    "PPOTrainer",
    "PolicyAndValueWrapper",
    "batch_generation",
    "create_reference_model",
    "disable_dropout_in_model",
    "empty_cache",
    "exact_div",
    "first_true_indices",
    "forward",
    "generate",
    "get_reward",
    "log_table_to_comet_experiment",
    "masked_mean",
    "masked_var",
    "masked_whiten",
    "pad",
    "prepare_deepspeed",
    "print_rich_table",
    "selective_log_softmax",
    "truncate_response",
    "unwrap_model_for_generation",
]

_INSTEAD = {
    "get_reward": "Pass your scoring as `reward_funcs`, a function of the prompts and completions",
    "batch_generation": "Pass your sampling as `rollout_func`",
    "generate": "Pass your sampling as `rollout_func`",
}


class _RefusesPatches(ModuleType):
    """TRL's trainer called these helpers, so scripts patched them. Ours does not, and would ignore the patch."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in __all__ and name not in ("PPOConfig", "PPOTrainer") and value is not getattr(self, name):
            advice = _INSTEAD.get(name, "Override a hook such as compute_advantages or compute_policy_loss")
            raise AttributeError(f"PPOTrainer does not call `{name}`, so a patch would change nothing. {advice}.")
        super().__setattr__(name, value)


sys.modules[__name__].__class__ = _RefusesPatches
