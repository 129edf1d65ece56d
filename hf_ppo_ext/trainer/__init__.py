"""The trainer. Only its bridge touches private members of `transformers.Trainer`."""

from .ppo import PPOTrainer

__all__ = ["PPOTrainer"]
