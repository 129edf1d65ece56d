import math

import pytest
import torch

from tests.support import tiny

QUERIES = [torch.tensor(ids) for ids in tiny.ragged(16)]


def run_loop(trainer, until):
    while trainer.state.global_step < until:
        queries = QUERIES[4 * trainer.state.global_step :][:4]
        responses = trainer.generate(queries)
        scores = tiny.high_tokens([response.tolist() for response in responses])
        stats = trainer.step(queries, responses, [torch.tensor(score) for score in scores])
    return stats


def own(tmp_path, **settings):
    return tiny.trainer(tmp_path, train_dataset=None, reward_funcs=None, **settings)


def test_generate_and_step_equal_train(tmp_path):
    settings = {"max_steps": 3, "num_mini_batches": 2, "missing_eos_penalty": 1.0, "max_grad_norm": 0.5}
    settings |= {"normalize_scores": True, "kl_target": 1.0, "kl_horizon": 10}
    trained, stepped = (
        tiny.trained(tmp_path, train_sampling_strategy="sequential", **settings),
        own(tmp_path, **settings),
    )
    stats = run_loop(stepped, 3)
    assert tiny.distance(trained, stepped) == 0
    for theirs, ours in zip(tiny.logs(trained), tiny.logs(stepped), strict=True):
        different = {name for name in theirs if theirs[name] != ours.get(name)}
        assert different == {"epoch", "rewards/high_tokens/mean", "rewards/high_tokens/std"}
    assert {name: stats[name] for name in ("loss", "lr", "grad_norm")}.items() <= tiny.logs(stepped)[-1].items()


@pytest.mark.filterwarnings("ignore:The learning rate stays constant")
@pytest.mark.parametrize("max_steps", [4, -1])
def test_a_loop_saves_and_resumes(max_steps, tmp_path):
    whole, resumed = (own(tmp_path, save_steps=2, max_steps=max_steps) for _ in range(2))
    run_loop(whole, 4)
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-4"]
    resumed.resume(tmp_path / "checkpoint-2")
    assert (resumed.state.global_step, resumed.state.episode) == (2, 8)
    run_loop(resumed, 4)
    assert tiny.distance(whole, resumed) == 0
    assert tiny.logs(whole) == tiny.logs(resumed)


def test_schedules_without_an_end_and_past_it_are_announced(tmp_path):
    with pytest.warns(UserWarning, match="stays constant"):
        assert run_loop(own(tmp_path, max_steps=-1), 3)["lr"] == 0.01
    with pytest.warns(UserWarning, match="schedule ended after 2"):
        run_loop(own(tmp_path), 3)
    with pytest.raises(ValueError, match="max_steps"):
        run_loop(own(tmp_path, max_steps=-1, lr_scheduler_type="cosine"), 1)


def test_masked_tokens_are_context_only_and_credit_crosses_them(tmp_path):
    trainer = own(
        tmp_path, num_ppo_epochs=1, kl_coef=0.0, gamma=0.5, lam=1.0, response_length=4, value_model=tiny.zero_critic()
    )
    logprobs = tiny.plain_logprobs(trainer.policy_model, [7], [8, 9, 10, 11], 0.7).detach()
    stats = trainer.step([[7]], [[8, 9, 10, 11]], [4.0], response_masks=[torch.tensor([1, 0, 0, 1])])
    assert stats["objective/entropy"] == pytest.approx(-(logprobs[0] + logprobs[3]).item(), abs=1e-5)
    assert stats["loss/value_avg"] == pytest.approx((2**2 + 4**2) / 4)  # the critic starts at 0; returns are 2 and 4


def test_each_call_of_generate_samples_anew(tmp_path):
    trainer = own(tmp_path, stop_token=None)
    first, second = (trainer.generate(QUERIES[:1] * 2, top_k=0.0, top_p=1.0, do_sample=True) for _ in range(2))
    assert len({tuple(response.tolist()) for response in first + second}) == 4
    [both] = trainer.generate(QUERIES[:1], max_new_tokens=2, return_prompt=True)
    assert both[:-2].equal(QUERIES[0])
    with pytest.raises(TypeError, match="num_beams=4"):
        trainer.generate(QUERIES, num_beams=4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[7]], [[8], [9]], [1.0]), "1 queries, 2 responses"),
        (([[7]], [[8]], [1.0, 2.0]), "2 rewards for 1"),
        (([[7]], [[]], [1.0]), r"responses\[0\] is empty"),
        (([[7]], [torch.tensor([[8]])], [1.0]), "flat sequence"),
        (([[7]], [[9, tiny.EOS, tiny.PAD]], [1.0]), "ends in padding"),
        (([[7]], [[8]], [math.nan]), "finite"),
        (([[7]], [[8, 9]], [1.0], [[1]]), r"response_masks\[0\]"),
        (([[7]], [[8] * 96], [1.0]), "context window"),
    ],
)
def test_bad_steps_change_nothing(arguments, message, tmp_path):
    trainer = own(tmp_path)
    with pytest.raises(ValueError, match=message):
        trainer.step(*arguments)
    assert trainer.state.global_step == tiny.distance(trainer.policy_model, tiny.policy()) == 0


RESPONSES = [[8, 9, 10], [11, tiny.EOS], [20, 21], [22]]


def test_rollout_func_equals_step_and_its_fields_reach_rewards(tmp_path):
    masks, bonuses = [[1, 0, 1], [1, 1], [0, 1], [1]], [0.0, 1.0, 2.0, 5.0]
    rollout = tiny.replay(RESPONSES, env_mask=masks, bonus=bonuses)
    trained = tiny.trained(
        tmp_path,
        rollout_func=rollout,
        reward_funcs=lambda bonus, **_: bonus,
        max_steps=1,
        train_sampling_strategy="sequential",
    )
    stepped = own(tmp_path, max_steps=1)
    stepped.step(QUERIES[:4], RESPONSES, bonuses, masks)
    assert tiny.distance(trained, stepped) == 0


def test_rollout_func_gets_tokenized_prompts_as_ids(tmp_path):
    def echo(prompts, trainer):
        assert prompts == [[3, 7, tiny.EOS, 4]] * 4
        return {"prompt_ids": prompts, "completion_ids": trainer.generate(prompts), "logprobs": None}

    rows = [{"input_ids": [3, 7, tiny.EOS, 4]}]
    assert (
        tiny.distance(
            tiny.trained(tmp_path, train_dataset=rows, rollout_func=echo), tiny.trained(tmp_path, train_dataset=rows)
        )
        == 0
    )


def test_the_samplers_gap_is_logged_and_corrected_on_request(tmp_path):
    pairs = zip(QUERIES, RESPONSES, strict=False)
    halved = [(tiny.plain_logprobs(tiny.policy(), q.tolist(), r, 0.7) - math.log(2)).tolist() for q, r in pairs]

    def run(learning_rate, **settings):
        settings |= {**tiny.SGD, "learning_rate": learning_rate, "max_steps": 1, "num_ppo_epochs": 1}
        return tiny.trained(
            tmp_path,
            rollout_func=tiny.replay(RESPONSES, logprobs=halved),
            train_sampling_strategy="sequential",
            **settings,
        )

    plain = run(0.03)
    [line] = tiny.logs(plain)
    assert line["sampling/logprob_gap_mean"] == pytest.approx(math.log(2), abs=1e-5)
    assert line["val/ratio_deviation"] < 2e-5
    for cap, weight in ((1.5, 1.5), (5.0, 2.0)):
        assert tiny.distance(plain.policy_model, run(0.03 / weight, importance_weight_cap=cap).policy_model) < 1e-6


@pytest.mark.parametrize(
    ("rollout", "message"),
    [
        (lambda prompts, trainer: {"completion_ids": RESPONSES}, "must return a dict with"),
        (tiny.replay(RESPONSES[:3]), "3 `completion_ids` for 4"),
        (tiny.replay(RESPONSES, logprobs=[[0.0]] * 4), "1 entries for 3 tokens"),
    ],
)
def test_bad_rollouts_are_named(rollout, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        tiny.trained(tmp_path, rollout_func=rollout)
