"""Training with an outside engine. As a job: `python -m tests.support.engine_job FOLDER [REPO]`, with vLLM."""

import faulthandler
import gc
import os
import random
import re
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Idefics3ImageProcessor

from hf_ppo_ext import Critic
from hf_ppo_ext.sampling.vllm import VLLM_NAMES
from hf_ppo_ext.saving.snippets import PLACEHOLDER_PROMPT
from tests.support import distributed_job, tiny, tools, vision

VLLM_ON_A_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCH_COMPILE_DISABLE": "1",
}
STOP_WORD = 9
SIZES = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}  # vLLM's heads have 32 or more
OTHER_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 3.0}}


def policy(family="llama", **settings):
    return tiny.policy(family, **SIZES | settings)


def policy_with_a_router_bias(bias):
    """A mixture of experts whose choice of experts depends on a buffer, which trl does not send."""
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 1}
    settings = tiny.DECODER | SIZES | experts | {"vocab_size": len(tiny.WORDS), "initializer_range": 0.15}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("glm4_moe", **settings, head_dim=32, eos_token_id=1))
    model.model.layers[1].mlp.gate.e_score_correction_bias.copy_(torch.tensor(bias))
    return model


def random_state():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


def observe(folder, go_stale, **settings):
    """Train, evaluate, resume and generate, and once more after `go_stale(engine)` has cut the engine off."""
    responses = []

    def reward(completion_ids, **keywords):
        responses.extend(completion_ids)
        return tiny.high_tokens(completion_ids)

    settings |= {"max_steps": 3, "save_steps": 1, "stop_strings": [tiny.WORDS[STOP_WORD]], "reward_funcs": reward}
    trainer = tiny.trainer(folder, eval_dataset=tiny.prompts(3), per_device_train_batch_size=8, **settings)

    def gap(moment):
        queries = tiny.ragged(8)
        return {moment: trainer.step(queries, trainer.generate(queries), [0.0, 1.0] * 4)["sampling/logprob_gap_max"]}

    trainer._prepare_models()
    before = random_state()
    seen = {"samples": [response.tolist() for response in trainer.generate([[7]] * 8)]}
    seen["keeps_random_state"] = random_state() == before
    responses += [response.tolist() for response in trainer.generate(tiny.ragged(48))]  # training soon unlearns to stop
    seen["top_1"] = {tuple(response.tolist()) for response in trainer.generate([[7]] * 4, top_k=1)}
    trainer.train()
    seen |= {name: tiny.column(trainer, name) for name in ("sampling/logprob_gap_max", "val/ratio_deviation")}
    seen["evaluations"] = [trainer.evaluate()["eval_score"] for _ in range(2)]
    trainer.args.save_strategy = "no"
    trainer.resume(folder / "checkpoint-1")
    seen |= gap("resumed")
    trainer.generate([[7]])
    go_stale(tiny.sampler(trainer).engine)
    gap("first")
    return seen | gap("stale") | {"responses": responses}


def assert_sound(seen):
    assert len(seen["sampling/logprob_gap_max"]) == 3
    assert max(*seen["sampling/logprob_gap_max"], seen["resumed"]) < 1e-3 < 1e-2 < seen["stale"]
    assert max(seen["val/ratio_deviation"]) < 2e-5
    assert seen["keeps_random_state"] and seen["evaluations"][0] == seen["evaluations"][1]
    assert len({tuple(sample) for sample in seen["samples"]}) > 4 and len(seen["top_1"]) == 1
    stops = {tiny.EOS, STOP_WORD}
    assert all(not stops & {*ids[:-1]} and (ids[-1] in stops or len(ids) == 6) for ids in seen["responses"])
    assert stops <= {ids[-1] for ids in seen["responses"]}


def with_tools(folder, **settings):
    """The metrics of an update with tools, in fp32 weights on a bf16 engine, and the dtypes that were sent to it."""
    model = tools.policy(**SIZES)
    settings |= {"model": model, "vllm_max_model_length": 90, "per_device_train_batch_size": 12}
    trainer = tools.trainer(folder, temperature=2.0, bf16=True, **settings)
    trainer.train()
    return tiny.logs(trainer)[0], {
        weight.dtype for _, weight in tiny.sampler(trainer).engine.generation._iter_named_params()
    }


def gaps(folder, **settings):
    """The largest gap between vLLM's log-probabilities and the policy's in each of three updates, or the error."""
    trainer = tiny.trainer(folder, max_steps=3, **settings)
    try:
        trainer.train()
    except RuntimeError as error:
        return str(error)
    return tiny.column(trainer, "sampling/logprob_gap_max")


def with_images(folder, **settings):
    """The gaps on mixed prompts and in a gym, and the error when vLLM misses the projector's weights."""
    settings["vllm_max_model_length"] = 90
    gym = {"gym_factory": vision.Slideshow, "train_dataset": None, "max_turn_length": 3, "response_length": 60}

    def parts(family):
        model, processor = vision.policy(family, wide=True), vision.processor(family)
        if family == "idefics3":  # vLLM resizes with torchvision, which rounds otherwise than Pillow
            processor.image_processor = Idefics3ImageProcessor(**processor.image_processor.to_dict())
        # vLLM's log-probabilities leave out the placeholder, which a random model finds likely.
        model.lm_head.register_forward_hook(lambda _, inputs, logits: logits - 100 * (torch.arange(32) == vision.IMAGE))
        return {"model": model, "processing_class": processor, "train_dataset": vision.mixed_rows()} | settings

    seen = {"prompts": gaps(folder, **parts("idefics3")), "gym": gaps(folder, **parts("qwen3_vl") | gym)}
    trainer = tiny.trainer(folder, **parts("idefics3"))
    generation = tiny.sampler(trainer).engine.generation
    weights = generation._iter_named_params
    generation._iter_named_params = lambda: (each for each in weights() if "connector" not in each[0])
    try:
        trainer.train()
    except RuntimeError as error:
        seen["skipped"] = str(error)
    return seen


def alone(folder, repo, **settings):
    """The scenarios for one process. `repo` holds the policy on its branch `trained`."""
    # The first model is a mixture of experts, since vLLM sets up its process groups only once.
    seen = {"revision": gaps(folder, model=repo, model_init_kwargs={"revision": "trained"}, **settings)}
    seen |= {"tools": with_tools(folder / "run", **settings), "pooling": critic_by_pooling(folder / "pooling")}
    # With a checkpoint at hand, vLLM could read the experts from there, and so agree with the policy at first.
    settings["model"] = tiny.store(policy("mixtral", intermediate_size=64), folder / "mixtral")
    seen["mixtral"] = gaps(folder, **settings)
    VLLM_NAMES["mixtral"] = {".mlp.": ".block_sparse_moe."}
    seen["skipped experts"] = gaps(folder, **settings)
    del settings["model"]
    return seen | {"images": with_images(folder, **settings)}  # last, since it can cost vLLM its group of experts


def on_two_processes(folder, **settings):
    def go_stale(engine):
        engine.generation.sync_weights = lambda: None

    distributed_job.shard_on_cpu()
    fsdp2, seen = distributed_job.BACKENDS["fsdp2"], {}
    for name, more in {
        "lora": {"peft_config": tiny.lora(), "model_init_kwargs": OTHER_ROPE},
        "fsdp2": fsdp2(False),
        "fsdp2-lora": {"peft_config": tiny.lora(), **fsdp2(False)},
    }.items():
        seen[name] = observe(folder / name, go_stale, model=str(folder / "base"), **settings, **more)
        gc.collect()
    return seen


def critic_by_pooling(folder):
    """The values that vLLM's pooling runner gives, as on the critic's card, and those of `Critic.score`."""
    trainer = tiny.trained(folder, model=policy(), save_value_model=True)
    trainer.save_model()
    card = (folder / "_value_model/README.md").read_text()
    code = next(block for block in re.findall(r"```python\n(.*?)```", card, re.DOTALL) if "vllm" in block)
    small = "dtype='float32', enforce_eager=True, gpu_memory_utilization=0.1, "
    small += "distributed_executor_backend='external_launcher', runner="
    scope = {}
    exec(
        code.replace("path/to/this/folder", str(folder / "_value_model"))
        .replace("runner=", small)
        .replace(PLACEHOLDER_PROMPT, "w7 w8"),
        scope,
    )
    return scope["value"], Critic.from_pretrained(folder).score("w7 w8")[0]


if __name__ == "__main__":  # each process runs several scenarios, since importing vLLM takes long
    folder, rank = Path(sys.argv[1]), os.environ.get("RANK")
    faulthandler.dump_traceback_later(500, exit=True)
    settings = {"use_vllm": True, "vllm_max_model_length": 32, "vllm_gpu_memory_utilization": 0.1}
    seen = on_two_processes(folder, **settings) if rank else alone(folder, sys.argv[2], **settings)
    torch.save(seen, folder / f"seen-{rank or 0}.pt")
