"""The user's own texts on the cards: the example prompt, and the docstrings of the rewards."""

import ast
import json
import re
from dataclasses import dataclass
from functools import partial

import pytest

from hf_ppo_ext import PolicyAndValueWrapper, from_grpo
from hf_ppo_ext.cli.main import main
from tests.classic import parts as classic
from tests.support import tiny

CHAT = [{"role": "system", "content": "w7"}, {"role": "user", "content": 'w8 "w9"\n```\n{{ 1 + 1 }}'}]
TOKEN = "hf_" + "a" * 34
BOTH = ("README.md", "_value_model/README.md")


def shown_prompts(folder, names=BOTH):
    """The text or the chat that the code of each card starts from."""
    prompts = []
    for name in names:
        code = re.search(r"^```python\n(.*?)^```", (folder / name).read_text("utf-8"), re.DOTALL | re.MULTILINE)[1]
        assigned = [node for node in ast.parse(code).body if isinstance(node, ast.Assign)]
        values = {node.targets[0].id: node.value for node in assigned}
        prompts.append(ast.literal_eval(values.get("chat", values["text"])))
    return prompts


@pytest.mark.parametrize(
    ("training", "given", "shown"),
    [
        ("w30 w31", None, "Your prompt goes here"),
        ("w30 w31", "[INST] w7's\n```", "[INST] w7's\n```"),
        ("w30 w31", CHAT, CHAT),
        ("w30 w31", f"w7 {TOKEN}", "w7 <REDACTED>"),
        ([{"role": "user", "content": "w30 w31"}], "w7", [{"role": "user", "content": "w7"}]),
    ],
)
def test_the_cards_show_the_users_prompt_and_no_training_prompt(training, given, shown, tmp_path):
    settings = {"train_dataset": [{"prompt": training}], "model_card_prompt": given, "save_value_model": True}
    tiny.trainer(tmp_path, **settings).save_model()
    assert shown_prompts(tmp_path) == [shown] * 2
    files = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert TOKEN.encode() not in files and b"w30 w31" not in files


def test_a_saved_prompt_stays_with_the_models_but_does_not_pass_to_another_run(tmp_path):
    tiny.trainer(tmp_path, model_card_prompt=CHAT, save_value_model=True).save_model()
    wrapper = PolicyAndValueWrapper.from_pretrained(tmp_path)
    wrapper.save_pretrained(tmp_path / "same")
    wrapper.save_pretrained(tmp_path / "other", model_card_prompt="w9")
    tiny.trainer(tmp_path / "next", value_model=tmp_path, save_value_model=True).save_model()
    shown = [shown_prompts(tmp_path / name) for name in ("same", "other", "next")]
    assert shown == [[prompt] * 2 for prompt in (CHAT, "w9", "Your prompt goes here")]
    assert "model_card_prompt" not in (tmp_path / "next/_value_model/config.json").read_text()


def test_every_other_way_in_takes_the_prompt(tmp_path, hub, repo_id):
    tiny.fit(tiny.policy(), tmp_path / "fit", processing_class=tiny.tokenizer(), model_card_prompt=CHAT)
    assert shown_prompts(tmp_path / "fit", ["README.md"]) == [CHAT]

    args = from_grpo.PPOConfig(tmp_path / "grpo", model_card_prompt=CHAT, max_completion_length=4, use_cpu=True)
    parts = {"args": args, "train_dataset": tiny.prompts(), "processing_class": tiny.tokenizer()}
    from_grpo.PPOTrainer(tiny.policy(), tiny.high_tokens, **parts).save_model()
    classic.trainer(model_card_prompt=CHAT).save_pretrained(tmp_path / "classic", save_value_model=True)
    assert shown_prompts(tmp_path / "grpo") == shown_prompts(tmp_path / "classic") == [CHAT] * 2

    classic.model().save_pretrained(tmp_path / "head", push_to_hub=True, repo_id=repo_id, model_card_prompt="w9")
    assert shown_prompts(tmp_path / "head", ["README.md"]) == ["w9"]
    assert b"text = 'w9'" in hub.repos[repo_id].files["README.md"]


def test_the_command_takes_a_chat_as_json_or_from_a_config_file(tmp_path):
    base, rows = tiny.store(tiny.policy(), tmp_path / "base"), tmp_path / "rows.jsonl"
    rows.write_text("\n".join(json.dumps({"prompt": f"w{n}", "completion": " w7", "score": n}) for n in range(6, 16)))
    (tmp_path / "run.yaml").write_text(f"model_card_prompt: {json.dumps(CHAT)}\n")
    shared = ["--model_name_or_path", base, "--dataset_name", str(rows), "--use_cpu", "--output_dir"]
    main(["fit-critic", *shared, str(tmp_path / "critic"), "--model_card_prompt", json.dumps(CHAT)])
    assert shown_prompts(tmp_path / "critic", ["README.md"]) == [CHAT]
    tiny.prompts().to_json(rows)
    flags = f"--config {tmp_path / 'run.yaml'} --reward_funcs tests.support.tiny.high_tokens --max_steps 1"
    main(["train", *shared, str(tmp_path / "out"), *flags.split(), "--response_length", "2"])
    assert shown_prompts(tmp_path / "out", ["README.md"]) == [CHAT]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (" ", "must be a text"),
        (["w7", "w8"], "must be a text"),
        ([*CHAT, {"role": "assistant", "content": "w7"}], "with the user's message last"),
        ('[{"role": "user"', "not valid JSON"),
        (CHAT, "model_card_prompt is a chat, but the tokenizer has no chat template"),
    ],
)
def test_a_prompt_that_the_code_could_not_use_is_refused_before_training(prompt, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        tiny.trainer(tmp_path, model_card_prompt=prompt, processing_class=tiny.tokenizer(chat_template=None))


def test_a_reward_is_described_by_the_first_line_of_its_own_docstring(tmp_path):
    def marked_up(completions, scale):
        return [scale] * len(completions)

    marked_up.__doc__ = f"\n    Pays <b>[more](x.md)</b> with {TOKEN}.\n\n    A private note.\n"

    @dataclass
    class Judge:
        address: str = "a-private-default"

        def __call__(self, completions):
            return [0.0] * len(completions)

    class Room:
        """A room."""

        def reset(self, **row):
            return None

        def get_reward(self):
            """Pays for leaving the room."""
            return 0.0

    rewards = {"reward_funcs": [partial(marked_up, scale=1), Judge()], "reward_model": tiny.classifier()}
    tiny.trainer(tmp_path, environment_factory=Room, save_value_model=True, **rewards).save_model()
    for name in BOTH:
        assert re.findall(r"^- `.*with weight.*", (tmp_path / name).read_text("utf-8"), re.MULTILINE) == [
            "- `LlamaForSequenceClassification` with weight 1",
            "- `marked_up` with weight 1: Pays &#60;b&#62;&#91;more&#93;(x.md)&#60;/b&#62; with &#60;REDACTED&#62;.",
            "- `Judge` with weight 1",
            "- `Room` with weight 1: Pays for leaving the room.",
        ]
    assert not re.search(f"private|{TOKEN}", (tmp_path / "_value_model/config.json").read_text())
