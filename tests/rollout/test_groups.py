"""Several responses to a prompt, in training and in evaluation."""

import itertools

import pytest

from hf_ppo_ext.data.datasets import training_loader
from hf_ppo_ext.distributed.ranks import Ranks
from hf_ppo_ext.rollout.request import EpisodeSeeds
from tests.support import tiny

ROWS = [{"prompt": f"w{index} w7 w8"} for index in range(10, 14)]


def test_sizes_count_responses_and_equal_groups_are_logged(tmp_path):
    seen = []

    def reward(prompts, completion_ids):
        seen.append((prompts, completion_ids))
        return [1.0, 1.0, 0.0, 1.0]

    order = {"train_sampling_strategy": "sequential", "max_steps": -1, "num_train_epochs": 1}
    trainer = tiny.trained(tmp_path, train_dataset=ROWS, reward_funcs=reward, num_generations=2, **order)
    assert (trainer.args.total_episodes, trainer.state.global_step, trainer.state.epoch) == (8, 2, 1)
    assert [prompt for prompts, _ in seen for prompt in prompts] == [row["prompt"] for row in ROWS for _ in range(2)]
    assert len({tuple(ids) for ids in seen[0][1]}) == 4
    assert tiny.column(trainer, "frac_reward_zero_std") == [0.5, 0.5]
    with pytest.raises(ValueError, match="repeat your queries"):
        trainer.step([[7]], [[8]], [1.0])


def test_a_group_is_prefilled_once_and_trains_as_repeated_prompts_do(tmp_path):
    def trained(rows, size):
        settings = {**tiny.SGD, "max_steps": 1, "train_sampling_strategy": "sequential", "num_generations": size}
        trainer, passes = tiny.trainer(tmp_path, train_dataset=rows, value_model=tiny.classifier(), **settings), []
        trainer.policy_model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: passes.append(ids[0].numel()))
        trainer.train()
        return trainer, passes[0]

    rows = [{"prompt": "w7 w8"}, {"prompt": "w9 w10 w11"}]
    (grouped, few), (repeated, many) = trained(rows, 2), trained([rows[0]] * 2 + [rows[1]] * 2, 1)
    assert (few, many) == (5, 10) and tiny.distance(grouped, repeated) < 1e-6


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(("local", "expected"), [(4, [[0, 0, 0, 0], [1, 1, 1, 1]]), (2, [[0, 0], [0, 0]])])
def test_processes_get_whole_groups_where_they_fit(local, expected, is_stream, tmp_path):
    args = tiny.settings(tmp_path, per_device_train_batch_size=local, train_sampling_strategy="sequential")
    args.num_generations, args.batch_size = 4, 2 * local
    numbers = []
    for rank in (Ranks(0, 2), Ranks(1, 2)):
        rows = next(iter(training_loader(dict.fromkeys("abcd").keys() if is_stream else ROWS, args, rank)))
        own = [EpisodeSeeds((), rank, 0, args.episodes_per_deal).number(row) for row in range(local)]
        assert [index for index, _ in rows] == expected[rank.index] == [number // 4 for number in own]
        numbers += own
    assert sorted(numbers) == list(range(2 * local))


@pytest.mark.parametrize(
    ("threshold", "expected"),
    [(1.0, {1: 1 / 6, 2: 1 / 3, 3: 1 / 2}), (0.5, {1: 1 / 2, 2: 5 / 6, 3: 1})],  # 1 and 0 of 3 pass, or 2 and 1
)
def test_pass_at_k(threshold, expected, tmp_path):
    scores = iter([1.0, 0.5, 0.0, 0.0, 0.0, 0.5])
    settings = {"num_generations_eval": 3, "pass_threshold": threshold, "eval_dataset": ROWS[:2]}
    trainer = tiny.trainer(tmp_path, reward_funcs=lambda prompts: [*itertools.islice(scores, len(prompts))], **settings)
    rates = {name: value for name, value in trainer.evaluate().items() if "pass@" in name}
    assert rates == pytest.approx({f"eval_pass@{k}": rate for k, rate in expected.items()})


@pytest.mark.parametrize("temperature", [0, 1e-4])
def test_a_cold_evaluation_is_greedy_and_measures_kl_at_the_training_temperature(temperature, tmp_path):
    seen, policy, reference = [], tiny.policy(), tiny.policy(seed=5)
    trainer = tiny.trainer(
        tmp_path,
        ref_model=reference,
        reward_funcs=lambda completion_ids: seen.extend(completion_ids) or [0.0],
        eval_dataset=ROWS[:1],
        eval_temperature=temperature,
    )
    kl, prompt = trainer.evaluate()["eval_kl"], [10, 7, 8]
    assert seen == [tiny.greedy(policy, prompt, 6)]
    ours, theirs = (tiny.plain_logprobs(model, prompt, seen[0], 0.7).sum().item() for model in (policy, reference))
    assert kl == pytest.approx(ours - theirs, abs=1e-4)
