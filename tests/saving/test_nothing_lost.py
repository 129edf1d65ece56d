"""No save, push or failure overwrites or loses a result."""

import json
import resource
import threading
import time

import pytest
from peft import get_peft_model
from transformers import AutoModelForCausalLM, TrainerCallback

from hf_ppo_ext import AutoModelForCausalLMWithValueHead, Critic, PolicyAndValueWrapper
from tests.classic import parts
from tests.support import processes, tiny
from tests.support.hub_server import RateLimit


@pytest.mark.parametrize("adapter", [False, True])
def test_a_critic_never_replaces_another_model_on_the_hub(adapter, tmp_path, hub, repo_id):
    tiny.publish(get_peft_model(tiny.policy(), tiny.lora()) if adapter else tiny.policy(), repo_id)
    before, policy = dict(hub.repos[repo_id].files), tiny.store(tiny.policy(), tmp_path / "base")
    named = {"hub_model_id": f"{repo_id}-2", "hub_value_model_id": repo_id, "save_value_model": True}
    for attempt in (
        lambda: tiny.fit(policy, tmp_path / repo_id.split("/")[1], push_to_hub=True, hub_private_repo=False),
        lambda: tiny.trainer(tmp_path, push_to_hub=True, **named),
        lambda: PolicyAndValueWrapper(policy, tiny.classifier()).push_to_hub(f"{repo_id}-2", repo_id, private=False),
    ):
        with pytest.raises(ValueError, match="would replace another model"):
            attempt()
    assert hub.repos[repo_id].files == before


def test_a_fit_inside_a_policys_folder_takes_its_repos_name_from_that(tmp_path, hub, repo_id):
    policy = tiny.store(tiny.policy(), tmp_path / repo_id.split("/")[1])
    tiny.fit(policy, f"{policy}/_value_model", push_to_hub=True)
    assert "config.json" in hub.repos[f"{repo_id}-value-model"].files


def test_a_value_head_model_never_replaces_its_adapters_base(tmp_path):
    base = tiny.store(tiny.policy(), tmp_path)
    with pytest.raises(ValueError, match="its own base model"):
        AutoModelForCausalLMWithValueHead.from_pretrained(base, tiny.lora()).save_pretrained(base)


BEST = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}


@pytest.mark.parametrize("settings", [{}, {"save_total_limit": 1}, {"save_total_limit": 1, **BEST}], ids=str)
@pytest.mark.filterwarnings("ignore:A new run starts beside an earlier run's checkpoints")
def test_a_new_run_keeps_every_checkpoint_of_another(settings, tmp_path):
    first = tiny.trained(tmp_path, save_steps=1, max_steps=3, seed=1)
    with pytest.warns(UserWarning, match="checkpoint-1 belonged to another run, so it was moved"):
        tiny.trained(tmp_path, save_steps=1, max_steps=1, eval_dataset=tiny.prompts(4), **settings)
    assert {path.name for path in tmp_path.glob("checkpoint-*")} == {f"checkpoint-{step}" for step in (1, 2, 3)}
    resumed = tiny.trainer(tmp_path / "again", save_steps=1, max_steps=3, seed=1)
    resumed.train(tmp_path / "_earlier/1/checkpoint-1")
    assert tiny.distance(resumed, first) == 0


def test_a_failed_final_fit_leaves_the_policy_saved_and_pushed(tmp_path, repo_id):
    def judge(completion_ids, trainer_state):
        if trainer_state.global_step == 2:
            raise ConnectionError("The judge is down")
        return tiny.high_tokens(completion_ids)

    trainer = tiny.trainer(tmp_path, reward_funcs=judge, final_value_episodes=8, push_to_hub=True, hub_model_id=repo_id)
    with pytest.raises(RuntimeError, match="judge is down"):
        trainer.train()
    for place in (tmp_path, repo_id):
        assert tiny.distance(AutoModelForCausalLM.from_pretrained(place), trainer.policy_model) == 0


def test_a_fitted_critic_is_saved_without_save_value_model_and_not_published(tmp_path, hub, repo_id):
    trainer = tiny.trained(tmp_path, final_value_episodes=8, push_to_hub=True, hub_model_id=repo_id)
    assert tiny.distance(Critic.from_pretrained(tmp_path).model, trainer.value_model) == 0
    assert f"{repo_id}-value-model" not in hub.repos and not any("value" in name for name in hub.repos[repo_id].files)


@pytest.mark.parametrize("by_config", [False, True])
def test_a_fit_after_resuming_is_what_training_goes_on_with(by_config, tmp_path):
    tiny.trained(tmp_path, save_steps=1, value_model=tiny.classifier())
    checkpoint, seen = str(tmp_path / "checkpoint-1"), []

    class Watcher(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            seen.append((state.global_step, tiny.weights(model.value_model)))

    trainer = tiny.trainer(
        tmp_path,
        callbacks=[Watcher],
        value_model=tiny.classifier(),
        resume_from_checkpoint=checkpoint if by_config else None,
    )
    if not by_config:
        trainer.resume(checkpoint)
    fit = trainer.fit_critic(64, target="returns")
    fitted = tiny.weights(trainer.value_model)
    trainer.train()
    assert fit.error < fit.errors[0][1] and seen[0][0] == 1 and tiny.distance(seen[0][1], fitted) == 0


def test_a_bad_row_is_found_before_any_is_sampled_or_fitted(tmp_path):
    def reward(completions):
        raise AssertionError("Sampling has begun")

    rows = [{"prompt": "w7"}] * 300 + [{"prompt": "w7 " * 99}]
    with pytest.raises(ValueError, match="row 300 of the dataset"):
        tiny.trainer(tmp_path, reward_funcs=reward).fit_critic(301, dataset=rows, target="returns")
    scored = [{"prompt": "w7", "completion": "w8", "score": number} for number in range(9)]
    held_out = [{"prompt": "w7", "completion": "w8 " * 99, "score": 1}]
    with pytest.raises(ValueError, match="row 0 of eval_dataset"):
        Critic.fit(tiny.store(tiny.policy(), tmp_path / "base"), scored, tmp_path / "out", eval_dataset=held_out)
    assert not (tmp_path / "out/config.json").exists()


def test_a_fit_is_saved_before_its_report_can_fail(tmp_path):
    def judge(prompts):
        return [1 / (prompt != "w9") for prompt in prompts]

    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        policy = tiny.store(tiny.policy(), tmp_path / "base")
        tiny.fit(policy, tmp_path, dataset=[{"prompt": "w7"}], eval_dataset=[{"prompt": "w9"}], reward_funcs=judge)
    assert Critic.from_pretrained(tmp_path).score("w7")


def test_a_transient_error_is_retried_and_a_lasting_one_raises_at_the_end(tmp_path, hub, repo_id):
    settings = {"push_to_hub": True, "hub_model_id": repo_id, "save_value_model": True}
    hub.faults[f"{repo_id}/commit"] = [503]
    first = tiny.trained(tmp_path, **settings)
    assert tiny.distance_to_saved(first, PolicyAndValueWrapper.from_pretrained(repo_id)) == 0
    hub.faults[f"{repo_id}/commit"] = 503
    with pytest.raises(OSError, match=f"Could not push to the Hub repo {repo_id}"):
        tiny.trained(tmp_path, seed=1, **settings)


@pytest.mark.parametrize("failing", ["commit", "auth-check"])
def test_no_push_in_mid_run_ends_the_run(failing, tmp_path, hub, repo_id):
    trainer = tiny.trainer(
        tmp_path, hub_model_id=repo_id, callbacks=[tiny.on_step_end(lambda _: trainer.push_to_hub())]
    )
    hub.faults[failing] = 503
    with pytest.warns(UserWarning, match="will catch up"):
        assert trainer.train().global_step == 2
    with pytest.warns(UserWarning, match="will catch up"):
        assert parts.trainer(push_to_hub_if_best_kwargs={"repo_id": repo_id}).step(*parts.episodes())


def test_auto_starts_and_then_resumes(tmp_path):
    whole = tiny.trained(tmp_path / "whole")
    stop = tiny.on_step_end(lambda state: state.global_step == 2 and 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tiny.trained(tmp_path, save_steps=1, resume_from_checkpoint="auto", callbacks=[stop])
    steps = []
    again = tiny.trainer(tmp_path, callbacks=[tiny.on_step_end(lambda state: steps.append(state.global_step))])
    again.train("auto")
    assert steps == [2] and tiny.distance(again, whole) == 0


def short(completion_ids):
    return [-len(ids) for ids in completion_ids]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"reward_funcs": short}, r"rewards \['high_tokens'\] \(now \['short'\]\)"),
        ({"reward_funcs": short, "max_steps": 3}, "the rewards"),
        ({"reward_weights": [2.0]}, "reward_weights"),
        ({"learning_rate": 0.5}, r"learning_rate=0.01 \(now 0.5\)"),
        ({"model": "other"}, r"model 'base' \(now 'other'\)"),
    ],
    ids=["reward", "unfinished", "weights", "setting", "model"],
)
def test_auto_refuses_another_jobs_folder(change, named, tmp_path):
    def build(model="base", **settings):
        folder = tiny.store(tiny.policy(), tmp_path / model)
        return tiny.trainer(tmp_path / "run", model=folder, save_steps=1, **{"max_steps": 1} | settings)

    build().train("auto")
    before = contents(tmp_path / "run")
    with pytest.raises(ValueError, match=f"belongs to another job.*{named}"):
        build(**change).train("auto")
    assert contents(tmp_path / "run") == before
    assert build(logging_steps=7).train("auto").global_step == 1


@pytest.mark.filterwarnings("ignore:.* was saved with num_total_batches")
def test_resumed_weights_keep_their_reward_and_settings_until_they_are_trained(tmp_path):
    def described(**settings):
        trainer = tiny.trainer(tmp_path, reward_funcs=short, cliprange=0.125, save_value_model=True, **settings)
        trainer.train(True)
        trainer.save_model()
        cards = "".join((tmp_path / name / "README.md").read_text() for name in ("", "_value_model"))
        config = json.loads((tmp_path / "_value_model/config.json").read_text())
        return (
            [*config["reward_weights"]],
            cards.count("`short` with"),
            cards.count("`high_tokens` with"),
            "`0.125`" in cards,
        )

    tiny.trained(tmp_path, save_steps=1, max_steps=1)
    assert described(max_steps=1) == (["high_tokens"], 0, 2, False)
    assert described(max_steps=2) == (["short"], 2, 0, True)


@pytest.mark.parametrize("since", ["another trainer", "an update", "a fit", "another save"])
def test_no_card_is_written_beside_weights_that_it_does_not_describe(since, tmp_path):
    trainer = tiny.trainer(tmp_path, save_value_model=True, max_steps=1)
    trainer.save_model()
    if since == "another trainer":
        trainer = tiny.trainer(tmp_path, save_value_model=True)
    elif since == "an update":
        trainer.train()
    elif since == "a fit":
        trainer.fit_critic(8)
    else:
        tiny.trainer(tmp_path, save_value_model=True).save_model()
    before = contents(tmp_path)
    trainer.create_model_card(tags="later")
    assert contents(tmp_path) == before
    trainer.save_model()
    assert "- later" in (tmp_path / "README.md").read_text()


def test_a_full_disk_leaves_the_cards_as_they_were(tmp_path):
    trainer = tiny.trainer(tmp_path, save_value_model=True)
    trainer.save_model()
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match="Could not write"):
            trainer.create_model_card(tags="later")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


def test_a_second_trainer_spares_an_upload_under_way_and_clears_an_abandoned_one(tmp_path, hub, repo_id):
    first = tiny.trainer(tmp_path, hub_model_id=repo_id, save_value_model=True)
    gate = hub.faults["/preupload/"] = threading.Event()
    upload = first.push_to_hub(blocking=False)
    (tmp_path / "_uploading-killed").mkdir()
    tiny.trainer(tmp_path, model=tiny.policy(seed=3), save_value_model=True).save_model()
    gate.set()
    upload.result()
    assert tiny.distance_to_saved(first, PolicyAndValueWrapper.from_pretrained(repo_id)) == 0
    assert not list(tmp_path.glob("_uploading*"))


def test_a_push_waits_as_long_as_the_rate_limit_asks(tmp_path, hub, repo_id):
    trainer = tiny.trainer(tmp_path, hub_model_id=repo_id)
    hub.faults[f"{repo_id}/commit"] = RateLimit(seconds=1.5)  # the fixture's own retries do not wait at all
    trainer.push_to_hub()
    assert tiny.distance(AutoModelForCausalLM.from_pretrained(repo_id), trainer.policy_model) == 0


SLOW_UPLOADS = """
import datetime, sys
from torch import distributed
from hf_ppo_ext import PolicyAndValueWrapper
from tests.classic import parts
from tests.support import tiny

folder, name = sys.argv[1:]
trainer = tiny.trainer(f"{folder}/run", hub_model_id=f"{name}-trainer")
distributed.barrier()
distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=4))  # once the slow imports are over
trainer.push_to_hub()
PolicyAndValueWrapper(tiny.policy(), tiny.classifier()).push_to_hub(f"{name}-wrapper")
pushing = {"push_to_hub": True, "hub_model_id": f"{name}-fit"}
tiny.fit(tiny.policy(), f"{folder}/fit", processing_class=tiny.tokenizer(), **pushing)
parts.trainer(push_to_hub_if_best_kwargs={"repo_id": f"{name}-classic"}).step(*parts.episodes())
distributed.barrier()
"""


@pytest.mark.slow
def test_other_processes_outwait_an_upload_that_is_longer_than_their_timeout(tmp_path, hub, repo_id):
    class Slow(threading.Event):
        def wait(self, timeout):
            time.sleep(6)

    ways = ("trainer", "wrapper", "fit", "classic")
    hub.faults[f"{repo_id}-({'|'.join(ways)})/commit"] = Slow()
    (tmp_path / "job.py").write_text(SLOW_UPLOADS)
    processes.torchrun(tmp_path / "job.py", tmp_path, repo_id)
    assert all("model.safetensors" in hub.repos[f"{repo_id}-{way}"].files for way in ways)
