"""A run that resumes where it can: `python -m tests.support.killable_job FOLDER UPDATES`."""

import sys
from pathlib import Path

from tests.support import tiny


def build(folder, updates):
    settings = {"save_steps": 1, "save_total_limit": 2, "save_value_model": True, "logging_strategy": "no"}
    return tiny.trainer(folder, max_steps=updates, learning_rate=1e-3, kl_target=1.0, **settings)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    trainer = build(folder, int(sys.argv[2]))
    trainer.add_callback(tiny.on_step_end(lambda state: print("about to save", flush=True)))
    trainer.train(any(folder.glob("checkpoint-*")))
    trainer.save_model()
