"""A reward function reads the model's answer, and an episode without a score counts for nothing."""

from functools import partial

import pytest
from trl import rewards

from tests.support import templates, tiny, tools

CALL = '<tool_call>\n{"name": "note", "arguments": {"text": "a long result"}}\n</tool_call><|im_end|>'
THOUGHT = "<|channel>thought\nperhaps 7<channel|>"
HARMONY = "<|channel|>analysis<|message|>perhaps 7<|end|><|start|>assistant<|channel|>final<|message|>"


def given(folder, name, turns, **overrides):
    seen = {}
    templates.sampled(
        templates.trainer(folder, name, turns, reward_funcs=lambda **all: seen.update(all) or [0], **overrides)
    )
    return {name: values[0] for name, values in seen.items() if isinstance(values, list)}


@pytest.mark.parametrize(
    ("name", "turn", "message"),
    [
        ("gemma4", f"{THOUGHT}42<turn|>", {"content": "42", "reasoning_content": "perhaps 7"}),
        ("gptoss", f"{HARMONY}42<|return|>", {"content": "42", "thinking": "perhaps 7"}),
        (
            "gemma4",
            f"It is 42.{THOUGHT}Done.<turn|>",
            {"content": "It is 42.\nDone.", "reasoning_content": "perhaps 7"},
        ),
        ("gptoss", "hello<|return|>", {"content": "hello"}),
        ("qwen3", "<think>7</think>42<|im_end|>", {"content": "<think>7</think>42"}),
        ("deepseek_r1_distill", "7</think>42<｜end▁of▁sentence｜>", {"content": "<think>\n7</think>42"}),
        ("mistral_medium_3_5", "[THINK]7[/THINK]42<eos>", {"content": "[THINK]7[/THINK]42"}),
    ],
)
def test_reasoning_is_not_joined_to_the_answer(name, turn, message, tmp_path):
    assert given(tmp_path, name, [turn])["completions"] == [{"role": "assistant", **message}]


@pytest.mark.parametrize(
    ("name", "turns", "has_tools"),
    [
        ("deepseek_r1_distill", ["7</think>\\boxed{42}<｜end▁of▁sentence｜>"], False),
        ("gemma4", [THOUGHT + "\\boxed{42}<turn|>"], False),
        ("qwen3", ["<think>7</think>\\boxed{42}<|im_end|>"], False),
        ("qwen3", ["<think>7</think>\\boxed{42}<|im_end|>"], True),
        ("qwen3", [CALL, "<think>7</think>\\boxed{42}<|im_end|>"], True),
        ("qwen3", [CALL, "<think>\n\n</think>\\boxed{42}<|im_end|>"], True),
    ],
)
def test_trls_own_rewards_work(name, turns, has_tools, tmp_path):
    length = sum(len(templates.tokenizer(name).encode(turn)) for turn in turns)
    sources = [rewards.think_format_reward, rewards.accuracy_reward, partial(rewards.reasoning_accuracy_reward)]
    sources.append(rewards.get_soft_overlong_punishment(length + 5, 10))
    trainer = templates.trainer(tmp_path, name, turns, reward_funcs=sources, tools=[templates.note] * has_tools)
    _, scores = templates.sampled(trainer, [{"prompt": tools.CHAT, "solution": "42"}])
    assert [each.item() for each in scores.by_source.values()] == [1, 1, 1, -0.5]


def test_a_function_gets_the_mask_of_the_policys_tokens(tmp_path):
    seen = given(tmp_path, "qwen3", [CALL, "b<|im_end|>"], tools=[templates.note])
    own = [token for token, kept in zip(seen["completion_ids"], seen["completion_mask"], strict=True) if kept]
    assert templates.tokenizer("qwen3").decode(own) == f"{CALL}b<|im_end|>"
    assert given(tmp_path, "qwen3", ["b<|im_end|>"])["completion_mask"] == [1, 1]


@pytest.mark.parametrize(
    ("source", "stops"), [({"reward_funcs": tiny.high_tokens}, True), ({"reward_model": tiny.classifier()}, False)]
)
def test_responses_to_text_stop_at_eos_but_in_a_script_of_trls(source, stops, tmp_path):
    trainer = tiny.trainer(tmp_path, stop_token=None, response_length=40, temperature=5.0, **source)
    responses = [ids.tolist() for ids in trainer.generate(tiny.ragged(8))]
    assert any(tiny.EOS in ids for ids in responses) and all(tiny.EOS not in ids[:-1] for ids in responses) == stops


QUERIES, RESPONSES = tiny.ragged(4), tiny.ragged(4, seed=3, longest=5)


@pytest.mark.parametrize("settings", [{}, {"normalize_scores": True, "whiten_rewards": True}])
def test_an_update_with_an_unscored_episode_equals_one_without_it(settings, tmp_path):
    trainers = [tiny.trainer(tmp_path, value_model=tiny.classifier(), **tiny.SGD, **settings) for _ in range(2)]
    with pytest.warns(UserWarning, match="left out"):
        with_it = trainers[0].step(QUERIES, RESPONSES, [None, -5.0, -4.0, -6.0])
    without = trainers[1].step(QUERIES[1:], RESPONSES[1:], [-5.0, -4.0, -6.0])
    assert tiny.distance(*trainers) < 1e-6 and with_it["objective/scores"] == -5
    assert with_it["val/explained_variance"] == pytest.approx(without["val/explained_variance"], abs=1e-5)


@pytest.mark.filterwarnings("ignore:Every reward source with a weight gave None")
def test_an_update_with_no_score_moves_nothing(tmp_path):
    trainer = tiny.trainer(tmp_path, value_model=tiny.classifier(), normalize_scores=True, **tiny.SGD)
    before, metrics = tiny.weights(trainer), trainer.step(QUERIES, RESPONSES, [None] * 4)
    assert tiny.distance(before, trainer) == 0 and "objective/scores" not in metrics


@pytest.mark.filterwarnings("ignore:Every reward source with a weight gave None")
def test_evaluation_and_a_fit_leave_out_unscored_episodes(tmp_path):
    def reward(completions):
        return [[1.0, None, 0.0, None][row % 4] for row in range(len(completions))]

    trainer = tiny.trainer(tmp_path, reward_funcs=reward, num_generations_eval=4, eval_dataset=tiny.prompts(2))
    metrics = trainer.evaluate()
    assert (metrics["eval_score"], metrics["eval_pass@1"], metrics["eval_pass@2"]) == (0.5, 0.5, 1)
    assert "eval_pass@4" not in metrics and trainer.generate_completions()[1]["score"] is None
    assert trainer.fit_critic(32).episodes == 16
    trainer = tiny.trainer(tmp_path, reward_funcs=lambda completions: [each and 3.0 for each in reward(completions)])
    assert trainer.fit_critic(40, target="score").episodes < 30
    assert trainer.evaluate_critic(tiny.prompts(4), prefixes=4, continuations=4).start.calibration[0].outcome == 1.5


def test_a_masked_response_moves_neither_the_normalisation_nor_the_policy(tmp_path):
    settings = {"mask_truncated_completions": True, "normalize_scores": True, "whiten_rewards": True, **tiny.SGD}
    trainers = [tiny.trainer(tmp_path, value_model=tiny.classifier(), **settings) for _ in range(2)]
    for trainer, score in zip(trainers, (0.0, 5.0), strict=True):
        trainer.step(QUERIES[:3], [[7] * 6, [8, tiny.EOS], [9, tiny.EOS]], [score, 1.0, 2.0])
    assert tiny.distance(*(each.policy_model for each in trainers)) == 0
    assert tiny.distance(*(each.value_model for each in trainers)) > 1e-4  # the critic learns from it


@pytest.mark.parametrize(("name", "stop"), [("gemma4", "<turn|>"), ("gptoss", "<|return|>"), ("qwen3", "<|im_end|>")])
def test_a_completion_leaves_out_the_prefill(name, stop, tmp_path):
    rows = [{"prompt": [*tools.CHAT, {"role": "assistant", "content": "The answer is"}]}]
    assert given(tmp_path, name, [f" 42{stop}"], train_dataset=rows)["completions"][0]["content"] == " 42"


def test_text_on_both_sides_of_a_call_is_read(tmp_path):
    turn = "Before\n" + CALL.replace("<|im_end|>", "after<|im_end|>")
    messages = given(tmp_path, "qwen3", [turn, "<|im_end|>"], tools=[templates.note])["completions"]
    assert messages[0]["content"] == "Beforeafter"


def test_half_an_emoji_in_a_call_does_not_stop_a_run_without_tools(tmp_path):
    tokenizer, turn = templates.tokenizer("qwen3"), '<|tool_call>call:note{a:"\\ud83d"}<tool_call|><turn|>'
    judge = {"reward_funcs": templates.model(tokenizer, tiny.classifier), "reward_processing_classes": tokenizer}
    assert templates.sampled(templates.trainer(tmp_path, "gemma4", [turn], **judge))[1].given.all()
