"""The examples that need no download, and those that take any model."""

import json
import re

import pytest
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from tests.support import processes, tiny

EXAMPLES = processes.ROOT / "examples"


@pytest.mark.slow
@pytest.mark.parametrize("script", ["ppo.py", "ppo_tldr.py"])
def test_trls_command_lines_publish_two_repos_and_delete_nothing(script, tmp_path, repo_id):
    for model, name in ((tiny.policy(), "base"), (tiny.classifier(), "judge")):
        model.save_pretrained(tmp_path / name)
        tiny.tokenizer().save_pretrained(tmp_path / name)
    for split in ("train", "validation"):
        tiny.prompts(8).to_json(tmp_path / "prompts" / f"{split}.jsonl")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "notes.txt").write_text("mine")
    flags = (
        "--dataset_name prompts --dataset_test_split validation --output_dir out --per_device_train_batch_size 2 "
        "--gradient_accumulation_steps 2 --total_episodes 8 --model_name_or_path base --sft_model_path base "
        "--reward_model_path judge --missing_eos_penalty 1.0 --stop_token eos --response_length 5 --use_cpu "
        f"--eval_strategy steps --eval_steps 2 --push_to_hub --save_value_model --hub_model_id {repo_id}"
    )
    processes.python(EXAMPLES / script, *flags.split(), cwd=tmp_path)
    assert tiny.distance(AutoModelForCausalLM.from_pretrained(repo_id), tiny.policy()) > 0
    critic = AutoModelForSequenceClassification.from_pretrained(f"{repo_id}-value-model")
    assert 0 < tiny.distance(critic, tiny.classifier()) < 1e-3
    assert "eval_score" in json.loads((tmp_path / "out/checkpoint-2/trainer_state.json").read_text())["log_history"][-1]
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"


@pytest.mark.slow
def test_the_tutorials_script_saves_a_measured_critic_and_ranks(tmp_path):
    flags = "--model", tiny.store(tiny.policy(), tmp_path / "base"), "--output_dir", tmp_path / "out", "--updates", 1
    output = processes.python(EXAMPLES / "verifiable_reward.py", *flags).stdout
    assert len(re.findall(r"^-?\d\.\d\d  .*rocket", output, re.MULTILINE)) == 3
    card = (tmp_path / "out/_value_model/README.md").read_text("utf-8")
    assert "on 256 episodes" in card and "## Measurements" in card and "Describe the lighthouse" in card


@pytest.mark.slow
def test_the_tool_example_learns(tmp_path):
    output = processes.python(EXAMPLES / "tool_use.py", "--output_dir", tmp_path, "--updates", 6).stdout
    before, after = map(int, re.findall(r"(\d+)%", output.splitlines()[-1]))
    assert before < 30 and after > before + 20


@pytest.mark.slow
def test_the_recipes_for_one_gpu_are_estimated_to_fit():
    peaks = re.findall(r"peak: ([\d.]+) GB", processes.python(EXAMPLES / "estimate_memory.py").stdout)
    assert len(peaks) == 2 and 30 < float(peaks[0]) < 70 and 15 < float(peaks[1]) < 70


@pytest.mark.slow
def test_the_game_example_learns(tmp_path):
    output = processes.python(EXAMPLES / "game.py", "--output_dir", tmp_path, "--updates", 60, "--turns", 6).stdout
    before, after = map(int, re.findall(r"(\d+)%", output.splitlines()[-1]))
    assert after > before + 10 and (tmp_path / "game.png").exists() and (tmp_path / "_value_model/config.json").exists()
