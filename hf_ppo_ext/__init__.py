"""PPO for language models on `transformers.Trainer`."""

from .config import OnPolicyConfig, PPOConfig
from .critic.critic import Critic
from .rewards.kl_transform import KLRewardTransform
from .trainer import PPOTrainer
from .utils.version import VERSION
from .wrappers.value_head import (
    AutoModelForCausalLMWithValueHead,
    AutoModelForSeq2SeqLMWithValueHead,
    PreTrainedModelWrapper,
)
from .wrappers.wrapper import PolicyAndValueWrapper

__version__ = VERSION

__all__ = [
    "AutoModelForCausalLMWithValueHead",
    "AutoModelForSeq2SeqLMWithValueHead",
    "Critic",
    "KLRewardTransform",
    "OnPolicyConfig",
    "PPOConfig",
    "PPOTrainer",
    "PolicyAndValueWrapper",
    "PreTrainedModelWrapper",
]
