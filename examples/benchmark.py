"""Time one PPO update under TRL 1.12 and under this package, on the same models, prompts and settings.

    python examples/benchmark.py                    # all workloads
    python examples/benchmark.py ragged lora
    python examples/benchmark.py --gpu              # bf16, a random model of Qwen2.5-0.5B's shape, no download
    python examples/benchmark.py --no_trl --baseline ../other-checkout
    python examples/benchmark.py --critics          # the default critic against no critic, and against GRPO
    python examples/benchmark.py images             # SmolVLM-256M on new images in each update, against GRPO
    python examples/benchmark.py judge --slow_judge # max_staleness=1 against 0, with a reward function that waits

Each trainer has a process of its own, on the CPU unless --gpu. They take turns update by update, so that a machine's
drift hits all alike, and all get the same allocator. TRL 1.12 is installed into a temporary folder, unless --trl_path
names one that holds it. With --gpu, prompts change from update to update, responses stop at random lengths, and trl's
GRPOTrainer is timed too: with groups of eight, and no critic or reference.
"""

import argparse
import functools
import importlib.util
import itertools
import json
import math
import os
import random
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
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerFast,
    PrinterCallback,
    Qwen2Config,
    TrainerCallback,
)

DISTILGPT2 = "distilbert/distilgpt2"
RAGGED = [8, 11, 13, 13, 15, 17, 20, 23, 27, 31, 37, 43, 58, 73, 102, 152]
SMALL = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 2}
HALF_BILLION = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_hidden_layers": 24}
# This package makes glibc keep freed memory while it trains on a CPU. These do the same for any trainer.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
REPORT = "report "
IMAGE_GROUP = 4  # responses to each image
EOS, EOS_SPREAD = 2, 4.0  # its id, and the standard deviation of its logit


class Workload(NamedTuple):
    model: str | dict  # an id, or the sizes of a random Qwen2
    prompt_lengths: list[int]
    micro_batch: int
    response: int
    epochs: int
    lora: bool = False
    gpu: bool = False


WORKLOADS = {
    "short": Workload(DISTILGPT2, [8] * 16, 16, 24, 4),
    "ragged": Workload(DISTILGPT2, RAGGED, 8, 24, 2),
    "lora": Workload("HuggingFaceTB/SmolLM2-135M-Instruct", [9, 13, 16, 21, 29, 41, 65, 117], 4, 24, 2, lora=True),
    "vocab": Workload(SMALL, RAGGED * 2, 8, 64, 1),
    "judge": Workload(SMALL | {"vocab_size": 20_000, "hidden_size": 128}, RAGGED * 2, 8, 16, 4),
    "images": Workload("HuggingFaceTB/SmolVLM-256M-Instruct", [0] * 8, 8, 8, 1, lora=True),
}
GPU_WORKLOADS = {
    "chat": Workload(HALF_BILLION | {"tie_word_embeddings": True}, RAGGED * 4, 8, 128, 2, gpu=True),
    "tiny": Workload(SMALL | {"vocab_size": 20_000}, RAGGED[:4], 2, 4, 1, gpu=True),  # only to try the script
}
ENGINES = {"builtin": {}, "batching": {"use_transformers_continuous_batching": True}, "vllm": {"use_vllm": True}}
CRITICS = {"probe": {}, "no critic": {"vf_coef": 0.0}}


def load(workload, auto_class, **settings):
    torch.manual_seed(0)
    if isinstance(workload.model, str):
        return auto_class.from_pretrained(workload.model, dtype=torch.float32, **settings)
    sizes = {"vocab_size": 151_936, "num_key_value_heads": 2, "max_position_embeddings": 1024, **workload.model}
    return auto_class.from_config(Qwen2Config(**sizes, **settings))


def load_policy(workload):
    """On a GPU, EOS's logit varies enough to end responses early, so that shapes differ as they do in a real run."""
    policy = load(workload, AutoModelForCausalLM)
    if workload.gpu:
        end = policy.lm_head.weight.data[EOS]
        end *= EOS_SPREAD / end.norm()
        policy.generation_config.eos_token_id = EOS
    return policy


def changing_lengths(workload, updates):
    generator = random.Random(0)
    return [length + generator.randrange(length) for _ in range(updates) for length in workload.prompt_lengths]


def random_prompts(lengths):
    generator = torch.Generator().manual_seed(0)
    return Dataset.from_dict({"input_ids": [torch.randint(100, 20_000, (n,), generator=generator) for n in lengths]})


def load_tokenizer(workload):
    if workload.gpu or workload is WORKLOADS["judge"]:
        words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(20_000)}, unk_token="w0"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w1", eos_token="w2", padding_side="left")
    name = workload.model if isinstance(workload.model, str) else DISTILGPT2
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})  # not EOS, so that no response stops early
    return tokenizer


def trainer_inputs(workload, config_class, folder, updates, with_models=True, **settings):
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
        use_cpu=not workload.gpu,
        bf16=workload.gpu,
        stop_token="eos" if workload.gpu else None,
        **settings,
    )
    roles = ("reward_model", "value_model") if with_models else ()
    return {
        "args": args,
        "processing_class": load_tokenizer(workload),
        "model": load_policy(workload),
        "ref_model": None,
        **{role: load(workload, AutoModelForSequenceClassification, num_labels=1) for role in roles},
        "train_dataset": random_prompts(
            changing_lengths(workload, updates) if workload.gpu else workload.prompt_lengths
        ),
        "peft_config": LoraConfig(r=16, task_type="CAUSAL_LM") if workload.lora else None,
    }


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_gib():
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


class TakingTurns(TrainerCallback):
    """Before each update, waits for a line on standard input. After it, prints a report."""

    def __init__(self, inputs):
        self.dtypes = set()
        for role in inputs.keys() & {"model", "reward_model", "value_model"}:
            layer = next(module for name, module in inputs[role].named_modules() if name.endswith(("up_proj", "c_fc")))
            layer.register_forward_hook(lambda _layer, _inputs, output, seen=self.dtypes: seen.add(str(output.dtype)))

    def on_train_begin(self, *args, **kwargs):
        self.report({})

    def report(self, figures):
        figures["dtypes"] = sorted(self.dtypes)
        print(f"\n{REPORT}{json.dumps(figures)}", flush=True)
        if not sys.stdin.readline():
            sys.exit()
        self.start = now()


def rule(completion_ids, **kwargs):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def rule_inputs(workload, config_class, folder, updates, **settings):
    """The inputs of a run with a rule as its reward, and so with no reward model, value model or KL term."""
    inputs = trainer_inputs(workload, config_class, folder, updates, with_models=False, kl_coef=0.0, **settings)
    inputs["args"].stop_token = "none"
    return inputs | {"reward_funcs": rule}


def image_inputs(workload, updates):
    """What both trainers get for `images`. No image comes twice, so that we gain nothing from earlier rollouts."""
    from images import make_dataset, small_processor

    return {
        "model": load(workload, AutoModelForImageTextToText),
        "processing_class": small_processor(),
        "reward_funcs": rule,
        "train_dataset": make_dataset(updates * len(workload.prompt_lengths) // IMAGE_GROUP, random.Random(0)),
        "peft_config": LoraConfig(r=16, target_modules=r".*text_model.*\.[qv]_proj", task_type="CAUSAL_LM"),
    }


def run_ours(workload, folder, updates, engine):
    from hf_ppo_ext import PPOConfig, PPOTrainer

    class Turns(TakingTurns):
        def on_step_end(self, *args, **kwargs):
            self.end = now()

        def on_log(self, args, state, control, logs, **kwargs):
            phases = {"sample": logs["time/sample"], "score": logs["time/score"] + logs["time/appraise"]}
            self.report({"update": self.end - self.start, "peak": peak_gib()} | phases)

    if workload is WORKLOADS["images"]:
        sizes = {"per_device_train_batch_size": workload.micro_batch, "response_length": workload.response}
        sizes |= {"num_generations": IMAGE_GROUP, "num_ppo_epochs": workload.epochs, "max_steps": updates}
        quiet = {"num_sample_generations": 0, "save_strategy": "no", "disable_tqdm": True}
        args = PPOConfig(folder, kl_coef=0.0, stop_token="none", use_cpu=True, **sizes, **quiet)
        inputs = image_inputs(workload, updates) | {"args": args}
    elif engine in CRITICS:
        inputs = rule_inputs(workload, PPOConfig, folder, updates, **CRITICS[engine])
    else:
        inputs = trainer_inputs(workload, PPOConfig, folder, updates, **ENGINES[engine])
    PPOTrainer(**inputs, callbacks=[Turns(inputs)]).train()


def run_grpo(workload, folder, updates):
    from trl import GRPOConfig, GRPOTrainer

    class Turns(TakingTurns):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step % workload.epochs == 0:
                self.report({"update": now() - self.start, "peak": peak_gib(), "sample": math.nan, "score": math.nan})

    episodes, has_images = len(workload.prompt_lengths), workload is WORKLOADS["images"]
    group = IMAGE_GROUP if has_images else min(8, episodes)
    sizes = {"per_device_train_batch_size": workload.micro_batch, "num_generations": group}
    sizes |= {"gradient_accumulation_steps": episodes // workload.micro_batch, "num_iterations": workload.epochs}
    sizes |= {"max_completion_length": workload.response, "max_steps": updates * workload.epochs}
    quiet = {"save_strategy": "no", "disable_tqdm": True, "gradient_checkpointing": False}
    lengths = {} if workload.gpu else {"generation_kwargs": {"min_new_tokens": workload.response}}
    args = GRPOConfig(folder, temperature=0.7, bf16=workload.gpu, use_cpu=not workload.gpu, **sizes, **quiet, **lengths)
    if has_images:
        inputs = image_inputs(workload, updates)
        GRPOTrainer(args=args, **inputs, callbacks=[Turns(inputs)]).train()
        return
    tokenizer = load_tokenizer(workload)
    prompts = random_prompts(changing_lengths(workload, updates) if workload.gpu else workload.prompt_lengths)
    texts, policy = tokenizer.batch_decode(list(prompts["input_ids"])), load_policy(workload)
    judge = load(workload, AutoModelForSequenceClassification, num_labels=1) if workload.gpu else rule
    if not workload.gpu:
        tokenizer.pad_token = tokenizer.eos_token  # the added one has no embedding
    parts = {
        "processing_class": tokenizer,
        "reward_processing_classes": tokenizer if workload.gpu else None,
        "peft_config": LoraConfig(r=16, task_type="CAUSAL_LM") if workload.lora else None,
        "callbacks": [Turns({"model": policy})],
    }
    GRPOTrainer(policy, judge, args, Dataset.from_dict({"prompt": texts}), **parts).train()


def time_slow_judge(workload, folder, updates):
    """Print how much `max_staleness=1` gains when the reward function waits as long as an update trains."""
    from hf_ppo_ext import PPOConfig, PPOTrainer

    def timed(staleness, wait):
        ends = []

        class Clock(TrainerCallback):
            def on_step_end(self, *args, **kwargs):
                ends.append(now())

        inputs = trainer_inputs(workload, PPOConfig, folder, updates + 1, max_staleness=staleness)
        inputs |= {"reward_funcs": lambda prompts: time.sleep(wait) or [0.0] * len(prompts), "callbacks": [Clock()]}
        trainer = PPOTrainer(**inputs)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        training = [line["time/appraise"] + line["time/optimise"] for line in trainer.state.log_history[1:-1]]
        # The first update also collects its own rollout, and the last collects none.
        return [after - before for before, after in itertools.pairwise(ends[:-1])], statistics.median(training)

    wait = timed(0, 0)[1]
    plain, ahead = (timed(staleness, wait)[0] for staleness in (0, 1))
    print(f"The judge waits {wait:.2f} s. An update takes {spread(plain)} s, and one step ahead {spread(ahead)} s:")
    print(f"{statistics.median(plain) / statistics.median(ahead):.2f} times as fast")


def run_trl(workload, folder, updates):
    from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer

    finished = {}

    def note_the_end_of(name):
        function = getattr(ppo_trainer, name)

        def timed(*args, **kwargs):
            result = function(*args, **kwargs)
            finished[name] = now()
            return result

        setattr(ppo_trainer, name, timed)

    class Turns(TakingTurns):
        def on_step_end(self, *args, **kwargs):
            sampled, scored = finished["batch_generation"], finished["masked_whiten"]
            phases = {"sample": sampled - self.start, "score": scored - sampled}
            self.report({"update": now() - self.start, "peak": peak_gib()} | phases)

    inputs = trainer_inputs(workload, PPOConfig, folder, updates)
    if workload.gpu:  # TRL 1.12 ignores bf16=True
        for name in ("batch_generation", "forward", "get_reward"):
            autocast = torch.autocast(inputs["args"].device.type, torch.bfloat16)
            setattr(ppo_trainer, name, autocast(getattr(ppo_trainer, name)))
    note_the_end_of("batch_generation")
    note_the_end_of("masked_whiten")
    PPOTrainer(**inputs, callbacks=[Turns(inputs)]).train()


class Worker:
    """A trainer in a process of its own, with the folder `path` first on its import path."""

    def __init__(self, arguments, trainer, path):
        command = [sys.executable, __file__, *arguments, "--worker", trainer]
        paths = os.pathsep.join(filter(None, (path, os.environ.get("PYTHONPATH"))))
        environment = os.environ | ALLOCATOR | {"PYTHONPATH": paths}
        self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(command, env=environment, stdin=-1, stdout=-1, stderr=self.errors, text=True)

    def read_report(self):
        for line in self.process.stdout:
            if line.startswith(REPORT):
                return json.loads(line.removeprefix(REPORT))
        self.errors.seek(0)
        sys.exit(self.errors.read())

    def update(self):
        print(file=self.process.stdin, flush=True)
        return self.read_report()


def measure(arguments, trainers, updates):
    """Each trainer's reports, without the first update's, which also allocates the optimizer's state."""
    workers = {label: Worker(arguments, kind, path) for label, (kind, path) in trainers.items()}
    for worker in workers.values():
        worker.read_report()
    rounds = [{label: worker.update() for label, worker in workers.items()} for _ in range(updates)]
    for worker in workers.values():
        worker.process.communicate()
    return {label: [reports[label] for reports in rounds[1:]] for label in workers}


def spread(numbers):
    return f"{statistics.median(numbers):.2f} ({min(numbers):.2f} to {max(numbers):.2f})"


def compare(name, engine, rivals, options):
    arguments = [name, f"--updates={options.updates}", *([f"--preload={options.preload}"] if options.preload else [])]
    results = measure(arguments, {**rivals, engine: (engine, None)}, options.updates)
    dtypes = {label: reports[-1]["dtypes"] for label, reports in results.items()}
    if len({*map(tuple, dtypes.values())}) > 1:
        sys.exit(f"The trainers compute in different precisions: {dtypes}")
    for label, reports in results.items():
        sample, score = (statistics.median(report[phase] for report in reports) for phase in ("sample", "score"))
        seconds, peak = spread([report["update"] for report in reports]), reports[-1]["peak"]
        print(f"{name:9} {label:9} {seconds:24} {sample:6.2f} {score:6.2f} {peak:9.2f}  {', '.join(dtypes[label])}")
    for label in rivals:
        pairs = list(zip(results[label], results[engine], strict=True))
        speed_up = spread([theirs["update"] / ours["update"] for theirs, ours in pairs])
        memory = pairs[-1][1]["peak"] / pairs[-1][0]["peak"]
        print(f"{'':9} {speed_up} times as fast as {label}, in {memory:.2f} times the memory", flush=True)


def main():
    known = WORKLOADS | GPU_WORKLOADS
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; with --gpu, chat or tiny")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument(
        "--engines", nargs="+", choices=ENGINES, help="default: builtin, and on CUDA all that are there"
    )
    parser.add_argument("--updates", type=int, default=4)
    parser.add_argument("--trl_path", help="a folder made by: pip install --no-deps --target FOLDER trl==1.12.0")
    parser.add_argument("--no_trl", action="store_true", help="leave TRL 1.12 out")
    parser.add_argument("--critics", action="store_true", help="time the default critic, no critic and GRPO")
    parser.add_argument("--slow_judge", action="store_true", help="time max_staleness, and no other trainer")
    parser.add_argument("--baseline", help="another checkout of this package to compare with")
    parser.add_argument("--preload", help="a module for each process to import first, such as a device's plug-in")
    parser.add_argument("--worker", choices=[*ENGINES, *CRITICS, "trl", "grpo"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    allowed = known if options.worker else GPU_WORKLOADS if options.gpu else WORKLOADS
    if set(options.workloads) - set(allowed) or options.updates < 2:
        parser.error(f"Choose from {', '.join(allowed)}, and at least 2 updates.")
    on_cuda = options.gpu and torch.cuda.is_available()
    if options.gpu and not (on_cuda or options.preload):
        parser.error("--gpu needs CUDA.")
    with tempfile.TemporaryDirectory() as folder:
        if options.worker:
            if options.preload:
                importlib.import_module(options.preload)
            run = {"trl": run_trl, "grpo": run_grpo}.get(
                options.worker, functools.partial(run_ours, engine=options.worker)
            )
            run(known[options.workloads[0]], folder, options.updates)
            return
        if options.slow_judge:
            time_slow_judge(
                known[(options.workloads or ["chat" if options.gpu else "judge"])[0]], folder, options.updates
            )
            return
        rivals = {"baseline": ("builtin", options.baseline)} if options.baseline else {}
        rivals |= {"GRPO": ("grpo", None)} if options.gpu or options.critics else {}
        if options.critics:
            rivals["no critic"], options.engines = ("no critic", None), ["probe"]
            options.workloads = options.workloads or (["chat"] if options.gpu else ["short", "lora"])
        elif not options.no_trl and options.workloads != ["images"]:
            rivals["TRL 1.12"] = "trl", options.trl_path or folder
            if options.trl_path is None:
                install = ["install", "-q", "--no-deps", "--target", folder, "trl==1.12.0"]
                subprocess.run([sys.executable, "-m", "pip", *install], check=True)
        installed = [engine for engine in ENGINES if engine != "vllm" or importlib.util.find_spec("vllm")]
        hardware = torch.cuda.get_device_name() if on_cuda else f"{torch.get_num_threads()} CPU threads"
        print(f"{hardware}. Seconds: the median and range of {options.updates - 1} updates after the first.\n")
        print(f"workload  trainer   {'update':24} sample  score  peak GiB")
        for name in options.workloads or (["chat"] if options.gpu else [name for name in WORKLOADS if name != "judge"]):
            own_rivals = {"GRPO": ("grpo", None)} if name == "images" else rivals  # TRL 1.12's PPO takes no images
            for engine in options.engines or (installed if on_cuda else ["builtin"]):
                compare(name, engine, own_rivals, options)


if __name__ == "__main__":
    main()
