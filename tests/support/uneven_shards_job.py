"""ZeRO's shards of weights that three processes cannot split evenly.

`torchrun -m tests.support.uneven_shards_job FOLDER`
"""

import faulthandler
import os
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from hf_ppo_ext import AutoModelForCausalLMWithValueHead, PPOTrainer
from tests.support import distributed_job as job
from tests.support import tiny

CASES = [("zero3", "separate"), ("zero3", "shared"), ("zero2", "shared")]


def observe(backend, critic, folder):
    """The weights after training a new head, after a fit of the critic, and after a further step of rate 0."""
    processes, bonus = int(os.environ.get("WORLD_SIZE", 1)), 9  # far from 0, so that a head with a bias sets it too

    def reward(completion_ids):
        return [bonus + score for score in tiny.high_tokens(completion_ids)]

    settings = {"per_device_train_batch_size": 6 // processes, "response_length": 3, "adam_epsilon": 1e-3}
    args = tiny.settings(folder / "uneven", **settings, **tiny.NETWORK, **job.BACKENDS[backend](False))
    policy = AutoModelForCausalLM.from_pretrained(folder / "start" / "full")
    model = AutoModelForCausalLMWithValueHead(policy) if critic == "shared" else policy
    trainer = PPOTrainer(args, tiny.tokenizer(), model, train_dataset=tiny.prompts(), reward_funcs=reward)
    trainer.train()
    trained, bonus = job.weights(trainer.model), 14
    return trained, *job.fit_critic(trainer)[2:]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    faulthandler.dump_traceback_later(500, exit=True)
    results = {(backend, critic): observe(backend, critic, folder) for backend, critic in CASES}
    torch.save(results, folder / f"uneven-{os.environ['RANK']}.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
