"""Real engines, at a learning rate under which stale weights show."""

import copy
import importlib.util
import math

import pytest
import torch
from huggingface_hub import create_branch

from tests.support import engine_job, processes, server_job, tiny

CONTINUOUS = {"use_transformers_continuous_batching": True}


@pytest.mark.parametrize("adapter", [None, pytest.param(tiny.lora(), marks=pytest.mark.slow)], ids=["full", "lora"])
@pytest.mark.filterwarnings("ignore:The learning-rate schedule ended")
@pytest.mark.slow
def test_continuous_batching(adapter, tmp_path):
    def go_stale(engine):
        engine.policy = copy.deepcopy(engine.policy)

    engine_job.assert_sound(engine_job.observe(tmp_path, go_stale, peft_config=adapter, **CONTINUOUS))


def with_vllm(test):
    skip = pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM: see .ci/vllm/install")
    return pytest.mark.slow(pytest.mark.vllm(skip(test)))


def run_job(launch, job, folder, *arguments):
    """Return what each process of the job has seen."""
    launch("-m", job.__name__, folder, *arguments, env=processes.environment(**engine_job.VLLM_ON_A_CPU))
    return [torch.load(path) for path in sorted(folder.glob("seen-*.pt"))]


@with_vllm
def test_vllm_on_two_processes_follows_lora_a_changed_rope_and_fsdp2(tmp_path):
    engine_job.policy().save_pretrained(tmp_path / "base")
    first, second = run_job(processes.torchrun, engine_job, tmp_path)
    for scenario in ("lora", "fsdp2", "fsdp2-lora"):
        engine_job.assert_sound(first[scenario])
        engine_job.assert_sound(second[scenario])
        assert first[scenario]["samples"] != second[scenario]["samples"]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    repo = tiny.publish(engine_job.policy_with_a_router_bias([9.0, 9, 0, 0]), "tester/two-revisions")
    create_branch(repo, branch="trained")
    tiny.publish(engine_job.policy_with_a_router_bias([0.0, 0, 9, 9]), repo)
    return run_job(processes.python, engine_job, tmp_path_factory.mktemp("alone"), repo)[0]


@with_vllm
def test_vllm_plays_with_tools_and_gets_weights_in_its_own_dtype(alone):
    metrics, dtypes = alone["tools"]
    assert metrics["tools/call_frequency"] > 0 and metrics["sampling/logprob_gap_mean"] < 0.05
    assert dtypes == {torch.bfloat16}


@with_vllm
def test_vllm_serves_a_critic_as_its_card_says(alone):
    served, ours = alone["pooling"]
    assert served == pytest.approx(ours, abs=1e-4) and abs(ours) > 0.01


@with_vllm
@pytest.mark.parametrize("scenario", ["mixtral", "revision"])
def test_vllm_follows_mixtrals_experts_and_the_buffers_of_the_policys_revision(scenario, alone):
    assert alone[scenario] == pytest.approx([0, 0, 0], abs=1e-3)


@with_vllm
def test_weights_that_vllm_skips_stop_the_run(alone):
    assert "vLLM disagrees with the policy" in alone["skipped experts"]


@with_vllm
def test_vllm_sees_the_images_of_prompts_and_of_a_gym(alone):
    assert alone["images"]["prompts"] + alone["images"]["gym"] == pytest.approx([0] * 6, abs=1e-3)
    assert "vLLM disagrees with the policy" in alone["images"]["skipped"]


@with_vllm
def test_a_vllm_server_for_two_processes(tmp_path):
    with server_job.serving(tiny.store(engine_job.policy(seed=1), tmp_path / "other-weights")) as url:
        first, second = run_job(processes.torchrun, server_job, tmp_path, url)
    stops = {tiny.EOS, *range(9, 15)}
    for seen in (first, second):
        assert len(seen["responses"]) == 35 and not any(stops & {*ids[:-1]} for ids in seen["responses"])
        assert {ids[-1] for ids in seen["responses"] if len(ids) < 6} & {13, 14}
        assert seen["gaps"] == pytest.approx([0, 0, 0], abs=1e-3)
        fresh, *stale = seen["ahead"]["sampling/logprob_gap_max"]
        assert fresh < 1e-3 < min(stale) and any(seen["ahead"]["tools/call_frequency"][1:])
        assert seen["threads"] == ["MainThread"] * 3 and seen["sampled_here"] == 1
        assert "vLLM disagrees with the policy" in seen["other config"] and "--hf-overrides" in seen["other config"]
        assert "--logprobs-mode processed_logprobs" in seen["refusal"]


def test_vllm_is_refused_with_an_old_trl(monkeypatch, tmp_path):
    monkeypatch.setattr("trl.__version__", "1.17.1")
    with pytest.raises(ImportError, match=r"needs trl 1\.20"):
        tiny.trainer(tmp_path, use_vllm=True)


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
        ({"use_vllm": True, "temperature": 2.5}, "at most 2"),
        ({"use_vllm": True, **CONTINUOUS}, "one engine"),
        ({"vllm_gpu_memory_utilization": 0.5}, "use_vllm"),
        ({"use_vllm": True, "vllm_mode": "server", "vllm_enable_sleep_mode": True}, "colocate"),
        ({"use_vllm": True, "vllm_max_model_length": 8}, "context window of 8"),
    ],
)
def test_refusals(settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        tiny.trainer(tmp_path, **settings)
