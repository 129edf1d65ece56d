import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

from hf_ppo_ext import Critic, PolicyAndValueWrapper, __version__
from tests.support import killable_job, processes, tiny

FIXTURES = Path(__file__).parents[1] / "fixtures"


def noisy(completion_ids, **kwargs):
    return [score + random.random() + torch.rand(()).item() for score in tiny.high_tokens(completion_ids)]


@pytest.mark.parametrize(
    ("family", "adapter"),
    [("gpt2", True), ("gpt_neox", False), ("mixtral", False), ("mixtral", True), ("cohere", False)],
)
def test_resumed_equals_whole_mid_epoch_and_at_its_end(family, adapter, tmp_path):
    def build(folder):
        settings = {"max_steps": 5, "save_steps": 1, "logging_steps": 2, "gradient_accumulation_steps": 2}
        settings |= {"num_mini_batches": 2, "normalize_scores": True, "kl_target": 0.5, "kl_horizon": 50}
        adapters = {"peft_config": tiny.lora(target_modules=["q_proj"]) if family == "mixtral" else tiny.lora()}
        adapters["value_peft_config"] = tiny.lora() if family in ("gpt2", "llama") else None
        return tiny.trainer(folder, family, reward_funcs=noisy, **settings, **adapters if adapter else {})

    whole = build(tmp_path)
    whole.train()
    for step in (2, 3, 5):  # an epoch is two updates
        resumed = build(tmp_path / str(step))
        resumed.train(resume_from_checkpoint=tmp_path / f"checkpoint-{step}")
        assert tiny.distance(whole, resumed) == 0
        assert (tiny.logs(whole), whole.state.episode) == (tiny.logs(resumed), resumed.state.episode)


@pytest.mark.parametrize("look", ["evaluate", "generate_completions"])
def test_looking_first_does_not_cancel_the_resume(look, tmp_path):
    whole = tiny.trained(tmp_path, save_steps=1)
    settings = {"eval_dataset": tiny.prompts(2), "save_strategy": "epoch"}
    resumed = tiny.trainer(tmp_path, resume_from_checkpoint=str(tmp_path / "checkpoint-1"), **settings)
    getattr(resumed, look)()
    assert resumed.state.global_step == 1
    resumed.train()
    assert tiny.distance(whole, resumed) == 0


def test_a_stream_resumes_at_its_place(tmp_path):
    settings = {"max_steps": 4, "save_steps": 3, "train_dataset": tiny.prompts(10).to_iterable_dataset().shuffle(0)}
    whole = tiny.trained(tmp_path, **settings)
    assert (
        tiny.distance(whole, tiny.trained(tmp_path, resume_from_checkpoint=str(tmp_path / "checkpoint-3"), **settings))
        == 0
    )


@pytest.mark.parametrize("adapter", [False, True], ids=["full", "lora"])
def test_the_reference_is_the_original_even_when_the_model_is_the_checkpoint(adapter, tmp_path):
    tiny.policy().save_pretrained(tmp_path / "base")
    whole = tiny.trained(
        tmp_path, model=str(tmp_path / "base"), peft_config=tiny.lora() if adapter else None, save_steps=1
    )
    checkpoint = str(tmp_path / "checkpoint-1")
    assert (
        tiny.distance(whole, tiny.trained(tmp_path, model=checkpoint, resume_from_checkpoint=checkpoint, save_steps=1))
        == 0
    )


@pytest.mark.parametrize("strategy", ["steps", "best"])
@pytest.mark.parametrize(("limit", "left"), [(1, [2]), (3, [2, 4, 5])])
def test_the_best_policy_and_critic_come_back_together(strategy, limit, left, tmp_path):
    def peaks_at_two(completion_ids, trainer_state, **kwargs):
        return [score - 10 * abs(trainer_state.global_step - 2) for score in tiny.high_tokens(completion_ids)]

    settings = {"save_strategy": strategy, "save_steps": 1, "save_total_limit": limit, "load_best_model_at_end": True}
    trainer = tiny.trainer(
        tmp_path,
        "gpt_neox",
        reward_funcs=peaks_at_two,
        eval_dataset=tiny.prompts(2),
        eval_strategy="steps",
        max_steps=5,
        **settings,
    )
    at_step = {}
    trainer.add_callback(tiny.on_step_end(lambda state: at_step.update({state.global_step: tiny.weights(trainer)})))
    trainer.train()
    assert tiny.distance(trainer, at_step[2]) == 0 < tiny.distance(trainer, at_step[5])
    left = [1, 2] if (strategy, limit) == ("best", 3) else left
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == [f"checkpoint-{step}" for step in left]


def cut_short(path):
    os.truncate(path, 10)


def half_zeros(path):
    size = path.stat().st_size
    os.truncate(path, size // 2)
    os.truncate(path, size)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("optimizer.pt", os.remove),
        ("_value_model/trained_tensors.safetensors", cut_short),
        ("critic_memory.safetensors", os.remove),
        ("ppo_state.json", cut_short),
        ("model.safetensors", half_zeros),
    ],
)
@pytest.mark.filterwarnings("ignore:.* belonged to another run")
def test_a_damaged_checkpoint_is_passed_over_aloud(name, damage, tmp_path):
    whole = tiny.trained(tmp_path, save_steps=1)
    damage(tmp_path / "checkpoint-2" / name)
    resumed = tiny.trainer(tmp_path, save_steps=1)
    with pytest.raises(ValueError, match=f"incomplete.*{name}"):
        resumed.train(tmp_path / "checkpoint-2")
    with pytest.warns(UserWarning, match="checkpoint-1, the newest whole"):
        resumed.train(True)
    assert tiny.distance(whole, resumed) == 0


def test_a_new_run_in_an_old_folder_says_so_and_resumes_itself(tmp_path):
    tiny.trained(tmp_path, save_steps=3, max_steps=3, seed=1)
    with pytest.warns(UserWarning, match="beside an earlier run's checkpoints.*checkpoint-3"):
        whole = tiny.trained(tmp_path, save_steps=1)
    shutil.rmtree(tmp_path / "checkpoint-2")
    assert tiny.distance(whole, tiny.trained(tmp_path, save_steps=1, resume_from_checkpoint=True)) == 0
    for step in (1, 2):
        half_zeros(tmp_path / f"checkpoint-{step}" / "optimizer.pt")
    with pytest.raises(ValueError, match=r"no whole checkpoint.*checkpoint-3 is an earlier run's"):
        tiny.trainer(tmp_path).train(True)


def test_weights_that_are_not_finite_replace_nothing(tmp_path):
    class Poison(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            if state.global_step == 1:
                model.lm_head.weight.grad[3, 5] = torch.nan

    trainer = tiny.trainer(tmp_path, save_steps=1, save_total_limit=1, callbacks=[Poison()])
    trainer.save_model()
    exported = (tmp_path / "model.safetensors").read_bytes()
    for attempt in (trainer.train, trainer.save_model):
        with pytest.raises(FloatingPointError, match="not finite"):
            attempt()
    assert [path.name for path in tmp_path.glob("*checkpoint*")] == ["checkpoint-1"]
    assert (tmp_path / "model.safetensors").read_bytes() == exported


def test_rotation_spares_a_users_copy(tmp_path):
    (tmp_path / "checkpoint-9-keep").mkdir()
    tiny.trained(tmp_path, save_steps=1, save_total_limit=1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["_episodes", "checkpoint-2", "checkpoint-9-keep"]


@pytest.mark.parametrize("room", [100, 50_000, 120_000], ids=["config", "weights", "optimizer"])
def test_a_full_disk_is_explained_and_costs_no_checkpoint(room, tmp_path):
    trainer = tiny.trainer(tmp_path, save_steps=1, save_total_limit=1, logging_strategy="no")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    trainer.add_callback(
        tiny.on_step_end(
            lambda state: state.global_step == 2 and resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        )
    )
    try:
        with pytest.raises(OSError, match=r"Could not write .*checkpoint-2.*disk is full"):
            trainer.train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["_episodes", "checkpoint-1"]
    assert tiny.distance(trainer, tiny.trained(tmp_path, resume_from_checkpoint="true")) == 0


def test_checkpoints_that_cannot_resume_say_why(tmp_path):
    tiny.trained(tmp_path, save_steps=1)
    tiny.trained(tmp_path / "light", save_steps=1, save_only_model=True)
    tiny.policy().save_pretrained(tmp_path / "trl" / "checkpoint-1")
    newer = shutil.copytree(tmp_path / "checkpoint-1", tmp_path / "newer") / "ppo_state.json"
    record = json.loads(newer.read_text())
    assert record["hf_ppo_ext_version"] == __version__
    newer.write_text(json.dumps(record | {"format_version": 99, "hf_ppo_ext_version": "9.1.0"}))
    for checkpoint, settings, message in (
        ("trl/checkpoint-1", {}, "no critic.*pass the folder as `model`"),
        ("light/checkpoint-1", {}, "save_only_model"),
        ("newer", {}, f"written by hf_ppo_ext 9.1.0 .* installed {__version__} .* Upgrade hf_ppo_ext to 9.1.0"),
        ("checkpoint-1", {"gradient_accumulation_steps": 2}, r"batch_size=4 \(now 8\)"),
        ("checkpoint-1", {"num_generations": 2}, r"num_generations=1 \(now 2\)"),
        ("checkpoint-1", {"optim": "sgd"}, r"optim='adamw_torch\w*' \(now 'sgd'\)"),
        ("checkpoint-1", {"value_learning_rate": 0.1}, r"value_learning_rate=None \(now 0.1\)"),
        ("checkpoint-1", {"value_model": tiny.classifier(num_hidden_layers=1)}, "critic .* does not fit"),
        ("checkpoint-1", {"peft_config": tiny.lora()}, "policy .* does not fit"),
    ):
        trainer = tiny.trainer(tmp_path, **settings)
        before = tiny.weights(trainer)
        with pytest.raises(ValueError, match=message):
            trainer.train(tmp_path / checkpoint)
        assert tiny.distance(trainer, before) == 0


@pytest.mark.slow
def test_killed_and_resumed_ends_with_the_whole_runs_weights(tmp_path):
    """Set KILLS=20 for the long version."""
    kills, rng, during_saves = int(os.environ.get("KILLS", 2)), random.Random(0), 0
    updates, unfinished = 4 * kills, tmp_path / "killed" / "_unfinished-checkpoint"
    command = ["-m", killable_job.__name__, str(tmp_path / "killed"), str(updates)]
    for kill in range(kills):
        with subprocess.Popen([sys.executable, *command], env=processes.environment(), stdout=-1, text=True) as process:
            saves = (line for line in process.stdout if line == "about to save\n")
            for _ in range(rng.randint(1, 2)):
                next(saves)
            if kill % 2:
                time.sleep(rng.uniform(0.005, 0.25))
            while not kill % 2 and not any(unfinished.glob("*.safetensors")) and process.poll() is None:
                time.sleep(0.001)
            process.kill()
        during_saves += unfinished.exists()
    processes.python(*command)
    whole = killable_job.build(tmp_path / "whole", updates)
    whole.train()
    assert during_saves > 0
    assert tiny.distance_to_saved(whole, PolicyAndValueWrapper.from_pretrained(tmp_path / "killed")) == 0


@pytest.mark.parametrize(
    ("version", "kind"),
    [(1, "full"), (1, "lora"), (2, "lora"), (3, "lora"), (4, "probe")],
    ids=["format_1-full", "format_1-lora", "format_2-lora", "format_3-lora", "format_4-probe"],
)
def test_stored_checkpoints_still_open(version, kind, tmp_path, monkeypatch):
    """Never regenerate these fixtures: they stand for what users have stored."""
    checkpoint = FIXTURES / f"format-{version}" / kind
    expected = json.loads((FIXTURES / f"format-{version}" / "expected.json").read_text())[kind]
    trainer = tiny.format_1_trainer(
        tmp_path, kind, FIXTURES / "format-1" / "full" / "_reference", max_staleness=int(version > 2)
    )
    only_a_name = (version, kind) == (1, "lora")
    with pytest.warns(UserWarning, match="trained on the base 'base'") if only_a_name else nullcontext():
        trainer.train(checkpoint)
    assert trainer.state.episode == 8
    if version == 3:  # its new head goes on under today's rule, which changes the values and their loss
        del expected["log"]["loss"], expected["log"]["val/mean_value"]
    assert {name: tiny.logs(trainer)[-1][name] for name in expected["log"]} == pytest.approx(expected["log"], abs=1e-4)
    monkeypatch.chdir(tmp_path)  # a probe's checkpoint leaves its backbone to the adapter's base, the folder "base"
    shutil.copytree(FIXTURES / "format-1" / "full" / "_reference", "base")
    assert Critic.from_pretrained(checkpoint).score("w7 w8") == pytest.approx(expected["value"], abs=1e-5)
