"""What the two cards tell a stranger."""

import re

import pytest
from huggingface_hub import HfApi, ModelCard

from hf_ppo_ext import Critic
from tests.support import tiny

CHAT = [{"role": "user", "content": "Your prompt goes here"}]
WORDS = [*tiny.WORDS[:-6], "Your", "prompt", "goes", "here", "A", "response"]
RESPONSE = "A response goes here"


def short(completion_ids, **kwargs):
    return [-len(ids) for ids in completion_ids]


def cards(folder):
    return [ModelCard.load(folder / name) for name in ("README.md", "_value_model/README.md")]


def test_they_name_the_rewards_the_scores_before_and_after_and_the_adapters(tmp_path):
    parts = {
        "reward_funcs": [tiny.high_tokens, short],
        "eval_dataset": tiny.prompts(4),
        "peft_config": tiny.lora(use_rslora=True),
    }
    settings = {
        "reward_weights": [1, 0.25],
        "save_value_model": True,
        "save_steps": 1,
        "value_peft_config": tiny.lora(r=2),
    }
    first = tiny.trainer(tmp_path, **parts, **settings)
    before = first.evaluate()["eval_score"]
    first.train()
    trainer = tiny.trained(tmp_path, resume_from_checkpoint=str(tmp_path / "checkpoint-1"), **parts, **settings)
    after = trainer.evaluate()["eval_score"]
    trainer.save_model()
    policy, critic = (card.text for card in cards(tmp_path))
    assert before != after and f"| Held-out prompts | {before:.3g} | {after:.3g} |" in policy
    for text, rank in ((policy, 4), (critic, 2)):
        assert "`high_tokens` with weight 1\n- `short` with weight 0.25" in text and f"| `r` | `{rank}` |" in text
        assert not re.search(r"vllm_|ds3_|tool_timeout|kl_horizon|fp16_opt_level", text) and "`cliprange`" in text
    assert "| `use_rslora` | `True` |" in policy and "nats per response" in policy


@pytest.mark.parametrize("place", ["hub", "folder"])
def test_they_carry_over_the_licence_unless_another_is_given(place, tmp_path, repo_id):
    licence = "---\nlicense: other\nlicense_name: tiny\nlicense_link: LICENSE\n---\n"
    base = tiny.publish(tiny.policy(), repo_id) if place == "hub" else tiny.store(tiny.policy(), tmp_path / "base")
    if place == "hub":
        HfApi().upload_file(path_or_fileobj=licence.encode(), path_in_repo="README.md", repo_id=base)
    else:
        (tmp_path / "base/README.md").write_text(licence)
    trainer = tiny.trainer(tmp_path / "run", model=base, save_value_model=True)
    trainer.save_model()
    for card in cards(tmp_path / "run"):
        assert (card.data.license, card.data.license_name, card.data.get("license_link")) == ("other", "tiny", None)
    trainer.create_model_card(license="mit")
    assert [(card.data.license, card.data.get("license_name")) for card in cards(tmp_path / "run")] == [
        ("mit", None)
    ] * 2


@pytest.mark.parametrize("shift", [0, -40])
def test_a_model_of_chats_gets_snippets_for_chats_that_agree_with_score_and_rank(shift, tmp_path, capsys):
    template = "{% if polite %}w9 {% endif %}" + tiny.CHAT_TEMPLATE.replace("<eos> ", "<eos> w8 ")
    parts = {"processing_class": tiny.tokenizer(WORDS, chat_template=template), "train_dataset": [{"prompt": CHAT}]}
    parts["reward_funcs"] = lambda completion_ids: [shift + each for each in tiny.high_tokens(completion_ids)]
    parts |= {"value_model": tiny.classifier(vocab_size=len(WORDS))}  # its values differ from token to token
    parts["value_model"].config.value_offset = shift
    tiny.trained(tmp_path, save_value_model=True, chat_template_kwargs={"polite": True}, **parts).save_model()
    texts = []
    for card, folder in zip(cards(tmp_path), (tmp_path, tmp_path / "_value_model"), strict=True):
        capsys.readouterr()
        exec(
            re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1].replace("path/to/this/folder", str(folder)),
            names := {},
        )
        texts.append(names["text"])
    assert texts == ["w9 user Your prompt goes here <eos> w8 assistant "] * 2
    critic, finished = Critic.from_pretrained(tmp_path), [*CHAT, {"role": "assistant", "content": RESPONSE}]
    start, end = map(float, capsys.readouterr().out.split())
    assert critic.score(CHAT) == pytest.approx([start], abs=1e-4) and abs(start - shift) < 5
    values = [
        critic.rank(CHAT, [RESPONSE])[0].value,
        *critic.score(finished, finished=True),
        *critic.score(CHAT, RESPONSE, finished=True),
    ]
    assert values == pytest.approx([end] * 3, abs=1e-4) and critic.score(finished) != pytest.approx([end], abs=1e-4)
    with pytest.raises(ValueError, match="finished=True needs `responses`"):
        critic.score("w7", finished=True)


def test_only_the_trainers_own_sets_are_scores_and_no_older_field_shows(tmp_path):
    def reward(completion_ids, log_metric):
        log_metric("format_score", 1.0)
        return tiny.high_tokens(completion_ids)

    trainer = tiny.trainer(
        tmp_path, reward_funcs=reward, eval_dataset={"a": tiny.prompts(2)}, logging_dir="/home/alice"
    )
    before = trainer.evaluate()["eval_a_score"]
    trainer.evaluate({"a": tiny.prompts(3, seed=5)})
    trainer.train()
    trainer.save_model()
    text = (tmp_path / "README.md").read_text()
    assert re.findall(r"\| Held-out.*", text) == [f"| Held-out prompts, `a` | {before:.3g} | not measured |"]
    assert "alice" not in text
