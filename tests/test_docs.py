"""The manual: its links, its page of settings, and its snippets, which run on tiny stand-ins for their models."""

import dataclasses
import importlib.util
import json
import re
import shlex
import sys
import tomllib

import pytest
from accelerate.commands.launch import launch_command_parser
from huggingface_hub import repo_exists
from torch.distributed.run import get_args_parser
from transformers import TrainingArguments

from hf_ppo_ext import PPOConfig
from hf_ppo_ext.cli import train
from hf_ppo_ext.cli.job import find_functions
from hf_ppo_ext.cli.main import main
from tests.support import settings_page, tiny, tools, vision
from tests.support.processes import ROOT

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
BLOCK = re.compile(r"```(\w+)\n(.*?)```", re.DOTALL)
LANGUAGES = {"python", "diff", "bash", "yaml", "text", "mermaid"}  # the last two are not code
INLINE_COMMAND = re.compile(r"`((?:\w+=\w+ )?(?:python|pip|pytest|accelerate|torchrun) [^`]+)`")
TESTED_ELSEWHERE = {"environments.md"}  # its Python runs against the real packages, in a test file of its own
# Edits that make the snippets quick
SHORTER = {
    r"max_steps=\d+": "max_steps=2",
    r"response_length=512": "response_length=64",
    r"fit_critic\(\)": "fit_critic(8)",
    r"evaluate_critic\(\)": "evaluate_critic(prefixes=2)",
    r"episodes=256": "episodes=8",
    r"per_device_train_batch_size=16": "per_device_train_batch_size=4",
}
TRAINED = """
prompts, excited = tiny.prompts(12), tiny.high_tokens
trainer = tiny.trained("outputs/sentiment", save_value_model=True, eval_dataset=prompts, max_steps=1)
trainer.save_model()
"""
# What a page takes as given
GIVEN = {
    "classic.md": """
from hf_ppo_ext.classic import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer
name, lora, tokenizer = "distilbert/distilgpt2", tiny.lora(), tiny.tokenizer()
dataset = [{"input_ids": torch.tensor(ids), "query": tiny.text(ids)} for ids in tiny.ragged(16)]
as_columns = lambda rows: {name: [row[name] for row in rows] for name in rows[0]}
judge = lambda queries, responses: [torch.tensor(len(text) / 9) for text in responses]
""",
    **dict.fromkeys(("episodes.md", "fitting-critic.md", "hub.md", "metrics.md", "using-critic.md"), TRAINED),
}


def blocks(page, language):
    return [code for kind, code in BLOCK.findall(PAGES[page].read_text("utf-8")) if kind == language]


def split_commands(snippets):
    lines = (line for code in snippets for line in code.replace("\\\n", " ").replace("&&", "\n").splitlines())
    words = (shlex.split(re.sub(r"^(\w+=\w+ )+", "", line), comments=True) for line in lines)
    return list(filter(None, words))


def commands(page):
    return split_commands(blocks(page, "bash"))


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
        for folder in ("hf_ppo_ext", "examples", "tests")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".yaml", ".md", ".html", ".js") and "fixtures" not in path.parts
    ]
    named = {link for path in sources for link in re.findall(r"docs/([\w-]+\.md)#?([\w-]*)", path.read_text("utf-8"))}
    assert named and {page for page, _ in named} <= PAGES.keys()
    assert [(page, anchor) for page, anchor in named if anchor and anchor not in anchors(PAGES[page])] == []
    assert {*re.findall(r"docs/([\w-]+\.md)", PAGES["README.md"].read_text("utf-8")), "README.md"} == PAGES.keys()


@pytest.mark.parametrize("page", PAGES)
def test_every_snippet_is_in_a_language_that_is_tested(page):
    fences = re.findall(r"^ *```(.*)", PAGES[page].read_text("utf-8"), re.MULTILINE)
    assert {*fences[::2]} <= LANGUAGES and not any(fences[1::2])


def check_python(script, *arguments):
    if script == "-m":
        assert importlib.util.find_spec(arguments[0])
    else:
        source = (ROOT / script).read_text("utf-8")
        assert [word for word in arguments if word.startswith("--") and f'"{word}"' not in source] == []


def check_pip(*arguments):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    wanted = {extra for word in arguments if word.startswith(".[") for extra in word[2:-1].split(",")}
    assert arguments[0] == "install" and wanted <= extras.keys()


def check_pytest(*arguments):
    assert all((ROOT / word).exists() for word in arguments if "/" in word)


def check_vllm(*arguments):
    """The server in the tests of vLLM gets the same flags, but for its random weights."""
    tested = (ROOT / "tests/support/server_job.py").read_text("utf-8")
    assert {word for word in arguments if word.startswith("--") and word not in tested} == {"--load-format"}


@pytest.mark.parametrize("page", PAGES)
def test_commands_that_are_too_slow_to_run_name_real_scripts_and_flags(page):
    checks = {
        "python": check_python,
        "pip": check_pip,
        "pytest": check_pytest,
        "vllm": check_vllm,
        "accelerate": lambda _, *arguments: launch_command_parser().parse_args(arguments),
        "torchrun": lambda *arguments: get_args_parser().parse_args(arguments),
    }
    inline = INLINE_COMMAND.findall(BLOCK.sub("", PAGES[page].read_text("utf-8")))
    # A launcher's name alone is a mention, and not a command.
    inline = [" ".join(command.split()) for command in inline if command != "accelerate launch"]
    for program, *arguments in commands(page) + split_commands(inline):
        if program != "hf-ppo":  # those commands run in a test below
            checks[program](*arguments)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "diff")])
def test_the_new_lines_of_each_diff_run(page):
    exec("\n".join(re.findall(r"^\+ (.*)", "".join(blocks(page, "diff")), re.MULTILINE)), names := {})
    assert {"PPOTrainer", "GRPOTrainer"} & names.keys()


@pytest.mark.parametrize("code", [code for page in PAGES for code in blocks(page, "yaml")], ids=lambda _: "config")
def test_the_config_files_load(code, tmp_path):
    (tmp_path / "run.yaml").write_text(code)
    job, _, _ = train.parse(["--config", str(tmp_path / "run.yaml"), "--use_cpu"])
    assert len(find_functions(job)["reward_funcs"]) == code.count("\n  - ")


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
        ("HuggingFaceTB/SmolVLM-256M-Instruct", vision.policy("idefics3"), vision.processor("idefics3")),
        ("Qwen/Qwen3-0.6B", tiny.policy(max_position_embeddings=1024), calling),
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", tiny.classifier(**labels), tiny.tokenizer()),
    ):
        model.push_to_hub(name)
        tokenizer.push_to_hub(name)


@pytest.mark.filterwarnings("ignore:.* tool calls failed")  # the stand-in calls a tool of its own
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and page not in TESTED_ELSEWHERE])
def test_the_python_snippets_run(page, stand_ins, tmp_path, monkeypatch):
    if page == "gyms.md":
        pytest.importorskip("gem")
    monkeypatch.chdir(tmp_path)
    exec("import torch\n" + GIVEN.get(page, ""), names := {"tiny": tiny})
    for code in blocks(page, "python"):
        for pattern, shorter in SHORTER.items():
            code = re.sub(pattern, shorter, code) if page != "classic.md" else code
        exec(code, names)
    assert len(names) > 3
    if page == "images.md":
        vision.trained("outputs/gym", gym_factory=names["Colours"], train_dataset=None, reward_funcs=None)
    if page == "tutorial.md":
        repo = names["args"].output_dir.replace("outputs", "tester")
        assert repo_exists(repo) and repo_exists(f"{repo}-value-model")


@pytest.mark.parametrize("page", [page for page in PAGES if any(words[0] == "hf-ppo" for words in commands(page))])
def test_the_commands_run(page, stand_ins, tmp_path, monkeypatch, capsys):
    pytest.importorskip("math_verify")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "my_rewards", raising=False)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "my_rewards.py").write_text(blocks("rewards.md", "python")[0])
    (tmp_path / "prompts.csv").write_text(blocks("command.md", "text")[0])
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
