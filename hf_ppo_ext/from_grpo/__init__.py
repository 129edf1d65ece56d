"""PPO under the names and defaults of trl's `GRPOConfig` and `GRPOTrainer`."""

from .config import PPOConfig
from .trainer import PPOTrainer

GRPOConfig, GRPOTrainer = PPOConfig, PPOTrainer  # so that a script changes only its import

__all__ = ["GRPOConfig", "GRPOTrainer", "PPOConfig", "PPOTrainer"]
