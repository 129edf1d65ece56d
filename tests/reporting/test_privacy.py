"""Tokens and private samples stay in, whatever the callbacks do."""

import copy
import json
import pickle

import pytest
from huggingface_hub import HfApi
from transformers import Trainer, TrainerCallback

from tests.support import processes, tiny

SCRIPT = """
import sys, wandb
from tests.support import tiny
tiny.policy().save_pretrained("base")
secrets = {"hub_token": "hf_secretOne", "model_init_kwargs": {"token": "hf_secretTwo"}}
pushing = {"push_to_hub": True, "hub_model_id": sys.argv[1], "hub_strategy": "checkpoint", "save_value_model": True}
trackers = {"report_to": ["tensorboard", "trackio", "wandb"], "generate_completions_steps": 1}
prompts = [{"prompt": "w31 w30 w29 w28 w27 w26"}] * 4
tiny.trained("out", model="base", train_dataset=prompts, save_steps=1, **secrets, **pushing, **trackers)
wandb.finish()
"""


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_publishing_with_every_tracker_leaks_neither_token_nor_samples(tmp_path, hub, repo_id):
    pytest.importorskip("wandb")
    pytest.importorskip("trackio")
    HfApi().create_repo(repo_id, private=True)  # which the script does not know
    folders = {name: str(tmp_path / name) for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "TRACKIO_DIR")}
    start = len(hub.requests)
    processes.python("-c", SCRIPT, repo_id, cwd=tmp_path, env=processes.environment(WANDB_LOG_MODEL="end", **folders))

    repos, written = [hub.repos[repo_id], hub.repos[f"{repo_id}-value-model"]], contents(tmp_path)
    uploaded = [content for repo in repos for files in repo.history.values() for content in files.values()]
    assert any(b"training_args/data.pkl" in content for content in written.values())  # W&B has saved its model
    assert not [path for path, content in written.items() if b"hf_secret" in content]
    assert not any(b"hf_secret" in content or b"w31 w30 w29" in content for content in uploaded)
    for repo in repos:
        assert repo.tokens == {"hf_secretOne"} and "Model save" not in repo.commits
        assert b"hf_ppo_ext" in repo.files["README.md"] and "training_args.bin" not in repo.files
    assert not [
        path for path, body in hub.requests[start:] if "spaces" in path or "bucket" in path or b'"space"' in body
    ]
    tracked = contents(tmp_path / "TRACKIO_DIR").values()
    assert any(b"objective/kl" in data for data in tracked) and not any(b"w31 w30 w29" in data for data in tracked)
    assert b"w31 w30 w29" in written[tmp_path / "out/_completions/step-000001.jsonl"]


def test_a_private_run_refuses_a_static_space(tmp_path, repo_id):
    HfApi().create_repo(repo_id, private=True)
    with pytest.raises(ValueError, match="static Space is always public"):
        tiny.trainer(tmp_path, push_to_hub=True, hub_model_id=repo_id, trackio_static_space_id="tester/curves")


@pytest.mark.filterwarnings("ignore:.* holds another model")
def test_a_callback_cannot_push_and_no_pickle_holds_a_token(tmp_path, hub, repo_id):
    class Saver(TrainerCallback):
        def on_train_end(self, args, state, control, model, **kwargs):
            Trainer(model, args).save_model(tmp_path / "theirs")
            args.run_name = "renamed"

    tiny.policy().save_pretrained(tmp_path / "base")
    secrets = {"hub_token": "hf_secretOne", "model_init_kwargs": {"token": "hf_secretTwo"}}
    parts = {"model": str(tmp_path / "base"), "callbacks": [Saver()]}
    trainer = tiny.trained(tmp_path, push_to_hub=True, hub_model_id=repo_id, max_steps=1, **parts, **secrets)
    assert (hub.repos[repo_id].commits, hub.repos[repo_id].tokens) == (["End of training"], {"hf_secretOne"})
    texts = [*contents(tmp_path).values(), pickle.dumps(trainer.args), repr(trainer.args).encode()]
    assert not any(b"hf_secret" in text for text in texts)
    assert copy.deepcopy(trainer.args).hub_token == "hf_secretOne"
    settings = json.loads((tmp_path / "training_args.json").read_text())
    assert (settings["run_name"], settings["stop_token"]) == ("renamed", "eos")
