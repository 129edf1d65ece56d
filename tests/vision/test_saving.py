"""Resuming, exports, cards and `Critic`, with images."""

import re

import pandas
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForImageTextToText, AutoProcessor

from hf_ppo_ext import Critic, PolicyAndValueWrapper, PPOTrainer, from_grpo
from tests.support import tiny, vision
from tests.support.vision import chat, picture

KINDS = {
    "probe": lambda: {},
    "network": lambda: tiny.NETWORK,
    "lora": lambda: {"peft_config": tiny.lora()},
    "two-loras": lambda: {"peft_config": tiny.lora(), "value_peft_config": tiny.lora()},
}
# SmolVLM's critic is a backbone and a head, and Gemma's is a classifier.
FAMILIES = ["smolvlm", "gemma3"]
ASK = [{"role": "user", "content": "w7 w8"}]


def published(family, repo_id):
    name = f"{repo_id}-base"
    vision.policy(family).push_to_hub(name)
    vision.processor(family).push_to_hub(name)
    return name


def run_snippet(card):
    exec(re.search(r"```python\n(.*?)```", card.decode(), re.DOTALL)[1], names := {})
    return names


def trained_value(trainer, inputs):
    with torch.no_grad():
        return trainer.model.eval()(**inputs)[1][0, -1].item()


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind != "probe")) for kind in KINDS])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_run_resumes_exactly_and_its_cards_show_the_trained_models_an_image(family, kind, tmp_path, hub, repo_id):
    settings = {"model": published(family, repo_id), "processing_class": None, "save_steps": 1, "num_generations": 2}
    settings |= {"save_value_model": True, "hub_model_id": repo_id, "eval_dataset": vision.mixed_rows()}
    whole = vision.trained(tmp_path, **settings, **KINDS[kind]())
    resumed = vision.trained(
        tmp_path, resume_from_checkpoint=str(tmp_path / "checkpoint-1"), **settings, **KINDS[kind]()
    )
    assert tiny.distance(whole, resumed) == 0

    whole.push_to_hub()
    policy, critic = (run_snippet(hub.repos[name].files["README.md"]) for name in (repo_id, f"{repo_id}-value-model"))
    inputs = critic["inputs"]
    assert "pixel_values" in inputs and "pixel_values" in policy["inputs"]
    assert_close(policy["model"](**inputs).logits, whole.policy_model(**inputs).logits, atol=1e-4, rtol=0)
    expected = trained_value(whole, inputs)
    assert critic["value"].item() == pytest.approx(expected, abs=1e-4) and abs(expected) > 1e-3
    for source in (repo_id, tmp_path / "checkpoint-2"):
        assert Critic.from_pretrained(source).score(critic["chat"]) == pytest.approx([expected], abs=1e-4)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    vision.trained(folder, "gemma3", save_value_model=True).save_model()
    return folder


def test_the_critic_scores_and_ranks_chats_and_rows_with_images(finished):
    critic, processor = Critic.from_pretrained(finished), AutoProcessor.from_pretrained(finished)

    def plain(messages, response=()):
        return vision.plain_values(critic.model, vision.plain_inputs(processor, messages, response))[-1].item()

    assert critic.score(vision.mixed_chats()) == pytest.approx([*map(plain, vision.mixed_chats())], abs=1e-5)
    row, messages = {"prompt": ASK, "image": picture(0)}, chat(picture(0), "w7 w8")
    assert critic.score(row, "w9") == pytest.approx([plain(messages, [9])], abs=1e-5)
    assert critic.token_values(row, "w9")[0].values[-2:] == pytest.approx(
        [plain(messages), plain(messages, [9])], abs=1e-5
    )
    ranked = {each.response: each.value for each in critic.rank(row, ["w9", "w10 w11"])}
    assert ranked == pytest.approx({"w9": plain(messages, [9, 1]), "w10 w11": plain(messages, [10, 11, 1])}, abs=1e-5)
    assert critic.score(row, "<image>") != critic.score(row)  # the response stays text, and needs no image


def test_guided_generation_sees_the_image(finished):
    critic, policy = Critic.from_pretrained(finished), AutoModelForImageTextToText.from_pretrained(finished)
    settings = {"max_new_tokens": 4, "num_candidates": 1, "temperature": 1e-4}
    for messages, text in zip(
        vision.mixed_chats(), critic.generate(policy, vision.mixed_chats(), **settings), strict=True
    ):
        inputs = vision.plain_inputs(critic.processor, messages)
        greedy = policy.generate(**inputs, max_new_tokens=4, do_sample=False, suppress_tokens=[vision.IMAGE])
        assert text == critic.tokenizer.decode(greedy[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.mark.slow
def test_a_saved_pair_is_saved_again_whole_and_starts_another_run(finished, tmp_path):
    expected = Critic.from_pretrained(finished).score(vision.mixed_chats())
    PolicyAndValueWrapper.from_pretrained(finished).save_pretrained(tmp_path / "again")
    assert Critic.from_pretrained(tmp_path / "again").score(vision.mixed_chats()) == pytest.approx(expected, abs=1e-6)
    models = dict.fromkeys(("model", "ref_model", "value_model"), str(finished))
    settings = {"processing_class": None, "save_steps": 1, "train_sampling_strategy": "sequential", **models}
    whole = vision.trainer(tmp_path, **settings)
    seen = vision.observing(whole)
    whole.train()
    assert seen[0][1].values[:, 0].tolist() == pytest.approx(expected, abs=1e-5)
    assert (
        tiny.distance(
            whole, vision.trained(tmp_path, resume_from_checkpoint=str(tmp_path / "checkpoint-1"), **settings)
        )
        == 0
    )
    with pytest.raises(ValueError, match="the critic has another vision tower"):
        vision.trainer(tmp_path, "gemma3", model=vision.policy("gemma3", seed=1), value_model=str(finished))


def test_a_critic_without_a_tower_says_so(tmp_path):
    base = vision.store("gemma3", tmp_path / "base")
    trainer = tiny.trained(
        tmp_path, model=base, processing_class=None, save_value_model=True, train_dataset=[{"prompt": ASK}]
    )
    trainer.save_model()
    assert not hasattr(trainer.processing_class, "image_processor")  # a run on text stays as it was
    with_processor = vision.trained(
        tmp_path / "other", "gemma3", save_value_model=True, train_dataset=[{"prompt": ASK}]
    )
    with_processor.save_model()
    assert type(Critic.from_pretrained(tmp_path / "other").model) is type(Critic.from_pretrained(tmp_path).model)
    with pytest.raises(ValueError, match="Text 0 has an image, but the critic reads only text"):
        Critic.from_pretrained(tmp_path).score(chat(picture(0), "w7"))


@pytest.mark.parametrize("is_scored", [False, True], ids=["sampled", "scored"])
@pytest.mark.slow
def test_a_fitted_critic_reads_the_answer_from_the_image(is_scored, tmp_path):
    def shade(level):
        return picture(level).point(lambda value: value // 16 + level)

    def brightness(image):
        return [float(each.getpixel((0, 0))[0] > 128) for each in image]

    rows = [{"prompt": ASK, "image": shade(level)} for step in range(20) for level in (step, 220 + step)]
    scored = [row | {"completion": "w9", "score": brightness([row["image"]])[0]} for row in rows]
    parts = (
        {"dataset": scored, "reward_funcs": None, "episodes": None} if is_scored else {"dataset": rows, "episodes": 64}
    )
    critic = tiny.fit(
        vision.store("smolvlm", tmp_path / "base"),
        tmp_path / "critic",
        **{"reward_funcs": brightness} | parts,
        max_epochs=20,
        batch_size=8,
    )
    dark, bright = critic.score([{"prompt": ASK, "image": shade(level)} for level in (25, 215)])
    assert dark < 0.25 and bright > 0.75
    assert critic.report.start.prefixes == 4  # a tenth of the tasks, which differ only in their images


def test_the_trainer_fits_and_measures_its_critic(tmp_path):
    trainer = vision.trained(tmp_path, eval_dataset=vision.mixed_rows(), save_value_model=True)
    trainer.fit_critic(16)
    assert trainer.evaluate_critic(prefixes=4, continuations=2).start.prefixes == 4
    trainer.save_model()
    inputs = vision.plain_inputs(trainer.processing_class, messages := vision.mixed_chats()[2])
    assert Critic.from_pretrained(tmp_path).score(messages) == pytest.approx([trained_value(trainer, inputs)], abs=1e-4)


def test_a_script_for_grpo_runs_with_images(tmp_path, capsys):
    sizes = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 4, "max_steps": 2}
    logs = {"logging_steps": 1, "log_completions": True, "report_to": "none"}
    args = from_grpo.PPOConfig(str(tmp_path), use_cpu=True, bf16=False, learning_rate=1e-2, **sizes, **logs)
    rows = [{"prompt": ASK, "image": picture(seed)} for seed in range(4)]
    trainer = from_grpo.PPOTrainer(vision.store("smolvlm", tmp_path / "base"), tiny.high_tokens, args, rows)
    trainer.train()
    assert isinstance(trainer, PPOTrainer) and hasattr(trainer.processing_class, "image_processor")
    assert tiny.distance(trainer.model.policy, vision.policy("smolvlm")) > 0
    assert "user: [image] w7 w8" in capsys.readouterr().out
    table = pandas.read_parquet(tmp_path / "_completions/completions_00001.parquet")
    assert table["prompt"].nunique() == 2 and "[image 32×32 " in table["prompt"][0]  # two groups, told apart


def test_a_trainers_fit_on_scored_images_saves_the_tower(tmp_path):
    trainer = vision.trainer(tmp_path, train_dataset=None, reward_funcs=None, save_value_model=True)
    rows = [{"prompt": ASK, "image": picture(seed), "completion": "w9", "score": seed % 2} for seed in range(8)]
    trainer.fit_critic(dataset=rows)
    trainer.save_model()
    expected = trained_value(trainer, vision.plain_inputs(trainer.processing_class, chat(picture(0), "w7 w8")))
    assert Critic.from_pretrained(tmp_path).score(rows[0]) == pytest.approx([expected], abs=1e-5)


@pytest.mark.parametrize("policy", [lambda: vision.policy("gemma3", seed=1), tiny.policy], ids=["other tower", "text"])
def test_a_critic_guides_only_a_policy_with_its_own_tower(policy, finished):
    with pytest.raises(ValueError, match="lacks the critic's vision tower"):
        Critic.from_pretrained(finished).generate(policy(), chat(picture(0), "w7"))
