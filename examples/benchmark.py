"""Time one PPO update under TRL 1.12 and under this package, on the same models, prompts and settings.

    python examples/benchmark.py                    # all workloads
    python examples/benchmark.py ragged lora

Each trainer runs in a process of its own, on CUDA if there is one. TRL 1.12 is installed into a temporary folder,
unless --trl_path names one that holds it.
"""

import argparse
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Qwen2Config,
    TrainerCallback,
)

DISTILGPT2 = "distilbert/distilgpt2"
RAGGED = [8, 11, 13, 13, 15, 17, 20, 23, 27, 31, 37, 43, 58, 73, 102, 152]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Workload(NamedTuple):
    model: str | None  # None is a small random model with a large vocabulary
    prompt_lengths: list[int]
    micro_batch: int
    response: int
    epochs: int
    lora: bool = False


WORKLOADS = {
    "short": Workload(DISTILGPT2, [8] * 16, 16, 24, 4),
    "ragged": Workload(DISTILGPT2, RAGGED, 8, 24, 2),
    "lora": Workload("HuggingFaceTB/SmolLM2-135M-Instruct", [9, 13, 16, 21, 29, 41, 65, 117], 4, 24, 2, lora=True),
    "vocab": Workload(None, RAGGED * 2, 8, 64, 1),
}


def load(workload, auto_class, **settings):
    torch.manual_seed(0)
    if workload.model is not None:
        return auto_class.from_pretrained(workload.model, dtype=torch.float32, **settings)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    return auto_class.from_config(Qwen2Config(vocab_size=151_936, num_hidden_layers=2, **sizes, **settings))


def random_prompts(lengths):
    generator = torch.Generator().manual_seed(0)
    return Dataset.from_dict({"input_ids": [torch.randint(100, 20_000, (n,), generator=generator) for n in lengths]})


def load_tokenizer(workload):
    tokenizer = AutoTokenizer.from_pretrained(workload.model or DISTILGPT2, padding_side="left")
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})  # not EOS, so that no response stops early
    return tokenizer


def trainer_inputs(workload, config_class, folder, updates, **settings):
    episodes = len(workload.prompt_lengths)
    args = config_class(
        output_dir=folder,
        per_device_train_batch_size=workload.micro_batch,
        gradient_accumulation_steps=episodes // workload.micro_batch,
        total_episodes=episodes * updates,
        response_length=workload.response,
        num_ppo_epochs=workload.epochs,
        num_sample_generations=0,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=DEVICE == "cpu",
        bf16=DEVICE == "cuda",
        **settings,
    )
    return {
        "args": args,
        "processing_class": load_tokenizer(workload),
        "model": load(workload, AutoModelForCausalLM),
        "ref_model": None,
        "reward_model": load(workload, AutoModelForSequenceClassification, num_labels=1),
        "value_model": load(workload, AutoModelForSequenceClassification, num_labels=1),
        "train_dataset": random_prompts(workload.prompt_lengths),
        "peft_config": LoraConfig(r=16, task_type="CAUSAL_LM") if workload.lora else None,
    }


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_gib():
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


class Stopwatch(TrainerCallback):
    def __init__(self):
        self.marks = []

    def on_train_begin(self, *args, **kwargs):
        self.marks.append(now())

    on_step_end = on_train_begin

    def seconds(self):
        return [end - start for start, end in itertools.pairwise(self.marks)]


def median(seconds):
    """Without the first update, which also allocates the optimizer's state."""
    return statistics.median(seconds[1:])


def run_ours(workload, folder, updates):
    from hf_ppo_ext import PPOConfig, PPOTrainer

    watch, inputs = Stopwatch(), trainer_inputs(workload, PPOConfig, folder, updates)
    flops = needed_flops(workload, inputs["model"])
    trainer = PPOTrainer(**inputs, callbacks=[watch])
    trainer.train()
    lines = [line for line in trainer.state.log_history if "time/sample" in line]
    sample = [line["time/sample"] for line in lines]
    score = [line["time/score"] + line["time/appraise"] for line in lines]
    return {**summary(watch.seconds(), sample, score), "flops": flops}


def run_trl(workload, folder, updates):
    from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer

    def finish_times(name):
        function, times = getattr(ppo_trainer, name), []

        def timed(*args, **kwargs):
            result = function(*args, **kwargs)
            times.append(now())
            return result

        setattr(ppo_trainer, name, timed)
        return times

    sampled, scored = finish_times("batch_generation"), finish_times("masked_whiten")
    watch = Stopwatch()
    PPOTrainer(**trainer_inputs(workload, PPOConfig, folder, updates), callbacks=[watch]).train()
    sample = [end - start for start, end in zip(watch.marks, sampled, strict=False)]
    return summary(watch.seconds(), sample, [end - start for start, end in zip(sampled, scored, strict=True)])


def summary(total, sample, score):
    optimise = [whole - first - second for whole, first, second in zip(total, sample, score, strict=True)]
    phases = {"update": total, "sample": sample, "score": score, "optimise": optimise}
    return {name: median(seconds) for name, seconds in phases.items()} | {"peak": peak_gib()}


def needed_flops(workload, policy):
    """Matrix FLOPs on real tokens: a forward pass takes 2 per weight and token, and a backward pass twice that."""
    head = policy.get_output_embeddings().weight.numel()
    layers = sum(weight.numel() for name, weight in policy.named_parameters() if weight.ndim == 2 and is_layer(name))
    responses = workload.response * len(workload.prompt_lengths)
    backbone_pass = 2 * layers * (sum(workload.prompt_lengths) + responses)
    policy_pass = backbone_pass + 2 * head * responses
    rollout = 2 * policy_pass + backbone_pass  # sampling, the reference and the reward. The first epoch gives values.
    return rollout + workload.epochs * ((2 if workload.lora else 3) * policy_pass + 3 * backbone_pass)


def is_layer(name):
    return any(part.isdigit() for part in name.split("."))


def matmul_rate():
    size, dtype = (8192, torch.bfloat16) if DEVICE == "cuda" else (2048, torch.float32)
    left, right, result = (torch.randn(size, size, device=DEVICE, dtype=dtype) for _ in range(3))
    times = []
    for _ in range(10):
        start = now()
        torch.mm(left, right, out=result)
        times.append(now() - start)
    return 2 * size**3 / min(times)


def in_new_process(script, *arguments, **environment):
    """Run a script whose last line of output is JSON."""
    command = [sys.executable, script, *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return json.loads(result.stdout.splitlines()[-1])


def compare(names, updates, trl_path):
    rate = matmul_rate()
    hardware = torch.cuda.get_device_name() if DEVICE == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{hardware}, {rate / 1e9:.0f} GFLOP/s. Median seconds of {updates - 1} updates after the first.\n")
    print("workload  trainer    update  sample   score  optimise  peak GiB")
    for name in names:
        arguments = (__file__, name, "--updates", updates, "--worker")
        theirs = in_new_process(*arguments, "trl", PYTHONPATH=trl_path)
        ours = in_new_process(*arguments, "ours")
        for label, result in (("TRL 1.12", theirs), ("ours", ours)):
            figures = "{update:7.2f} {sample:7.2f} {score:7.2f} {optimise:9.2f} {peak:9.2f}".format(**result)
            print(f"{name:9} {label:9} {figures}")
        speed_up, memory = theirs["update"] / ours["update"], ours["peak"] / theirs["peak"]
        print(
            f"{'':9} {speed_up:.2f}× as fast in {memory:.2f}× the memory. Floor: {ours['flops'] / rate:.2f} s\n",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--updates", type=int, default=3)
    parser.add_argument("--trl_path", help="a folder made by: pip install --no-deps --target FOLDER trl==1.12.0")
    parser.add_argument("--worker", choices=["ours", "trl"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if set(options.workloads) - set(WORKLOADS) or options.updates < 2:
        parser.error(f"Choose from {', '.join(WORKLOADS)}, and at least 2 updates.")
    with tempfile.TemporaryDirectory() as folder:
        if options.worker:
            run = run_ours if options.worker == "ours" else run_trl
            print(json.dumps(run(WORKLOADS[options.workloads[0]], folder, options.updates)))
            return
        if options.trl_path is None:
            install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, "trl==1.12.0"]
            subprocess.run(install, check=True)
        compare(options.workloads or list(WORKLOADS), options.updates, options.trl_path or folder)


if __name__ == "__main__":
    main()
