import json
import shutil
import subprocess

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import processes, tiny

SCRIPT = """
import json, sys, wandb
from tests.support import tiny
trainer = tiny.trained("out", report_to="wandb", generate_completions_steps=2, save_value_model=True)
trainer.save_model()
run = wandb.run
seen = {"config": dict(run.config), "tags": run.tags, "step": run.summary["train/global_step"]}
json.dump(seen, open("run.json", "w"))
run.finish()
"""


def git(folder, *arguments):
    identity = ["-c", "user.name=Tester", "-c", "user.email=tester@example.com"]
    return subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True, text=True).stdout


def test_tensorboard_gets_metrics_and_completions_on_one_axis(tmp_path):
    tiny.trained(
        tmp_path, report_to="tensorboard", max_steps=4, generate_completions_steps=2, gradient_accumulation_steps=2
    )
    [run] = (tmp_path / "runs").iterdir()
    assert [event.step for event in EventAccumulator(str(run)).Reload().Scalars("train/objective/kl")] == [1, 2, 3, 4]
    tables = EventAccumulator(str(run / "_completions")).Reload().Tensors("completions/text_summary")
    assert sorted(event.step for event in tables) == [2, 4]
    assert tiny.prompts()[0]["prompt"].encode() in tables[0].tensor_proto.string_val[0]
    episodes = EventAccumulator(str(run / "_completions")).Reload().Tensors("episodes/text_summary")
    assert sorted(event.step for event in episodes) == [2, 4] and b"| best |" in episodes[0].tensor_proto.string_val[0]


@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
@pytest.mark.slow
def test_wandb_and_the_cards_get_the_scripts_commit_and_wandb_the_completions(tmp_path):
    pytest.importorskip("wandb")
    repository = tmp_path / "project"
    repository.mkdir()
    (repository / "train.py").write_text(SCRIPT)
    for command in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        git(repository, *command)
    commit = git(repository, "rev-parse", "HEAD").strip()
    (repository / "train.py").write_text(SCRIPT + "# edited\n")
    processes.python(
        repository / "train.py",
        cwd=tmp_path,
        env=processes.environment(WANDB_CACHE_DIR=str(tmp_path), WANDB_DATA_DIR=str(tmp_path)),
    )

    run = json.loads((tmp_path / "run.json").read_text())
    assert (run["config"]["git_commit"], run["config"]["git_dirty"], run["tags"]) == (
        commit,
        True,
        [f"git-{commit[:12]}-dirty"],
    )
    tables = sorted(tmp_path.glob("wandb/offline-*/files/media/table/*.json"))
    table, episodes = (json.loads(path.read_text()) for path in tables)
    assert episodes["columns"][-2:] == ["prompt", "response"] and episodes["data"][0][:2] == [2, "best"]
    assert table["columns"] == ["step", "query", "model response", "score"] and table["data"][0][0] == run["step"] == 2
    for card in ("out/README.md", "out/_value_model/README.md"):
        assert f"`{commit}`. The tree was dirty" in (tmp_path / card).read_text()


def test_outside_a_repository_there_is_no_commit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("__main__.__file__", raising=False)
    tiny.trainer(tmp_path).save_model()
    assert "commit" not in (tmp_path / "README.md").read_text()
    git(tmp_path, "init")
    git(tmp_path, "commit", "--allow-empty", "-m", "Start")
    tiny.trainer(tmp_path).save_model()
    assert "The tree was clean" in (tmp_path / "README.md").read_text()
