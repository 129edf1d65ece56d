"""What each of two processes runs for test_processes.py."""

import sys
from pathlib import Path

import torch

from tests.classic import parts
from tests.support import tiny

ONE_STEP = {"mini_batch_size": 2, "gradient_accumulation_steps": 2}


def main(folder):
    trainer = parts.with_sgd(**ONE_STEP)
    rank = trainer.accelerator.process_index
    stats = trainer.step(*parts.episodes(rank))
    seen = {"one step": (tiny.weights(trainer.model.module), stats)}
    try:
        trainer.step(*parts.episodes()[:2], [0.0, 0.0, 0.0, torch.nan if rank else 0.0])
    except (RuntimeError, ValueError) as error:
        seen["error"] = str(error)

    settings = {"use_score_scaling": True, "early_stopping": True, "target_kl": 0.01, "ppo_epochs": 3}
    settings |= {"log_with": "wandb", "tracker_kwargs": {"wandb": {"dir": folder}}, "gradient_checkpointing": True}
    trainer = parts.trainer(model=parts.model(lora=True), dataset=parts.dataset(26), **settings)
    seen["start"] = tiny.weights(trainer.model.module)
    seen["steps"] = [
        (batch["label"], rewards, stats["objective/kl_coef"]) for batch, rewards, stats in parts.loop(trainer)
    ]
    seen |= {"end": tiny.weights(trainer.model.module), "running": tuple(trainer.running)}
    if trainer.accelerator.is_main_process:  # alone, as scripts do
        trainer.save_pretrained(folder / "out", save_value_model=True)
        run = trainer.accelerator.get_tracker("wandb", unwrap=True)
        seen["wandb"] = dict(run.config), run.summary["env/reward_mean"]
    torch.save(seen, folder / f"{rank}.pt")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
