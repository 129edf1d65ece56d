"""What rollouts that are one update old cost in learning, on FrozenLake 8×8 as compare_grpo.py plays it.

python examples/staleness.py
"""

import tempfile

import torch
from compare_grpo import DEFAULTS, TASKS, mean_and_end, train

RATE, SEEDS = 3e-3, range(5)

if __name__ == "__main__":
    torch.set_num_threads(1)
    for staleness in (0, 1):
        with tempfile.TemporaryDirectory() as folder:
            runs = [
                train(TASKS["lake"], DEFAULTS, RATE, n, folder, num_ppo_epochs=1, max_staleness=staleness)
                for n in SEEDS
            ]
        print(f"max_staleness={staleness}: mean | end: {mean_and_end([run['rewards'] for run in runs])}")
