"""`max_staleness=1`."""

import json
import random
import sqlite3
import threading

import numpy as np
import pytest
import torch
from huggingface_hub import list_repo_files, snapshot_download
from torch.testing import assert_close
from torch.utils.data import DataLoader

from hf_ppo_ext import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer
from tests.support import gyms, tiny, tools

AHEAD = {"max_staleness": 1}
SECRET = "hf_" + "a1B2" * 9


def noisy(completion_ids, **kwargs):
    return [score + random.random() for score in tiny.high_tokens(completion_ids)]


def watched(trainer):
    """Train, and return each update's rollout, its evaluation and the policy that it began with."""
    seen = []

    def compute_rewards(rollout, scores, old):
        seen.append((rollout, old, tiny.weights(trainer.policy_model)))
        return PPOTrainer.compute_rewards(trainer, rollout, scores, old)

    trainer.compute_rewards = compute_rewards
    trainer.train()
    return seen


def own_loop(prompts, trainer):
    ids = trainer.processing_class(prompts)["input_ids"]
    responses = [[7, 8, 18 + index] for index in range(len(ids))]
    return {"prompt_ids": ids, "completion_ids": responses, "logprobs": None, "env_mask": [[1, 0, 1]] * len(ids)}


@pytest.mark.parametrize("parts", [{}, {"rollout_func": own_loop}], ids=["builtin", "rollout_func"])
def test_each_rollout_comes_from_the_weights_of_one_update_before(parts, tmp_path):
    seen, model = watched(tiny.trainer(tmp_path, max_steps=4, **AHEAD, **parts)), tiny.policy()
    for step, (rollout, old, weights) in enumerate(seen):
        for state, logprobs in ((seen[max(0, step - 1)][2], old.sampler_logprobs), (weights, old.logprobs)):
            model.load_state_dict(state)
            for row, episode in enumerate(rollout.episodes):
                mask = rollout.policy_mask[row, : len(episode.response)]
                expected = tiny.plain_logprobs(model, episode.prompt.ids, episode.response, 0.7)
                assert_close(logprobs[row, : len(mask)][mask], expected[mask], atol=1e-4, rtol=0)
        assert (step > 0) == ((old.logprobs - old.sampler_logprobs).abs().max() > 0.01)


def second_update(folder, **settings):
    """The policy loss of a stale rollout whose advantages are all 1, and its old and its sampler's probabilities."""
    settings |= {**AHEAD, "num_ppo_epochs": 1, "kl_coef": 0.0, "whiten_advantages": False, "lam": 1.0, "vf_coef": 0.0}
    trainer = tiny.trainer(folder, reward_funcs=lambda prompts: [1.0] * len(prompts), learning_rate=0.03, **settings)
    rollout, old, _ = watched(trainer)[1]
    mask = rollout.policy_mask
    return tiny.logs(trainer)[1]["loss/policy_avg"], old.logprobs[mask].exp(), old.sampler_logprobs[mask].exp()


@pytest.mark.parametrize("recipe", [None, "sao"])
def test_the_loss_is_weighed_against_the_sampler_up_to_the_cap(recipe, tmp_path):
    given = recipe and PPOConfig.from_recipe(recipe, use_cpu=True).importance_weight_cap
    loss, old, sampler = second_update(tmp_path, importance_weight_cap=given)
    expected = {cap: -(old / sampler).clamp(max=cap).mean().item() for cap in (2, 6)}
    assert loss == pytest.approx(expected[6 if recipe else 2], abs=1e-4) and expected[6] < expected[2] - 1e-3


def test_dppo_on_a_stale_rollout_gives_its_authors_loss(tmp_path):
    loss, old, sampler = second_update(tmp_path, policy_loss="dppo", cliprange=0.02, importance_weight_cap=1e6)
    assert loss == pytest.approx(-(old.minimum(sampler + 0.02) / sampler).mean().item(), abs=1e-4)
    assert (old > sampler + 0.03).any()


@pytest.mark.parametrize("kind", ["rows", "stream", "loader", "groups"])
@pytest.mark.filterwarnings("ignore:For 5 updates all episodes have had the same score")
def test_it_sees_the_same_prompts_in_the_same_order_and_samples_no_more(kind, tmp_path):
    def prompts_of(**settings):
        seen, rows = [], tiny.prompts(9)

        def reward(prompts, trainer_state):
            seen.append((trainer_state.global_step, prompts))
            return [0.0] * len(prompts)

        settings |= {"train_dataset": rows.to_iterable_dataset() if kind == "stream" else rows, "max_steps": 5}
        settings |= {"num_generations": 2} if kind == "groups" else {}
        trainer = tiny.trainer(tmp_path, reward_funcs=reward, response_length=1, num_ppo_epochs=1, **settings)
        if kind == "loader":
            trainer.dataloader = DataLoader(list(rows), batch_size=3, shuffle=True)
        trainer.train()
        return seen

    assert prompts_of(**AHEAD) == prompts_of()


def test_reward_functions_run_during_the_update_and_reward_models_on_the_main_thread(tmp_path):
    is_training, is_scoring, threads = threading.Event(), threading.Event(), set()

    def judge(prompts, trainer_state):
        if trainer_state.global_step:
            is_scoring.set()
            assert is_training.wait(20)
        return [0.0] * len(prompts)

    def compute_policy_loss(batch):
        is_training.set()
        assert is_scoring.wait(20)
        return PPOTrainer.compute_policy_loss(trainer, batch)

    model = tiny.classifier()
    model.score.register_forward_hook(lambda *_: threads.add(threading.current_thread()))
    trainer = tiny.trainer(tmp_path, reward_model=model, reward_funcs=judge, **AHEAD)
    trainer.compute_policy_loss = compute_policy_loss
    trainer.train()
    assert threads == {threading.main_thread()} and len(tiny.column(trainer, "time/wait")) == 1


BUILDERS = {
    "plain": lambda folder, **more: tiny.trainer(folder, reward_funcs=noisy, train_dataset=tiny.prompts(8), **more),
    "shared": lambda folder, **more: tiny.trainer(
        folder, model=AutoModelForCausalLMWithValueHead(tiny.policy()), **more
    ),
    "tools": lambda folder, **more: tools.trainer(folder, temperature=3.0, num_generations=2, **more),
    "gym": gyms.trainer,
}


@pytest.mark.parametrize("kind", BUILDERS)
def test_resuming_is_exact(kind, tmp_path):
    settings = {"max_steps": 4, "save_steps": 1, "num_ppo_epochs": 1, **AHEAD}
    whole = BUILDERS[kind](tmp_path, **settings)
    whole.train()
    for step in (1, 2) if kind == "plain" else (2,):
        resumed = BUILDERS[kind](tmp_path / str(step), **settings)
        resumed.train(tmp_path / f"checkpoint-{step}")
        assert tiny.distance(whole, resumed) == 0 and tiny.logs(whole) == tiny.logs(resumed)


def test_evaluating_between_updates_changes_nothing(tmp_path):
    settings = {"max_steps": 3, "reward_funcs": noisy, **AHEAD}
    looking = {"eval_dataset": tiny.prompts(2), "eval_strategy": "steps", "eval_steps": 1, "num_sample_generations": 3}
    assert tiny.distance(tiny.trained(tmp_path, **settings), tiny.trained(tmp_path, **settings, **looking)) == 0


def test_the_pending_rollout_keeps_a_rows_objects_and_secrets_out_of_files_and_off_the_hub(tmp_path, repo_id):
    rows = [{"prompt": "w7", "array": np.ones(2), "client": object(), "note": f"key {SECRET}"}] * 4
    settings = {"train_dataset": rows, "max_steps": 2, "save_steps": 1, **AHEAD}
    tiny.trained(tmp_path / "run", push_to_hub=True, hub_model_id=repo_id, hub_strategy="all_checkpoints", **settings)
    [stored] = (tmp_path / "run/checkpoint-1").glob("*pending*")
    assert SECRET not in stored.read_text() and len(json.loads(stored.read_text())["episodes"]) == 4
    [(rollout, *_)] = watched(tiny.trainer(tmp_path, resume_from_checkpoint=str(stored.parent), **settings))
    assert all(rollout.episodes[0].prompt.columns[name] is rows[0][name] for name in ("array", "client", "note"))

    assert not any("pending" in name for name in list_repo_files(repo_id))
    snapshot_download(repo_id, local_dir=tmp_path / "copy")
    with pytest.warns(UserWarning, match="lacks its pending rollout"):
        from_hub = tiny.trained(tmp_path / "b", resume_from_checkpoint=str(tmp_path / "copy/checkpoint-1"), **settings)
    assert from_hub.state.episode == 8


def test_an_error_in_the_background_stops_the_run_after_the_update_before_it_is_saved(tmp_path):
    def judge(prompts, trainer_state):
        return [1 / (trainer_state.global_step - 2)] * len(prompts)

    trainer = tiny.trainer(tmp_path, reward_funcs=judge, max_steps=4, save_steps=1, **AHEAD)
    with pytest.raises(RuntimeError, match="judge raised ZeroDivisionError"):
        trainer.train()
    assert trainer.state.global_step == 2
    resumed = tiny.trained(tmp_path, max_steps=4, save_steps=1, resume_from_checkpoint=True, **AHEAD)
    assert resumed.state.episode == 16


def test_refusals(tmp_path):
    with pytest.raises(ValueError, match="max_staleness must be 0 or 1"):
        tiny.settings(tmp_path, max_staleness=2)
    with pytest.raises(ValueError, match="max_staleness acts on the rollouts of train"):
        tiny.trainer(tmp_path, **AHEAD).step([[7]], [[8]], [torch.tensor(1.0)])


@pytest.mark.parametrize("need", ["math_verify", "sqlite3"])
def test_a_function_that_needs_the_main_thread_scores_as_it_does_without_staleness(need, tmp_path):
    library, database = pytest.importorskip(need), sqlite3.connect(":memory:")

    def careful(prompts):
        try:
            if need == "sqlite3":
                return [database.execute("select 1").fetchone()[0]] * len(prompts)
            return [float(library.verify(library.parse("$1/2$"), library.parse("$0.5$")))] * len(prompts)
        except Exception:
            return [0.0] * len(prompts)

    assert (
        tiny.column(tiny.trained(tmp_path, reward_funcs=careful, max_steps=3, **AHEAD), "objective/scores") == [1] * 3
    )


def test_ctrl_c_in_a_reward_function_leaves_no_optimizer_running(tmp_path):
    def judge(prompts, trainer_state):
        if trainer_state.global_step:
            raise KeyboardInterrupt
        return [*range(len(prompts))]

    trainer, steps = tiny.trainer(tmp_path, reward_funcs=judge, num_ppo_epochs=6, **AHEAD), []
    trainer.optimizer.optimizer.register_step_post_hook(lambda *_: steps.append(1))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert len(steps) == 5  # the sixth is Trainer's
