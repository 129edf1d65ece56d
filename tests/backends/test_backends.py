"""Two or three real processes on loopback for each back end, against one process."""

import functools
import importlib.util

import pytest
import torch
from peft import PeftModel
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from hf_ppo_ext.backends.replicated import Backend
from tests.support import distributed_job as job
from tests.support import extensions, gyms, processes, tiny, tools, uneven_shards_job, vision

# The scenarios stop at another token than EOS.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Responses run on past an EOS token")]
ACTIVE = {
    "ddp": ("replicated", "DistributedDataParallel", False, False),
    "fsdp2": ("fsdp2", "FSDPPolicyAndValueWrapper", True, False),
    "zero2": ("deepspeed-zero2", "DeepSpeedEngine", False, True),
    "zero3": ("deepspeed-zero3", "DeepSpeedEngine", False, True),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    job.save_starting_models(folder)
    return folder


@functools.cache
def observed_alone(scenario, folder, clips_jointly):
    with pytest.MonkeyPatch.context() as patch:
        if clips_jointly:  # as DeepSpeed does, and as Trainer does if the back end leaves it to Trainer
            patch.setattr(Backend, "clip_gradients", lambda *arguments: None)
        return job.observe("ddp", scenario, folder)


@pytest.fixture(scope="module")
def alone(backend, folder):
    return lambda scenario: observed_alone(scenario, folder, backend.startswith("zero"))


@pytest.fixture(scope="module", params=job.BACKENDS)
def backend(request):
    if request.param.startswith("zero") and importlib.util.find_spec("deepspeed") is None:
        pytest.skip("needs the deepspeed extra")
    return request.param


@pytest.fixture(scope="module")
def ranks(backend, folder):
    return launched(backend, folder)


@functools.cache
def launched(backend, folder):
    processes.torchrun("-m", job.__name__, backend, folder, timeout=660)
    return [torch.load(folder / f"{backend}-{rank}.pt", weights_only=False) for rank in range(2)]


@functools.cache
def once(function, *arguments):
    return function(*arguments)


def scenarios(ranks, having="weights"):
    return [(name, seen) for name, seen in ranks[0].items() if name in job.SCENARIOS and having in seen]


def test_the_back_end_is_really_active(backend, ranks):
    assert (ranks[0]["full"]["backend"], *ranks[0]["full"]["active"]) == ACTIVE[backend]


def test_weights_and_metrics_match_one_process(backend, ranks, alone):
    for name, seen in scenarios(ranks):
        warmed = job.SCENARIOS[name].get("value_warmup_steps", 0)
        assert seen["policy_moved"] == [step >= warmed for step in range(3)], name
        if warmed and backend.startswith("zero"):
            # DeepSpeed counts the warm-up's steps for the policy too, which changes Adam's bias correction.
            lines = warmed
        else:
            assert tiny.distance(seen["weights"], alone(name)["weights"]) < 1e-5, name
            assert seen["eval"] == pytest.approx(alone(name)["eval"], abs=1e-4), name
            lines = 3
        assert tiny.distance(seen["weights"], ranks[1][name]["weights"]) == 0, name
        for ours, single in zip(seen["logs"][:lines], alone(name)["logs"], strict=False):
            assert ours == pytest.approx(single, abs=1e-4, rel=1e-3), name


def test_resumed_equals_whole(ranks):
    for name, seen in scenarios(ranks):
        weights, logs = seen["resumed"]
        assert tiny.distance(seen["weights"], weights) == 0, name
        assert seen["logs"] == logs, name


def test_a_fit_of_the_critic_matches_one_process(backend, ranks, alone):
    for name, seen in scenarios(ranks, "fitted"):
        (fit, report, weights, later), (single_fit, single_report, single, _) = seen["fitted"], alone(name)["fitted"]
        moved = {key.split(".")[0] for key, weight in weights.items() if not weight.equal(seen["resumed"][0][key])}
        assert moved == {"value_model"} and tiny.distance(weights, later) == 0, name
        assert tiny.distance(weights, ranks[1][name]["fitted"][2]) == 0, name
        if job.SCENARIOS[name].get("value_warmup_steps") and backend.startswith("zero"):
            continue  # the policy is another, as above
        assert tiny.distance(weights, single) < 1e-4, name
        assert dict(fit.errors) == pytest.approx(dict(single_fit.errors), rel=1e-2), name
        for place, agreement in single_report.places.items():
            assert report.places[place].mean_error == pytest.approx(agreement.mean_error, abs=1e-3), name


@pytest.mark.parametrize("name", ["ddp", "fsdp2"])
def test_a_fit_without_a_trainer_matches_one_process(name, folder):
    single = job.fit_without_a_trainer("ddp", folder)
    assert single["score.weight"].any()
    assert all(tiny.distance(rank["critic_alone"], single) < 1e-3 for rank in launched(name, folder))


def test_a_new_head_and_a_fit_on_three_processes_match_one_process(folder):
    pytest.importorskip("deepspeed")
    processes.torchrun("-m", uneven_shards_job.__name__, folder, processes=3)
    last = torch.load(folder / "uneven-2.pt")  # the process whose shards have padding
    assert len(last) == 3
    for (name, critic), (trained, fitted, later) in last.items():
        single_trained, single_fitted, _ = once(uneven_shards_job.observe, "ddp", critic, folder)
        assert tiny.distance(trained, single_trained) < 1e-4 and tiny.distance(fitted, single_fitted) < 1e-3, name
        assert tiny.distance(fitted, later) == 0 < tiny.distance(trained, fitted), name


def test_extra_value_epochs_match_one_process(ranks, folder):
    assert tiny.distance(ranks[0]["value_epochs"], once(job.extra_value_epochs, "ddp", folder)) < 1e-5


def test_the_probe_one_step_ahead_matches_one_process_resumes_and_is_fitted(ranks, folder):
    (whole, resumed, fitted), (single, _, single_fitted) = ranks[0]["ahead"], once(job.one_step_ahead, "ddp", folder)
    assert whole["value_model.summary.weight"].any() and tiny.distance(fitted, single_fitted) < 1e-3
    assert tiny.distance(whole, resumed) == 0 and tiny.distance(whole, single) < 1e-4


@pytest.mark.parametrize("model_type", job.OTHER_KINDS)
def test_a_vision_wrapper_and_a_mixture_of_experts_match_one_process(model_type, folder):
    single = job.other_kind(model_type, folder)
    assert all(tiny.distance(rank[model_type], single) < 1e-4 for rank in launched("ddp", folder))


def test_zero_rounds_the_references_weights_and_not_its_rope_frequencies(folder):
    pytest.importorskip("deepspeed")
    assert launched("zero2", folder)[0]["half_reference"] == ({torch.bfloat16}, {torch.float32}, 0.0)


def test_each_eval_row_counts_once(ranks, alone):
    expected = list(tiny.prompts(5, seed=1)["prompt"])
    for name, seen in scenarios(ranks):
        assert sorted(seen["eval_prompts"] + ranks[1][name]["eval_prompts"]) == sorted(expected)
        assert seen["before"] == pytest.approx(alone(name)["before"], abs=1e-5)
        assert [record["query"] for record in seen["completions"]] == expected


def test_own_loops_with_uneven_shares(ranks, alone):
    for name, seen in scenarios(ranks, "stepped"):
        assert tiny.distance(seen["stepped"], alone(name)["stepped"]) < 1e-5, name
        assert seen["samples"][0] != ranks[1][name]["samples"][0]


def test_best_model_and_a_second_run(ranks):
    for name, seen in scenarios(ranks, "best"):
        loaded, second, third = seen["best"]
        assert tiny.distance(loaded, second) == 0 < tiny.distance(loaded, third), name
        assert seen["second_run"] == pytest.approx([3e-3, 2e-3, 1e-3])


def test_both_repos_are_pushed_once_and_give_the_trainers_outputs(ranks, folder, hub):
    ids = torch.tensor([job.PROBE])
    for name, seen in scenarios(ranks):
        repo, critic_repo = seen["repo"], f"{seen['repo']}-value-model"
        assert hub.repos[repo].commits == hub.repos[critic_repo].commits == ["End of training"]
        if name == "lora":
            policy = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder / "start" / name), repo)
        else:
            policy = AutoModelForCausalLM.from_pretrained(repo)
        critic = AutoModelForSequenceClassification.from_pretrained(critic_repo)
        logits, values = seen["probe"]
        assert_close(
            (policy(ids).logits, critic(ids).logits + critic.config.value_offset),
            (logits, values[:, -1]),
            atol=2e-5,
            rtol=1e-4,
        )


def test_sharding_halves_what_a_process_holds(backend, ranks, alone):
    halved = {"ddp": [], "zero2": ["optimizer"]}.get(backend, ["trained", "optimizer", "frozen"])
    for part, whole in alone("full")["held"].items():
        for rank in ranks:
            assert rank["full"]["held"][part] / whole == pytest.approx(0.5 if part in halved else 1, abs=0.02), part


def test_a_reward_error_on_one_process_reaches_all(ranks):
    assert all("unlucky raised KeyError('only on the second process')" in rank["failure"] for rank in ranks)


def test_a_rollout_func_that_fails_on_one_process_fails_on_all(ranks):
    assert [["no sampler" in error for error in rank["rollout_failure"]] for rank in ranks] == [[True, True]] * 2


def test_a_non_finite_gradient_on_one_process_stops_all_before_the_step(ranks):
    for message, moved in (rank["poisoned"] for rank in ranks):
        assert "gradient of the critic is not finite" in message and moved == 0


@pytest.mark.parametrize("name", extensions.SETTINGS)
def test_the_documented_hooks_on_uneven_shares(name, folder):
    for rank in launched("ddp", folder):
        assert tiny.distance(rank["hooks"][name], extensions.by_hand(name)) < 1e-6


def test_two_minibatches_each_take_a_share_from_both_processes(folder):
    expected, _ = job.step_on_twins(folder, [0, 1], num_mini_batches=1, num_ppo_epochs=2)
    for weights, steps in (rank["minibatches"] for rank in launched("ddp", folder)):
        assert steps == 2 and tiny.distance(weights, expected) < 1e-6


def test_a_prepared_loader_deals_out_each_prompt_once(folder):
    (first, weights), (second, same_weights) = (rank["own_loader"] for rank in launched("ddp", folder))
    assert sorted(first + second) == tiny.WORDS[-16:] and tiny.distance(weights, same_weights) == 0


def test_fsdp2_gathers_once_for_a_rollout_if_asked(folder):
    (each_token, *plain, weights), (once, *gathered, same_weights) = launched("fsdp2", folder)[0]["gathers"]
    assert 0 < once[0] == once[1] < each_token[0] < each_token[1]
    assert plain == gathered and tiny.distance(weights, same_weights) == 0


def test_groups_of_tool_episodes_that_take_different_numbers_of_turns(ranks, folder):
    (weights, metrics, _), ranks = once(tools.uneven_turns, folder), [rank["tools"] for rank in ranks]
    assert ranks[0][2] != ranks[1][2]
    for own_weights, own_metrics, _ in ranks:
        assert tiny.distance(own_weights, weights) < 1e-5 and own_metrics == pytest.approx(metrics, abs=1e-4)


def test_a_gym_on_two_processes_equals_one(folder):
    weights, metrics = gyms.two_updates(folder)
    for own_weights, own_metrics in (rank["gym"] for rank in launched("ddp", folder)):
        assert tiny.distance(own_weights, weights) < 1e-5 and own_metrics == pytest.approx(metrics, abs=1e-4)


@pytest.mark.parametrize("name", ["ddp", "zero3"])
def test_from_grpo_on_two_processes_equals_one(name, folder):
    pytest.importorskip("deepspeed")
    weights, rewards = once(job.from_grpos_script, "ddp", folder)
    for own_weights, own_rewards in (rank["from_grpo"] for rank in launched(name, folder)):
        assert tiny.distance(own_weights, weights) < 1e-4 and own_rewards == pytest.approx(rewards, abs=1e-5)


def test_images_on_only_one_process_train_as_on_a_single_process(backend, ranks, tmp_path):
    for critic, (weights, metrics, saved) in zip(({}, tiny.NETWORK), ranks[0]["images"], strict=True):
        expected = vision.uneven_images(tmp_path, critic)
        assert tiny.distance(weights, expected[0]) < 1e-4 and tiny.distance(saved, expected[2]) < 1e-4
        assert metrics == pytest.approx(expected[1], abs=1e-4)
