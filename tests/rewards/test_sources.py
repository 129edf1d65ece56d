import asyncio
import functools
import math
import random

import numpy as np
import pytest
import torch
import transformers
from trl.rewards import get_soft_overlong_punishment, think_format_reward

from tests.support import tiny

RESPONSES = [[8, 9, tiny.EOS], [20, 21], [10], [22, 23, 24, 25]]
ROWS = [{"prompt": prompt, "answer": index} for index, prompt in enumerate(["w6 ", "w7 w8 ", "w9 ", "w10 w11 w12 "])]
TEXTS = ["w6 w8 w9 <eos>", "w7 w8 w20 w21", "w9 w10", "w10 w11 w12 w22 w23 w24 w25"]


def replaying(tmp_path, **overrides):
    fixed = {"train_dataset": ROWS, "rollout_func": tiny.replay(RESPONSES), "train_sampling_strategy": "sequential"}
    return tiny.trainer(tmp_path, **{**fixed, "max_steps": 1, "num_ppo_epochs": 1, **overrides})


def scores_of(tmp_path, **overrides):
    return [record["score"] for record in replaying(tmp_path, **overrides).generate_completions()]


def first_line(tmp_path, **overrides):
    trainer = replaying(tmp_path, **overrides)
    trainer.train()
    return tiny.logs(trainer)[0]


def test_functions_get_grpos_keywords(tmp_path):
    seen = {}

    def reward(log_metric, log_extra, **keywords):
        seen.update(keywords)
        log_metric("checked", 3)
        log_extra("verdict", list("abcd"))
        return [0.0] * 4

    assert first_line(tmp_path, reward_funcs=reward)["checked"] == 3
    assert seen.pop("trainer_state").max_steps == 1
    assert seen == {
        "prompts": [row["prompt"] for row in ROWS],
        "completions": ["w8 w9", "w20 w21", "w10", "w22 w23 w24 w25"],
        "completion_ids": RESPONSES,
        "completion_mask": [[1] * len(ids) for ids in RESPONSES],
        "answer": [0, 1, 2, 3],
    }
    assert replaying(tmp_path, reward_funcs=reward).generate_completions()[1]["verdict"] == "b"


def test_a_columns_letter_case_does_not_matter(tmp_path):
    rows = [{"prompt": row["prompt"], "Answer": row["answer"]} for row in ROWS]
    assert scores_of(tmp_path, train_dataset=rows, reward_funcs=lambda answer, **_: answer) == [0, 1, 2, 3]


def test_weights_sum_sources_and_none_abstains(tmp_path):
    async def odd_only(answer, **kwargs):
        await asyncio.sleep(0)
        return [float(number) if number % 2 else None for number in answer]

    def constant(prompts, value):
        return np.full(len(prompts), value)

    sources = [odd_only, functools.partial(constant, value=1), functools.partial(constant, value=2)]
    line = first_line(tmp_path, reward_funcs=sources, reward_weights=[2.0, 0.5, -1.0])
    assert [line[f"rewards/{name}/mean"] for name in ("odd_only", "constant", "constant_2")] == [2, 1, 2]
    assert line["objective/scores"] == 0.5
    with pytest.warns(UserWarning, match="with a weight gave None for 'w6 '"):
        assert scores_of(tmp_path, reward_funcs=odd_only) == [None, 1, None, 3]


def test_async_functions_overlap_even_inside_a_running_loop(tmp_path):
    meeting = asyncio.Barrier(2)

    async def meet(prompts, **kwargs):
        await asyncio.wait_for(meeting.wait(), 10)
        return [1.0] * len(prompts)

    async def notebook():
        return scores_of(tmp_path, reward_funcs=[meet, meet])

    assert asyncio.run(notebook()) == [2] * 4


def test_trls_reward_functions_work_unchanged(tmp_path):
    assert scores_of(tmp_path, reward_funcs=get_soft_overlong_punishment(4, 2)) == [-0.5, 0, 0, -1]
    chats = [{"prompt": [{"role": "user", "content": "w7"}]}]
    trainer = tiny.trained(tmp_path, train_dataset=chats, reward_funcs=think_format_reward)
    assert tiny.column(trainer, "rewards/think_format_reward/mean") == [0, 0]


def test_per_token_returns_by_hand(tmp_path):
    def per_token(**kwargs):
        return [[1, 0, 2], torch.tensor([0.0, 4.0]), 3.0, 0.0]

    line = first_line(tmp_path, reward_funcs=per_token, kl_coef=0.0, gamma=0.5, lam=1.0, value_model=tiny.zero_critic())
    returns = [1.5, 1, 2, 0, 2, 4, 0, 1.5, 3, 0, 0, 0, 0, 0]  # each row has one more slot than tokens
    assert line["loss/value_avg"] == pytest.approx(sum(value**2 for value in returns) / 2 / len(returns))
    assert line["objective/scores"] == 2.5


def test_normalisation_uses_all_scores_so_far(tmp_path):
    trainer = tiny.trainer(tmp_path, normalize_scores=True, learning_rate=0.0, kl_coef=0.0, response_length=1)
    trainer.step([[7]] * 2, [[8]] * 2, [0.0, 2.0])
    stats = trainer.step([[7]] * 2, [[8]] * 2, [4.0, 6.0])  # mean 3, variance 20 / 3
    assert (stats["objective/scores"], stats["loss/value_avg"]) == pytest.approx((5, (1 + 9) / 4 / (20 / 3)))


def fails_on_one(answer, **kwargs):
    return [1 / (number - 2) for number in answer]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([1.0] * 3, "broken gave 3 rewards for 4 prompts.*'w6 '"),
        (1.0, "broken gave 1.0 for 4 prompts"),
        ([0, "1", 0, 0], "broken gave '1' for the prompt 'w7 w8 '"),
        ([0, 0, math.inf, 0], "broken gave inf for the prompt 'w9 '.*finite"),
        ([[0, math.nan, 0], 0, 0, 0], "broken.*'w6 '.*finite"),
        ([[1.0], 0, 0, 0], "broken.*'w6 '.*each of the 3 tokens"),
        (fails_on_one, "broken raised ZeroDivisionError.* on the prompt 'w9 '"),
    ],
)
def test_faults_name_the_function_and_prompt_before_any_step(result, message, tmp_path):
    def broken(**keywords):
        return result(**keywords) if callable(result) else result

    trainer = replaying(tmp_path, reward_funcs=[tiny.high_tokens, broken])
    with pytest.raises((ValueError, RuntimeError), match=message):
        trainer.train()
    assert tiny.distance(trainer.policy_model, tiny.policy()) == 0


def test_reward_model_reads_the_ids_up_to_the_stop_token(tmp_path):
    model = tiny.classifier()
    ids = [tiny.tokenizer().encode(row["prompt"]) + response for row, response in zip(ROWS, RESPONSES, strict=True)]
    expected = [model(torch.tensor([row])).logits.item() for row in ids]
    assert scores_of(tmp_path, reward_model=model) == pytest.approx(expected, abs=1e-5)


def permuted_tokenizer(**settings):
    return tiny.tokenizer(tiny.WORDS[:3] + random.Random(0).sample(tiny.WORDS[3:], 29), **settings)


@pytest.mark.parametrize("way", ["given", "found", "by id"])
def test_a_permuted_vocabulary_scores_the_decoded_text(way, tmp_path):
    model, tokenizer, folder = tiny.classifier("gpt2"), permuted_tokenizer(), str(tmp_path / "judge")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    parts = {
        "given": {"reward_funcs": model, "reward_processing_classes": tokenizer},
        "found": {"reward_model": type(model).from_pretrained(folder)},
        "by id": {"reward_funcs": folder},
    }[way]
    expected = [model(**tokenizer(text, return_tensors="pt")).logits.item() for text in TEXTS]
    assert scores_of(tmp_path, **parts) == pytest.approx(expected, abs=1e-5)
    assert type(replaying(tmp_path, **parts).value_model).__name__ == "Probe"  # no copy of that reward model


def test_a_reward_model_uses_its_own_chat_template(tmp_path):
    model = tiny.classifier()
    tokenizer = permuted_tokenizer(chat_template="{% for m in messages %}w31 {{ m['content'] }} {% endfor %}")
    parts = {"train_dataset": [{"prompt": [{"role": "user", "content": "w7"}]}], "reward_processing_classes": tokenizer}
    parts["rollout_func"] = lambda prompts, trainer: {"prompt_ids": [[7]], "completion_ids": [[8]], "logprobs": None}
    expected = model(**tokenizer("w31 w7 w31 w8", return_tensors="pt")).logits.item()
    assert scores_of(tmp_path, reward_funcs=model, **parts) == pytest.approx([expected], abs=1e-5)


def encoder(positions=32):
    torch.manual_seed(0)
    sizes = {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2, "max_position_embeddings": positions}
    config = transformers.DistilBertConfig(
        vocab_size=32, initializer_range=0.5, id2label={0: "BAD", 1: "GOOD"}, **sizes
    )
    return transformers.DistilBertForSequenceClassification(config).eval()


@pytest.mark.filterwarnings("ignore:The reward model .* reads only the last 5")
@pytest.mark.parametrize("positions", [32, 5])
def test_an_encoder_gives_the_named_labels_probability(positions, tmp_path):
    model, tokenizer = encoder(positions), permuted_tokenizer()
    expected = [
        model(torch.tensor([tokenizer.encode(text)[-positions:]])).logits.softmax(1)[0, 1].item() for text in TEXTS
    ]
    scores = scores_of(tmp_path, reward_funcs=model, reward_processing_classes=[tokenizer], reward_label="good")
    assert scores == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (lambda: {"reward_model": tiny.classifier(vocab_size=20)}, "reward_processing_classes"),
        (lambda: {"reward_funcs": tiny.classifier(vocab_size=400)}, "reward_processing_classes"),
        (lambda: {"reward_model": encoder()}, "encoder.*reward_processing_classes"),
        (lambda: {"reward_model": encoder(), "reward_processing_classes": tiny.tokenizer()}, "'GOOD'.*reward_label"),
        (lambda: {"reward_model": tiny.classifier(num_labels=2)}, "reward_label"),
        (lambda: {"reward_model": tiny.policy()}, "AutoModelForSequenceClassification"),
        (lambda: {"reward_label": "GOOD"}, "no reward model"),
        (lambda: {"reward_weights": [1.0, 2.0]}, "2 entries for 1"),
    ],
)
def test_refusals(parts, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        tiny.trainer(tmp_path, **parts())


def test_a_source_of_weight_0_does_not_turn_a_judges_none_into_a_score(tmp_path):
    def judge(prompts):
        return [None, 2.0, None, 4.0]

    trainer = tiny.trainer(tmp_path, reward_funcs=[judge, tiny.high_tokens], reward_weights=[1, 0], max_steps=1)
    with pytest.warns(UserWarning, match="with a weight gave None"):
        trainer.train()
    assert tiny.column(trainer, "objective/scores") == [3]
