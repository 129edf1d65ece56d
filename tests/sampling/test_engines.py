"""Real engines, at a learning rate under which stale weights show."""

import copy
import importlib.util
import math

import pytest
import torch

from tests.support import engine_job, processes, tiny

CONTINUOUS = {"use_transformers_continuous_batching": True}


@pytest.mark.parametrize("adapter", [None, pytest.param(tiny.lora(), marks=pytest.mark.slow)], ids=["full", "lora"])
def test_continuous_batching(adapter, tmp_path):
    def go_stale(engine):
        engine.policy = copy.deepcopy(engine.policy)

    engine_job.assert_sound(engine_job.observe(tmp_path, go_stale, peft_config=adapter, **CONTINUOUS))


@pytest.mark.slow
@pytest.mark.vllm
@pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM: see .ci/vllm/install")
@pytest.mark.parametrize(("scenario", "count"), [("unsaved", 1), ("lora", 1), ("lora", 2), ("fsdp2", 2)])
def test_vllm(scenario, count, tmp_path):
    engine_job.policy().save_pretrained(tmp_path / "base")
    launch = processes.python if count == 1 else processes.torchrun
    launch("-m", engine_job.__name__, tmp_path, scenario, env=processes.environment(**engine_job.VLLM_ON_A_CPU))
    ranks = [torch.load(tmp_path / f"seen-{rank}.pt") for rank in range(count)]
    for seen in ranks:
        engine_job.assert_sound(seen)
    assert len({str(seen["samples"]) for seen in ranks}) == count


def test_an_engines_gap_is_corrected_unless_that_is_turned_off(tmp_path):
    def trained(rate, **settings):
        settings |= {**tiny.SGD, "learning_rate": rate, "max_steps": 1, "num_ppo_epochs": 1}
        trainer = tiny.trainer(tmp_path, **CONTINUOUS, **settings)
        engine, generate = tiny.sampler(trainer).engine, tiny.sampler(trainer).engine.generate
        engine.generate = lambda *a: [row._replace(logprobs=row.logprobs - math.log(5)) for row in generate(*a)]
        trainer.train()
        return trainer.policy_model

    uncorrected = trained(0.04, vllm_importance_sampling_correction=False)
    assert tiny.distance(uncorrected, trained(0.02)) < 1e-6 < tiny.distance(uncorrected, tiny.policy())
    assert tiny.distance(uncorrected, trained(0.01, importance_weight_cap=4.0)) < 1e-6


def test_continuous_batching_follows_its_config(tmp_path):
    def most_tokens_in_a_pass(config):
        trainer, sizes = tiny.trainer(tmp_path, transformers_continuous_batching_config=config, **CONTINUOUS), []
        embeddings = trainer.policy_model.get_input_embeddings()
        embeddings.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))
        trainer.generate([[7] * 60])
        return max(sizes)

    assert most_tokens_in_a_pass(None) == 60
    assert most_tokens_in_a_pass({"max_batch_tokens": 20}) == 20  # above transformers' warm-up pass of 16


def test_continuous_batching_leaves_the_weights_and_the_model_as_they_were(tmp_path):
    trainer = tiny.trainer(tmp_path, model=tiny.policy().train(), bf16=True, **CONTINUOUS)
    trainer.generate([[7, 8]])
    assert tiny.distance(trainer.policy_model, tiny.policy()) == 0
    assert trainer.policy_model.training and trainer.policy_model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"family": "gpt_neox", **CONTINUOUS}, "Continuous batching failed on GPTNeoX"),
        ({"use_vllm": True, **CONTINUOUS}, "one engine"),
        ({"vllm_gpu_memory_utilization": 0.5}, "use_vllm"),
        ({"use_vllm": True, "vllm_mode": "server", "vllm_enable_sleep_mode": True}, "colocate"),
        ({"use_vllm": True, "vllm_max_model_length": 8}, "context window of 8"),
    ],
)
def test_refusals(settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        tiny.trainer(tmp_path, **settings)
