"""The trainer. Only this folder touches private members of `transformers.Trainer`.

Each file adds one job to the class of the file before it: `base`, `critics`, `optimizer`, `checkpoints`, `update`,
`evaluation`, `train_loop`, `step_loop` and `ppo`.
"""

from .ppo import PPOTrainer

__all__ = ["PPOTrainer"]
