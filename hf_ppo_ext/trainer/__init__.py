"""The trainer. Only this folder touches private members of `transformers.Trainer`."""

from .ppo import PPOTrainer

__all__ = ["PPOTrainer"]
