"""The manual: its links, its page of settings, and its snippets, which run on tiny stand-ins for their models."""

import dataclasses
import json
import re
import shlex
import sys

import pytest
from huggingface_hub import repo_exists
from transformers import TrainingArguments

from hf_ppo_ext import PPOConfig
from hf_ppo_ext.cli.main import main
from tests.support import settings_page, tiny, tools
from tests.support.processes import ROOT

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
BLOCK = re.compile(r"```(\w+)\n(.*?)```", re.DOTALL)
SHORTER = {
    r"max_steps=\d+": "max_steps=2",
    r"fit_critic\(\)": "fit_critic(8)",
    r"evaluate_critic\(\)": "evaluate_critic(prefixes=2)",
}
SHORTER |= {
    r"Critic\.fit\((.*)\)": r"Critic.fit(\1, episodes=8)",
    r"per_device_train_batch_size=16": "per_device_train_batch_size=4",
}
# What a page takes as given
GIVEN = {
    "classic.md": """
from hf_ppo_ext.classic import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer
name, lora, tokenizer = "distilbert/distilgpt2", tiny.lora(), tiny.tokenizer()
dataset = [{"input_ids": torch.tensor(ids), "query": tiny.text(ids)} for ids in tiny.ragged(16)]
as_columns = lambda rows: {name: [row[name] for row in rows] for name in rows[0]}
judge = lambda queries, responses: [torch.tensor(len(text) / 9) for text in responses]
""",
    "critic.md": """
prompts, excited = tiny.prompts(12), tiny.high_tokens
trainer = tiny.trained("outputs/sentiment", save_value_model=True, eval_dataset=prompts)
trainer.save_model()
""",
}


def blocks(page, language):
    return [code for kind, code in BLOCK.findall(PAGES[page].read_text("utf-8")) if kind == language]


def commands(page):
    lines = (
        line for code in blocks(page, "bash") for line in code.replace("\\\n", " ").replace("&&", "\n").splitlines()
    )
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def anchors(path):
    titles = re.findall(r"^#+ (.*)", BLOCK.sub("", path.read_text("utf-8")), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", PAGES)
def test_every_link_and_path_leads_somewhere(page):
    path, text = PAGES[page], PAGES[page].read_text("utf-8")
    assert len(set(anchors(path))) == len(anchors(path))
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", text)):
        linked = path.parent / target if target else path
        assert linked.exists() and (not anchor or anchor in anchors(linked)), f"{target}#{anchor}"
    assert [name for name in re.findall(r"\b(?:examples|tests)/[\w./]*\w", text) if not (ROOT / name).exists()] == []


def test_the_source_names_only_pages_that_exist_and_the_readme_links_all():
    sources = [
        path
        for folder in ("hf_ppo_ext", "examples")
        for path in (ROOT / folder).rglob("*.[py][ya]*")
        if path.suffix != ".pyc"
    ]
    named = {name for path in sources for name in re.findall(r"docs/([\w-]+\.md)", path.read_text("utf-8"))}
    assert named and named <= PAGES.keys()
    assert {*re.findall(r"docs/([\w-]+\.md)", PAGES["README.md"].read_text("utf-8")), "README.md"} == PAGES.keys()


def test_the_page_of_settings_is_current_and_whole():
    page = settings_page.PATH.read_text("utf-8")
    assert page == settings_page.page(), "Run: python -m tests.support.settings_page"
    ours, stock = ({each.name for each in dataclasses.fields(kind)} for kind in (PPOConfig, TrainingArguments))
    assert [name for name in ours - stock if f"`{name}`" not in page] == []


@pytest.fixture(scope="module")
def stand_ins():
    """On the loopback Hub, under the ids that the docs name."""
    words = [*tools.WORDS, *tiny.WORDS[len(tools.WORDS) :]]
    calling = tiny.tokenizer(words, chat_template=tools.CHAT_TEMPLATE, response_template=tools.RESPONSE_TEMPLATE)
    labels = {"num_labels": 2, "id2label": {0: "NEGATIVE", 1: "POSITIVE"}}
    for name, model, tokenizer in (
        ("distilbert/distilgpt2", tiny.policy(), tiny.tokenizer()),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", tiny.policy(max_position_embeddings=1024), tiny.tokenizer()),
        ("Qwen/Qwen3-0.6B", tiny.policy(max_position_embeddings=1024), calling),
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", tiny.classifier(**labels), tiny.tokenizer()),
    ):
        model.push_to_hub(name)
        tokenizer.push_to_hub(name)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_the_python_snippets_run(page, stand_ins, tmp_path, monkeypatch):
    if page == "tools.md":
        pytest.importorskip("gem")
    monkeypatch.chdir(tmp_path)
    exec("import torch\n" + GIVEN.get(page, ""), names := {"tiny": tiny})
    for code in blocks(page, "python"):
        for pattern, shorter in SHORTER.items():
            code = re.sub(pattern, shorter, code) if page != "classic.md" else code
        exec(code, names)
    assert len(names) > 3
    assert page != "tutorial.md" or (repo_exists("tester/sums") and repo_exists("tester/sums-value-model"))


@pytest.mark.parametrize("page", [page for page in PAGES if any(words[0] == "hf-ppo" for words in commands(page))])
def test_the_commands_run(page, stand_ins, tmp_path, monkeypatch, capsys):
    pytest.importorskip("math_verify")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "my_rewards", raising=False)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "my_rewards.py").write_text(blocks("rewards.md", "python")[0])
    (tmp_path / "prompts.csv").write_text("prompt,answer\nw7,w8\n")
    (tmp_path / "scored.csv").write_text("prompt,completion,score\n" + "".join(f"w{n},w7,{n}\n" for n in range(6, 32)))
    for name in ("train", "test", "prompts", "held_out"):
        (tmp_path / f"{name}.jsonl").write_text(
            "".join(json.dumps({"prompt": f"w{n}", "answer": "7"}) + "\n" for n in (7, 8))
        )
    tiny.trained("outputs/sentiment", save_value_model=True, max_steps=1).save_model()
    for _, command, *flags in (words for words in commands(page) if words[0] == "hf-ppo"):
        smaller = {
            "train": "--max_steps 1 --response_length 4",
            "fit-critic": "--episodes 8" * ("--reward_label" in flags),
        }
        main([command, *flags, *smaller.get(command, "").split(), *["--use_cpu"] * (command in smaller)])
        written = "--output_dir" in flags and (tmp_path / flags[flags.index("--output_dir") + 1] / "README.md").exists()
        assert written or (command in ("value", "view") and capsys.readouterr().out)
    sys.modules.pop("my_rewards", None)
