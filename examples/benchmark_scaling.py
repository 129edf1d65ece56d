"""How this package's time and memory scale, and what its design choices are worth.

    python examples/benchmark_scaling.py                  # everything
    python examples/benchmark_scaling.py shared engines

Each measurement runs in a process of its own.
"""

import argparse
import contextlib
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import benchmark
import psutil
import pyarrow
import torch
from benchmark import DISTILGPT2, RAGGED, Workload, now
from datasets import Dataset
from transformers import TrainerCallback

from hf_ppo_ext import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer

VOCAB = benchmark.WORKLOADS["vocab"]


class Stopwatch(TrainerCallback):
    def __init__(self):
        self.marks = []

    def on_train_begin(self, *args, **kwargs):
        self.marks.append(now())

    on_step_end = on_train_begin

    def median(self):
        """Seconds per update, without the first, which also allocates the optimizer's state."""
        return statistics.median(end - start for start, end in itertools.pairwise(self.marks[1:]))


def timed_training(inputs, *callbacks):
    watch = Stopwatch()
    trainer = PPOTrainer(**inputs, callbacks=[watch, *callbacks])
    trainer.train()
    return trainer, {"seconds per update": watch.median(), "peak GiB": benchmark.peak_gib()}


def uneven(folder, stops):
    """Token 0 gets a probability of 1 in 12, so as the stop token it gives lengths with a long tail."""
    inputs = benchmark.trainer_inputs(
        VOCAB._replace(prompt_lengths=[8] * 32), PPOConfig, folder, 3, stop_token_id=0 if stops else None
    )
    head = torch.nn.Linear(64, 151_936)
    head.weight, head.bias.data = inputs["model"].lm_head.weight, torch.zeros(151_936)
    head.bias.data[0] = 0.7 * torch.tensor(151_936 / 11).log()
    inputs["model"].lm_head = head
    trainer, result = timed_training(inputs)
    lengths = [line["objective/response_length"] for line in trainer.state.log_history[1:-1]]
    return result | {"mean response": sum(lengths) / len(lengths), "longest allowed": VOCAB.response}


def rollout(folder, episodes):
    workload = VOCAB._replace(prompt_lengths=RAGGED * (episodes // len(RAGGED)), response=16)
    return timed_training(
        benchmark.trainer_inputs(workload, PPOConfig, folder, 2, local_rollout_forward_batch_size=16)
    )[1]


def long_run(folder, updates):
    resident = {}

    class Sampler(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            resident[state.global_step] = psutil.Process().memory_info().rss / 2**30

    workload = VOCAB._replace(prompt_lengths=RAGGED[::4], micro_batch=4, response=4)
    timed_training(benchmark.trainer_inputs(workload, PPOConfig, folder, updates), Sampler())
    return {f"resident GiB after {step}": resident[step] for step in (updates // 10, updates // 2, updates)}


def large_dataset(folder, rows):
    path, schema = Path(folder) / "prompts.arrow", pyarrow.schema({"prompt": pyarrow.string()})
    with pyarrow.ipc.new_stream(str(path), schema) as writer:
        for start in range(0, rows, 1000):
            writer.write(
                pyarrow.table({"prompt": [f"Prompt {start + row}. " + "And so on. " * 20 for row in range(1000)]})
            )
    inputs = benchmark.trainer_inputs(VOCAB._replace(prompt_lengths=[8] * 8, response=4), PPOConfig, folder, 1)
    inputs["train_dataset"], watch = Dataset.from_file(str(path)).shuffle(seed=0), Stopwatch()
    before, start = psutil.Process().memory_info(), now()
    trainer = PPOTrainer(**inputs, callbacks=[watch])
    after = psutil.Process().memory_info()
    trainer.train()
    private = (after.rss - getattr(after, "shared", 0)) - (before.rss - getattr(before, "shared", 0))
    sizes = {"dataset MiB": path.stat().st_size / 2**20, "MiB that the constructor adds": private / 2**20}
    return {"seconds to the end of the first update": watch.marks[1] - start} | sizes


def shared(folder, is_shared):
    inputs = benchmark.trainer_inputs(Workload(DISTILGPT2, [8] * 16, 16, 24, 2), PPOConfig, folder, 3)
    if is_shared:
        inputs |= {"model": AutoModelForCausalLMWithValueHead(inputs["model"]), "value_model": None}
    return timed_training(inputs)[1]


def engines(folder, engine):
    """Sampling alone, for the prompts of the `ragged` workload."""
    inputs = benchmark.trainer_inputs(benchmark.WORKLOADS["ragged"], PPOConfig, folder, 1, **benchmark.ENGINES[engine])
    trainer, times = PPOTrainer(**inputs), []
    for _ in range(2):
        start = now()
        trainer.generate(list(inputs["train_dataset"]["input_ids"]))
        times.append(now() - start)
    return {"seconds": min(times)}


def groups(folder, size):
    """Sampling alone: 24 tokens after each of 8 copies of 4 prompts of 256 tokens, as groups of `size`."""
    workload = Workload(benchmark.WORKLOADS["lora"].model, [256] * 4, 4, 24, 1)
    args = PPOConfig(folder, per_device_train_batch_size=32, num_generations=size, kl_coef=0.0, use_cpu=True)
    trainer, times = PPOTrainer(args, benchmark.load_tokenizer(workload), workload.model), []
    queries = [ids for ids in benchmark.random_prompts(workload.prompt_lengths)["input_ids"] for _ in range(8)]
    for _ in range(3):
        start = now()
        trainer.generate(queries, max_new_tokens=workload.response)
        times.append(now() - start)
    return {"seconds": statistics.median(times), "fastest": min(times), "slowest": max(times)}


def turns(folder, count):
    """Sampling alone: 16 episodes of so many turns, each of 8 tokens and an observation of about as many."""
    workload, finished = Workload(benchmark.WORKLOADS["lora"].model, [], 16, 8, 1), []

    class Endless:
        def reset(self, seed, options):
            return "Go on.", {}

        def step(self, action):
            return "Go on.", 0.0, False, False, {}

    def stopwatch(completions):
        finished.append(now())
        raise KeyboardInterrupt

    tokenizer = benchmark.load_tokenizer(workload)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}\n\n{% endfor %}Your turn:"
    limits = {"max_turns": count, "max_turn_length": 8, "response_length": 20 * count, "per_device_eval_batch_size": 16}
    args = PPOConfig(folder, max_steps=1, kl_coef=0.0, use_cpu=True, **limits)
    trainer, times = PPOTrainer(args, tokenizer, workload.model, gym_factory=Endless, reward_funcs=stopwatch), []
    for _ in range(3):
        start = now()
        with contextlib.suppress(KeyboardInterrupt):
            trainer.evaluate([{}] * 16)
        times.append(finished[-1] - start)
    return {"seconds": statistics.median(times), "fastest": min(times), "slowest": max(times)}


MEASUREMENTS = {
    uneven: [False, True],
    rollout: [16, 160],
    long_run: [200],
    large_dataset: [1_000_000],
    shared: [False, True],
    engines: ["builtin", "batching"],
    groups: [1, 8],
    turns: [3, 30],
}


def main():
    by_name = {measure.__name__: measure for measure in MEASUREMENTS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(by_name)}")
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if set(options.names) - set(by_name):
        parser.error(f"Choose from {', '.join(by_name)}.")
    for name in options.names or by_name:
        if options.worker is not None:
            with tempfile.TemporaryDirectory() as folder:
                print(json.dumps(by_name[name](folder, options.worker)))
            return
        for case in MEASUREMENTS[by_name[name]]:
            output = subprocess.check_output([sys.executable, __file__, name, "--worker", json.dumps(case)], text=True)
            result = json.loads(output.splitlines()[-1])
            print(f"{name}({case}): " + ", ".join(f"{key} {value:.2f}" for key, value in result.items()), flush=True)


if __name__ == "__main__":
    main()
