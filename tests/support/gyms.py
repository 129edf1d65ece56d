"""A game that a random policy can play."""

import os
import random

from tests.support import tiny


class Counter:
    """Lasts for 2 to 5 turns, with observations of any length, and pays for long actions and by chance."""

    def reset(self, seed, options):
        self.generator = random.Random(seed)
        self.left = self.generator.randint(2, 5)
        return self.observation(), {}

    def observation(self):
        return tiny.text(self.generator.choices(range(6, 32), k=self.generator.randint(1, 6)))

    def step(self, action):
        self.left -= 1
        return self.observation(), len(action) / 10 + random.random(), not self.left, False, {}


def trainer(folder, **overrides):
    settings = {"gym_factory": Counter, "train_dataset": None, "reward_funcs": None, "temperature": 3.0}
    return tiny.trainer(folder, **settings | {"max_turn_length": 4, "response_length": 70} | overrides)


def two_updates(folder):
    """The weights and the metrics, on however many processes."""
    size = 4 // int(os.environ.get("WORLD_SIZE", 1))
    result = trainer(folder, per_device_train_batch_size=size, eval_dataset=[{}] * 3, **tiny.SGD)
    result.train()
    metrics = tiny.logs(result)[-1] | result.evaluate()
    return tiny.weights(result.model), [metrics[name] for name in ("turns", "objective/scores", "eval_score")]
