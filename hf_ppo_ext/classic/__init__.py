"""The PPO interface of TRL 0.11 and earlier, in which a script runs its own loop of `generate` and `step`."""

from ..wrappers.value_head import PreTrainedModelWrapper
from .config import PPOConfig
from .core import LengthSampler, logprobs_from_logits, respond_to_batch, set_seed
from .models import AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead, create_reference_model
from .objective import AdaptiveKLController, FixedKLController
from .trainer import PPOTrainer

__all__ = [
    "AdaptiveKLController",
    "AutoModelForCausalLMWithValueHead",
    "AutoModelForSeq2SeqLMWithValueHead",
    "FixedKLController",
    "LengthSampler",
    "PPOConfig",
    "PPOTrainer",
    "PreTrainedModelWrapper",
    "create_reference_model",
    "logprobs_from_logits",
    "respond_to_batch",
    "set_seed",
]
