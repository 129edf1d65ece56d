"""The scenarios that each back end goes through: `torchrun -m tests.support.distributed_job BACKEND FOLDER`."""

import copy
import faulthandler
import functools
import os
import sys
from pathlib import Path

import torch
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from hf_ppo_ext import AutoModelForCausalLMWithValueHead, PPOTrainer, from_grpo
from hf_ppo_ext.distributed.tensors import whole_state
from tests.support import architectures, extensions, gyms, tiny, tools, vision


def zero(stage, optimizer_block):
    blocks = {"optimizer": copy.deepcopy(ADAM_BLOCK)} if optimizer_block else {}
    sizes = dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
    optimization = {"stage": stage, "reduce_bucket_size": 10_000, "stage3_param_persistence_threshold": 40}
    return {"deepspeed": {**sizes, "gradient_clipping": "auto", "zero_optimization": optimization, **blocks}}


ADAM_BLOCK = {
    "type": "AdamW",
    "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto") | {"torch_adam": True},
}
# Each back end's settings, given whether to take its less usual ones. The `lora` scenario takes those.
BACKENDS = {
    "ddp": lambda unusual: {},
    "fsdp2": lambda unusual: {
        "fsdp": True,
        "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT" if unusual else "FULL_STATE_DICT"},
    },
    "zero2": lambda unusual: zero(2, unusual),
    "zero3": lambda unusual: zero(3, unusual) | {"ds3_gather_for_generation": not unusual},
}
PLANS = {
    "ddp": ["full", "lora", "warm-up"],
    "fsdp2": ["full", "lora", "shared", "plain-family"],
    "zero2": ["full", "lora", "warm-up"],
    "zero3": ["full", "lora", "shared", "plain-family"],
}
SCENARIOS = {
    "full": {},
    "lora": {"gradient_checkpointing": True},
    "shared": {"value_warmup_steps": 1},
    "warm-up": {"value_warmup_steps": 2, "max_approx_kl": 1e-9, "num_ppo_epochs": 3},
    "plain-family": {},
}
SETTINGS = {
    "max_steps": 3,
    "response_length": 5,
    "stop_token": None,
    "stop_token_id": 9,
    "learning_rate": 3e-3,
    "adam_epsilon": 1e-3,  # or Adam would blow rounding noise up to whole steps
    "max_grad_norm": 1.0,
    "whiten_rewards": True,
    "normalize_scores": True,
    "kl_target": 0.1,
    "kl_horizon": 20,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "local_rollout_forward_batch_size": 3,
    "save_steps": 1,
    "save_value_model": True,
}
OTHER_KINDS = ("gemma3", "qwen3_moe")
PROBE = [7, 8, 9, 10]


def shard_on_cpu():
    """accelerate falls back to DDP on a CPU, though FSDP2 works there."""
    initialise = AcceleratorState.__init__

    @functools.wraps(initialise)
    def with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        initialise(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            state.fsdp_plugin = fsdp_plugin
            if state.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state.mixed_precision)

    AcceleratorState.__init__ = with_fsdp


def save_starting_models(folder):
    for family, name in (
        ("qwen2", "full"),
        ("gpt2", "lora"),
        ("llama", "shared"),
        ("gpt_neox", "warm-up"),
        ("opt", "plain-family"),
    ):
        tiny.policy(family, num_hidden_layers=1).save_pretrained(folder / "start" / name)
        tiny.classifier(family, num_hidden_layers=1).save_pretrained(folder / "start" / f"{name}-reward")


def build(backend, scenario, folder, run, reward=tiny.high_tokens, **overrides):
    """As in a user's script, the settings come first, so ZeRO-3 partitions the models while they load."""
    processes = int(os.environ.get("WORLD_SIZE", 1))
    settings = SETTINGS | SCENARIOS[scenario] | BACKENDS[backend](scenario == "lora")
    settings["gradient_accumulation_steps"] = 4 // processes
    args = tiny.settings(folder / f"{backend}-{processes}" / scenario / run, **settings | overrides)
    policy = AutoModelForCausalLM.from_pretrained(folder / "start" / scenario)
    judge = AutoModelForSequenceClassification.from_pretrained(folder / "start" / f"{scenario}-reward")
    return PPOTrainer(
        args,
        tiny.tokenizer(),
        AutoModelForCausalLMWithValueHead(policy) if scenario == "shared" else policy,
        reward_model=judge,
        reward_funcs=reward,
        train_dataset=tiny.prompts(),
        eval_dataset=tiny.prompts(5, seed=1),
        peft_config=tiny.lora() if scenario == "lora" else None,
        value_peft_config=tiny.lora() if scenario == "lora" else None,
    )


def weights(model):
    return whole_state(model.state_dict(keep_vars=True), clone=True)


def held(tensors):
    """The elements that this process really holds."""
    parts = (getattr(tensor, "ds_tensor", tensor) for tensor in tensors)
    return sum((part.to_local() if isinstance(part, DTensor) else part).numel() for part in parts)


def observe(backend, scenario, folder):
    rank, processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    prompts, bonus = [], 0

    def reward(completion_ids, **keywords):
        prompts.extend(keywords["prompts"])
        return [score + bonus for score in tiny.high_tokens(completion_ids)]

    name = f"tester/{folder.name}-{backend}-{processes}-{scenario}"
    trainer = build(backend, scenario, folder, "whole", reward, hub_model_id=name, generate_completions_steps=2)
    seen = {"before": trainer.evaluate()["eval_score"], "eval_prompts": list(prompts)}
    policies = [weights(trainer.model.policy)]
    trainer.add_callback(tiny.on_step_end(lambda state: policies.append(weights(trainer.model.policy))))
    trainer.train()
    seen["policy_moved"] = [tiny.distance(policies[0], policy) > 0 for policy in policies[1:]]
    seen |= {"weights": weights(trainer.model), "logs": tiny.logs(trainer), "eval": trainer.evaluate()["eval_score"]}
    seen |= {"repo": name, "completions": trainer.generate_completions(), "backend": trainer._run.backend.name}
    seen["active"] = (type(trainer.model_wrapped).__name__, trainer.is_fsdp_enabled, trainer.is_deepspeed_enabled)
    moments = [value for state in trainer.optimizer.state.values() for key, value in state.items() if key != "step"]
    frozen = [*trainer.reward_model.parameters(), *trainer._run.reference.parameters()]
    seen["held"] = {"trained": held(trainer.model.parameters()), "optimizer": held(moments), "frozen": held(frozen)}
    trainer.push_to_hub()
    seen["probe"] = probe(trainer)

    checkpoint = Path(trainer.args.output_dir) / "checkpoint-1"
    resumed = build(backend, scenario, folder, "resumed", reward)
    resumed.train(str(checkpoint))
    seen["resumed"] = weights(resumed.model), tiny.logs(resumed)
    if scenario in ("full", "lora", "shared"):
        bonus = 5  # something that even two steps gain on, or the fit would keep the weights that it began with
        seen["fitted"] = fit_critic(resumed)
    if scenario != "full":
        return seen

    # An uneven split: the processes hold different numbers of batches, and finish at different lengths.
    stepped = build(backend, scenario, folder, "stepped")
    share = slice(None) if processes == 1 else (slice(0, 1), slice(1, None))[rank]
    queries = tiny.ragged(8)[share]
    seen["samples"] = [response.tolist() for response in stepped.generate([[7]] * len(queries))]
    stepped.step(queries, tiny.ragged(8, seed=2, longest=8)[share], [float(score) for score in range(8)][share])
    seen["stepped"] = weights(stepped.model)

    def peaks_at_two(prompts, trainer_state, **keywords):
        return [-100.0 * abs(trainer_state.global_step - 2)] * len(prompts)

    best = build(
        backend,
        scenario,
        folder,
        "best",
        peaks_at_two,
        load_best_model_at_end=True,
        save_total_limit=1,
        eval_strategy="steps",
    )
    best.eval_dataset = tiny.prompts(2)
    at_step = {}
    best.add_callback(tiny.on_step_end(lambda state: at_step.update({state.global_step: weights(best.model)})))
    best.train()
    seen["best"] = weights(best.model), at_step[2], at_step[3]
    best.args.eval_strategy = best.args.save_strategy = "no"
    best.train()
    seen["second_run"] = tiny.column(best, "lr")
    return seen


def fit_critic(trainer):
    """The fit, the report and the weights, and the critic after a step of rate 0, which master weights would undo."""
    settings = {"batch_size": 3, "max_epochs": 1, "held_out_share": 0.3, "learning_rate": 3e-3}
    layer_decay = 0.5 if trainer.model.critic.own_networks else 1.0
    trainer.fit_critic(9, exploration_temperature=2.0, layer_decay=layer_decay, **settings)
    fit = trainer.fit_critic(9, **settings)
    report, fitted = trainer.evaluate_critic(tiny.prompts(3), prefixes=3, continuations=2), weights(trainer.model)
    trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.lr_scheduler.optimizer, lambda _: 0.0)
    trainer.args.vf_coef = 0.0  # or a new head would be solved for, whatever the schedule
    trainer.step([[7]] * 2, [[8], [10]], [0.0, 1.0])
    return fit, report, fitted, weights(trainer.model)


def fit_without_a_trainer(backend, folder):
    """The weights that `Critic.fit` saves."""
    settings = {"episodes": 12, "batch_size": 3, "max_epochs": 1, "learning_rate": 3e-3, **BACKENDS[backend](False)}
    out = folder / f"{backend}-{os.environ.get('WORLD_SIZE', 1)}" / "alone"
    parts = {
        "processing_class": tiny.tokenizer(),
        "reward_funcs": lambda completion_ids: [5 + ids[0] / 9 for ids in completion_ids],
    }
    return weights(tiny.fit(str(folder / "start" / "full"), out, **parts, **settings).model)


def probe(trainer):
    def read():
        output, values = type(trainer.model).forward(trainer.model, input_ids=torch.tensor([PROBE]))
        return output.logits, values

    with torch.no_grad():
        return trainer._run.backend.call(trainer.model, read)


def step_on_twins(folder, pairs, **settings):
    """One update on two copies of each chosen episode. However a pair is split, each half is the same."""
    trainer = tiny.trainer(folder, value_model=tiny.classifier(), **tiny.SGD, **settings)
    episodes = [([7, 8], [9, 10, 11], 1.0), ([12], [13], -2.0)]
    metrics = trainer.step(*zip(*(episodes[pair] for pair in pairs for _ in range(2)), strict=True))
    return weights(trainer.model), metrics["optimizer_steps"]


def train_on_a_prepared_loader(folder):
    """One pass over a user's shuffled loader, with a frozen critic. Returns this process's prompts, and the weights."""
    seen, critic = [], tiny.classifier().requires_grad_(False)

    def reward(prompts, completion_ids, **keywords):
        seen.extend(prompts)
        return tiny.high_tokens(completion_ids)

    trainer = tiny.trainer(folder, reward_funcs=reward, value_model=critic, response_length=2, num_ppo_epochs=1)
    loader = DataLoader([{"prompt": word} for word in tiny.WORDS[-16:]], batch_size=4, shuffle=True)
    trainer.dataloader = trainer.accelerator.prepare(loader)
    trainer.train()
    return seen, weights(trainer.model)


def extra_value_epochs(backend, folder):
    settings = {"num_value_epochs": 3, "max_steps": 2, "save_strategy": "no", "max_grad_norm": 0.0, "weight_decay": 0.1}
    trainer = build(backend, "full", folder, "value-epochs", **settings)
    trainer.train()
    return weights(trainer.model)


def shares(backend):
    """The settings for rollouts of eight episodes, on however many processes."""
    return {"per_device_train_batch_size": 8 // int(os.environ.get("WORLD_SIZE", 1)), **BACKENDS[backend](False)}


def one_step_ahead(backend, folder):
    """With the probe: the weights of a whole run and of a resumed one, and of its saved critic after a fit."""
    out, results = folder / f"ahead-{backend}-{os.environ.get('WORLD_SIZE', 1)}", []
    for checkpoint in (None, str(out / "checkpoint-1")):
        args = tiny.settings(out, max_staleness=1, max_steps=3, save_steps=1, adam_epsilon=1e-3, **shares(backend))
        parts = {"reward_funcs": lambda completion_ids: [9 + each for each in tiny.high_tokens(completion_ids)]}
        trainer = PPOTrainer(args, tiny.tokenizer(), str(folder / "start/full"), train_dataset=tiny.prompts(), **parts)
        trainer.train(checkpoint)
        results.append(weights(trainer.model))
    trainer.fit_critic(9, batch_size=3, max_epochs=1, held_out_share=0.3, learning_rate=3e-3)
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    return *results, load_file(out / "_value_model" / "model.safetensors")


def from_grpos_script(backend, folder):
    """The weights and the logged rewards after two rollouts of two optimizer steps each, and an evaluation."""
    settings = {"max_steps": 4, "num_iterations": 2, "num_generations": 2, "max_completion_length": 3, "beta": 0.1}
    settings |= {"use_cpu": True, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    args = from_grpo.GRPOConfig(str(folder / "grpo"), log_completions=True, **settings, **tiny.SGD, **shares(backend))
    model, datasets = str(folder / "start/full"), (tiny.prompts(), tiny.prompts(3))
    trainer = from_grpo.GRPOTrainer(model, tiny.high_tokens, args, *datasets, tiny.tokenizer())
    trainer.train()
    return weights(trainer.model.policy), [*tiny.column(trainer, "reward"), trainer.evaluate()["eval_reward"]]


def other_kind(model_type, folder):
    settings = {"router_aux_loss_coef": 0.01} if "moe" in model_type else {}
    settings |= {"model": architectures.build(model_type), "response_length": 3, **shares("ddp"), **tiny.SGD}
    return weights(tiny.trained(folder, **settings).model)


def half_reference(folder):
    """The dtypes of the reference's weights and buffers under bf16, and the first KL from it."""
    trainer = build("zero2", "full", folder, "half", bf16=True, max_steps=1, save_strategy="no", response_length=1)
    trainer.train()
    dtypes = ({each.dtype for each in part} for part in (trainer.ref_model.parameters(), trainer.ref_model.buffers()))
    return *dtypes, round(tiny.column(trainer, "objective/kl")[0], 2)


def count_gathers(folder, once):
    """The all-gathers of sampling 2 and 5 tokens, the samples, and what the process holds afterwards."""
    trainer, counts = build("fsdp2", "full", folder, "gathers", fsdp_gather_for_generation=once, stop_token_id=None), []
    trainer._prepare_models()
    for length in (2, 5):
        with torch.profiler.profile() as profile:
            samples = trainer.generate(tiny.ragged(4), max_new_tokens=length)
        counts.append(sum(event.name.startswith("gloo:all_gather") for event in profile.events()))
    trainer.train()
    return counts, [sample.tolist() for sample in samples], held(trainer.model.parameters()), weights(trainer.model)


def fail_on_one_process(backend, folder):
    def unlucky(completion_ids, **keywords):
        if os.environ["RANK"] == "1":
            raise KeyError("only on the second process")
        return tiny.high_tokens(completion_ids)

    try:
        build(backend, "full", folder, "failing", unlucky).train()
    except RuntimeError as error:
        return str(error)


def fail_in_rollout_func(backend, folder):
    """The second process fails while the first waits for it in `generate`, and then after both have left it."""
    errors = []
    for fails_first in (True, False):

        def rollout(prompts, trainer, fails_first=fails_first):
            ids = trainer.processing_class(prompts)["input_ids"]
            fails = os.environ["RANK"] == "1"
            responses = None if fails and fails_first else trainer.generate(ids)
            if fails:
                raise KeyError("no sampler")
            return {"prompt_ids": ids, "completion_ids": responses, "logprobs": None}

        try:
            tiny.trained(folder / backend, rollout_func=rollout, **BACKENDS[backend](False))
        except (KeyError, RuntimeError) as error:
            errors.append(str(error))
    return errors


def poison_one_gradient(backend, folder):
    """Train a bf16 policy, with chats on one process alone, and a critic whose gradient is NaN on the other."""
    rows = [{"prompt": [{"role": "user", "content": "w7"}]}, {"prompt": "w7"}]
    settings = {"stop_token": None, "train_sampling_strategy": "sequential", **BACKENDS[backend](False)}
    args = tiny.settings(folder / backend, **settings)
    policy = AutoModelForCausalLM.from_pretrained(folder / "start" / "full", dtype=torch.bfloat16)

    class Poisoned(PPOTrainer):
        def compute_value_loss(self, batch):
            loss = super().compute_value_loss(batch).loss
            return loss + (batch.values * 0).sqrt() if os.environ["RANK"] == "1" else loss

    critic = AutoModelForSequenceClassification.from_pretrained(folder / "start" / "full-reward", dtype=torch.bfloat16)
    parts = {"train_dataset": rows, "reward_funcs": tiny.high_tokens, "value_model": critic}
    trainer = Poisoned(args, tiny.tokenizer(), policy, **parts)
    before = weights(trainer.model)
    try:
        trainer.train()
    except FloatingPointError as error:
        return str(error), tiny.distance(before, weights(trainer.model))


if __name__ == "__main__":
    backend, folder = sys.argv[1], Path(sys.argv[2])
    faulthandler.dump_traceback_later(600, exit=True)  # a hang shows where it is
    shard_on_cpu()
    results = {scenario: observe(backend, scenario, folder) for scenario in PLANS[backend]}
    results["failure"] = fail_on_one_process(backend, folder)
    results["rollout_failure"] = fail_in_rollout_func(backend, folder)
    results["poisoned"] = poison_one_gradient(backend, folder)
    results["value_epochs"] = extra_value_epochs(backend, folder)
    results["ahead"] = one_step_ahead(backend, folder)
    results["tools"] = tools.uneven_turns(folder, **BACKENDS[backend](False))
    results["images"] = [
        vision.uneven_images(folder / f"{backend}-images", critic, **BACKENDS[backend](False))
        for critic in ({}, tiny.NETWORK)
    ]
    if backend in ("ddp", "zero3"):
        results["from_grpo"] = from_grpos_script(backend, folder)
    if backend == "zero2":
        results["half_reference"] = half_reference(folder)
    if not backend.startswith("zero"):
        results["critic_alone"] = fit_without_a_trainer(backend, folder)
    if backend == "fsdp2":
        results["gathers"] = [count_gathers(folder, once) for once in (False, True)]
    if backend == "ddp":
        rank = int(os.environ["RANK"])
        share = (slice(0, 1), slice(1, None))[rank]
        results["hooks"] = {name: extensions.stepped(name, folder, share)[0] for name in extensions.SETTINGS}
        results |= {model_type: other_kind(model_type, folder) for model_type in OTHER_KINDS}
        results["gym"] = gyms.two_updates(folder)
        results["own_loader"] = train_on_a_prepared_loader(folder)
        results["minibatches"] = step_on_twins(folder, [rank], num_mini_batches=2, num_ppo_epochs=1)
    torch.save(results, folder / f"{backend}-{os.environ['RANK']}.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
