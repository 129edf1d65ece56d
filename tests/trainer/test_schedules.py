"""Trainer's frequencies and callbacks, counted in updates."""

import json
import os
import signal
import time
from statistics import fmean

import pytest
import torch
from transformers import EarlyStoppingCallback, PreTrainedModel, TrainerCallback

from hf_ppo_ext import PPOTrainer
from tests.support import tiny


def steps_with(trainer, name):
    return [line["step"] for line in trainer.state.log_history if name in line]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"generate_completions_steps": 2, "num_sample_generations": 6}, [2, 4, 6]),
        ({"generate_completions_steps": 0.4}, [3, 6]),
        ({"generate_completions_strategy": "epoch"}, [4, 6]),
        ({"generate_completions_strategy": "no", "num_sample_generations": 6}, []),
        ({"generate_completions_steps": 0, "num_sample_generations": 6}, []),
        ({"num_sample_generations": 2}, [1, 4]),
    ],
)
def test_completions_schedule_calls_the_overridable_method(settings, expected, tmp_path):
    calls = []

    class Overriding(PPOTrainer):
        def generate_completions(self, sampling=False):
            calls.append((self.state.global_step, sampling))

    args = tiny.settings(tmp_path, max_steps=6, **settings)
    Overriding(
        args, tiny.tokenizer(), tiny.policy(), train_dataset=tiny.prompts(), reward_funcs=tiny.high_tokens
    ).train()
    assert calls == [(step, True) for step in expected]


def test_completions_of_fixed_prompts_reach_the_console_and_files(tmp_path, capsys):
    tiny.trained(tmp_path, generate_completions_steps=1, num_completions_to_print=1, logging_strategy="no")
    files = [
        [*map(json.loads, path.read_text().splitlines())] for path in sorted(tmp_path.glob("_completions/*.jsonl"))
    ]
    for step, records in enumerate(files, start=1):
        assert [(record["step"], record["query"]) for record in records] == [
            (step, p) for p in tiny.prompts()["prompt"][:4]
        ]
    printed = capsys.readouterr().out
    assert (len(files), printed.count("Completions at step"), printed.count("├")) == (2, 2, 0)


def test_all_frequencies_count_updates(tmp_path):
    frequencies = {
        "logging_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 3,
        "eval_on_start": True,
        "save_steps": 4,
    }
    shared = {"max_steps": 6, "gradient_accumulation_steps": 2, "num_mini_batches": 2, "warmup_steps": 2}
    trainer = tiny.trained(tmp_path, eval_dataset=tiny.prompts(5), **frequencies, **shared)
    every = tiny.trained(tmp_path / "every", **shared)
    assert (steps_with(trainer, "objective/kl"), steps_with(trainer, "eval_score")) == ([2, 4, 6], [0, 3, 6])
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-4", "checkpoint-6"]
    assert tiny.column(trainer, "episode") == [16, 32, 48]
    assert tiny.column(every, "lr") == pytest.approx([0, 0.005, 0.01, 0.0075, 0.005, 0.0025])
    scores = tiny.column(every, "objective/scores")
    assert tiny.column(trainer, "objective/scores") == pytest.approx([fmean(scores[i : i + 2]) for i in (0, 2, 4)])


def test_evaluation_matches_plain_passes_over_every_row(tmp_path):
    rows = []

    def reward(prompts, completion_ids, **kwargs):
        rows.extend(zip(tiny.tokenizer()(prompts)["input_ids"], completion_ids, strict=True))
        return tiny.high_tokens(completion_ids)

    policy, reference, critic, held_out = tiny.policy(), tiny.policy(seed=3), tiny.classifier(), tiny.prompts(11)
    trainer = tiny.trainer(tmp_path, model=policy, ref_model=reference, value_model=critic, reward_funcs=reward)
    metrics = trainer.evaluate(held_out)
    assert [prompt for prompt, _ in rows] == tiny.ragged(11)

    scores, kls, returns, values = tiny.high_tokens([response for _, response in rows]), [], [], []
    for (prompt, response), score in zip(rows, scores, strict=True):
        kl = tiny.plain_logprobs(policy, prompt, response, 0.7) - tiny.plain_logprobs(reference, prompt, response, 0.7)
        slots = min(len(response) + 1, 6)
        kls.append(kl.sum().item())
        returns += [score - 0.05 * kl[slot:].sum().item() for slot in range(slots)]
        values.append(tiny.plain_values(critic, prompt + response)[len(prompt) - 1 :][:slots].detach())
    returns = torch.tensor(returns)
    expected = {
        "eval_score": fmean(scores),
        "eval_kl": fmean(kls),
        "eval_rlhf_reward": fmean(scores) - 0.05 * fmean(kls),
        "eval_response_length": fmean(len(response) for _, response in rows),
        "eval_stop_rate": fmean(response[-1] == tiny.EOS for _, response in rows),
        "eval_value_explained_variance": 1 - ((returns - torch.cat(values)).var() / returns.var()).item(),
    }
    for place, slot in (("start", 0), ("end", -1)):
        pairs = torch.tensor([[row[slot] for row in values], scores])
        expected[f"eval_value_correlation_{place}"] = pairs.corrcoef()[0, 1].item()
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-4)

    trainer.args.per_device_eval_batch_size = 3
    several = trainer.evaluate({"a": held_out.to_iterable_dataset(), "b": tiny.prompts(2)})
    assert several["eval_a_score"] == metrics["eval_score"] != several["eval_b_score"]


@pytest.mark.parametrize("sets", [tiny.prompts(2), {"a": tiny.prompts(2)}], ids=["one", "dict"])
def test_early_stopping_follows_the_score(sets, tmp_path):
    def peaks_at_two(prompts, trainer_state, **kwargs):
        return [-abs(trainer_state.global_step - 2.0)] * len(prompts)

    stopping = {"callbacks": [EarlyStoppingCallback(2)], "eval_strategy": "steps", "max_steps": 9}
    assert tiny.trained(tmp_path, reward_funcs=peaks_at_two, eval_dataset=sets, **stopping).state.global_step == 4


def test_callbacks_see_one_step_per_update_and_a_plain_model(tmp_path):
    seen = []

    class Sampler(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            assert isinstance(model, PreTrainedModel)
            length = model.generate(torch.tensor([[7]]), min_new_tokens=2, max_new_tokens=2).shape[1]
            seen.append((state.global_step, state.episode, length, model.policy, model.value_model))

    trainer = tiny.trained(tmp_path, callbacks=[Sampler()], gradient_accumulation_steps=2)
    assert seen == [(step, 8 * step, 3, trainer.model.policy, trainer.model.value_model) for step in (1, 2)]


def test_training_twice_starts_a_new_schedule_from_the_current_weights(tmp_path):
    trainer = tiny.trained(tmp_path)
    first = tiny.weights(trainer)
    trainer.train()
    assert (tiny.column(trainer, "lr"), trainer.state.episode) == ([0.01, 0.005], 8)
    assert tiny.distance(first, trainer) > 0
    assert abs(tiny.column(trainer, "objective/kl")[0]) > 1e-3


def test_settings_may_change_after_construction(tmp_path):
    trainer = tiny.trainer(tmp_path)
    trainer.args.max_steps = 3
    trainer.add_callback(tiny.on_step_end(lambda state: vars(trainer.args).update(kl_coef=0.5, temperature=1.5)))
    trainer.train()
    assert tiny.column(trainer, "objective/kl_coef") == [0.05, 0.5, 0.5]
    assert max(tiny.column(trainer, "val/ratio_deviation")) < 2e-5
    with pytest.raises(AttributeError, match="new PPOTrainer"):
        trainer.reward_model = tiny.classifier()


@pytest.mark.parametrize(("slope", "last_rate"), [(1, 0.01), (-1, 0.001)])
def test_the_plateau_scheduler_wants_a_rising_score(slope, last_rate, tmp_path):
    def linear(prompts, trainer_state, **kwargs):
        return [slope * trainer_state.global_step] * len(prompts)

    plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}, "max_steps": 3}
    trainer = tiny.trained(
        tmp_path, reward_funcs=linear, eval_dataset=tiny.prompts(1), eval_strategy="steps", **plateau
    )
    assert tiny.column(trainer, "lr")[-1] == pytest.approx(last_rate)


@pytest.mark.filterwarnings("ignore:A new run starts beside an earlier run's checkpoints")
@pytest.mark.slow
def test_a_signal_saves_between_updates(tmp_path):
    def interrupted(completion_ids, trainer_state, **kwargs):
        if trainer_state.global_step == 1:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(3.5)  # Trainer waits 3 seconds before it acts on the signal
        return tiny.high_tokens(completion_ids)

    settings = {"enable_jit_checkpoint": True, "max_steps": 4, "final_value_episodes": 32}
    stopped = tiny.trained(tmp_path, reward_funcs=interrupted, **settings)
    assert stopped.state.global_step == 2 and stopped._storage.facts.critic_fit is None
    resumed = tiny.trained(tmp_path, max_steps=4, resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert tiny.distance(resumed, tiny.trained(tmp_path, max_steps=4)) == 0


def test_tokens_and_time_are_reported(tmp_path):
    rows = [{"input_ids": [7, 8, 9]}]
    trainer = tiny.trained(tmp_path, train_dataset=rows, stop_token="none", include_num_input_tokens_seen="non_padding")
    assert trainer.state.num_input_tokens_seen == 2 * 4 * (3 + 6)
    line = trainer.state.log_history[0]
    seconds = sum(line[f"time/{phase}"] for phase in ("sample", "score", "appraise", "optimise"))
    assert line["time/tokens_per_second"] == pytest.approx(4 * 6 / seconds)
