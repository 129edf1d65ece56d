"""The real Hub client against a server on loopback."""

import re
import threading

import pytest
import torch
from huggingface_hub import HfApi, ModelCard, snapshot_download
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from hf_ppo_ext import AutoModelForCausalLMWithValueHead, PolicyAndValueWrapper
from tests.support import tiny

IDS = torch.tensor([[7, 8, 9]])


def pushing(tmp_path, repo_id, family="llama", **settings):
    return tiny.trainer(tmp_path, family, **{"hub_model_id": repo_id, "save_value_model": True, **settings})


def assert_published(trainer, repo_id, critic_id=None, revision=None):
    output, values = trainer.model.eval()(input_ids=IDS)
    assert_close(AutoModelForCausalLM.from_pretrained(repo_id, revision=revision)(IDS).logits, output.logits)
    critic = AutoModelForSequenceClassification.from_pretrained(
        critic_id or f"{repo_id}-value-model", revision=revision
    )
    assert_close(critic(IDS).logits, values[:, -1])


def folders(repo):
    return {path.split("/")[0] for path in repo.files if "/" in path}


@pytest.mark.parametrize(("family", "adapter"), [("gpt2", False), ("gpt_neox", True)], ids=["tied", "untied-lora"])
@pytest.mark.filterwarnings("ignore:.* holds another model")
def test_both_repos_load_and_their_cards_snippets_run(family, adapter, tmp_path, hub, repo_id, capsys):
    base = f"{repo_id}-base"
    tiny.policy(family).push_to_hub(base)
    parts = {"model": base, "peft_config": tiny.lora() if adapter else None, "eval_dataset": tiny.prompts(4)}
    trainer = pushing(
        tmp_path, repo_id, generate_completions_steps=1, eval_strategy="steps", report_to="tensorboard", **parts
    )
    for _ in range(2):
        trainer.push_to_hub(dataset_name="org/prompts")
        assert_published(trainer, repo_id)
        trainer.train()
    trainer.save_pretrained(tmp_path / "copy")
    trainer.push_to_hub()
    assert not [path for path in hub.repos[repo_id].files if re.search("_value_model|_completions|_episodes", path)]

    names = {repo_id: "text-generation", f"{repo_id}-value-model": "text-classification"}
    for (name, task), other in zip(names.items(), reversed(names), strict=True):
        card = ModelCard(hub.repos[name].files["README.md"].decode())
        assert (card.data.base_model, card.data.datasets, card.data.pipeline_tag) == (base, ["org/prompts"], task)
        assert "ppo" in card.data.tags and f"(https://huggingface.co/{other})" in card.text
        for fact in ("`kl_coef` | `0.05`", "`objective/scores`", "`eval_value_error`", torch.__version__):
            assert fact in card.text
        capsys.readouterr()
        exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], {})
        assert capsys.readouterr().out.strip()
    assert "estimate of the return" in card.text


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("end", []),
        ("every_save", []),
        ("checkpoint", ["last-checkpoint"]),
        ("all_checkpoints", ["checkpoint-1", "checkpoint-2"]),
    ],
)
def test_each_strategy(strategy, expected, tmp_path, hub, repo_id):
    settings = {"save_steps": 1, "save_total_limit": 1, "max_shard_size": "30KB"}
    trainer = pushing(tmp_path / "run", repo_id, push_to_hub=True, hub_strategy=strategy, **settings)
    trainer.train()
    assert_published(trainer, repo_id)
    assert folders(hub.repos[repo_id]) == set(expected) and "model.safetensors.index.json" in hub.repos[repo_id].files
    for name in (repo_id, f"{repo_id}-value-model"):
        assert ("Training in progress, step 1" in hub.repos[name].commits) == (strategy != "end")
    assert not list((tmp_path / "run").glob("_uploading*"))
    if expected:
        resumed = pushing(tmp_path / "elsewhere", repo_id, **settings)
        resumed.train(f"{snapshot_download(repo_id)}/{expected[0]}")
        assert tiny.distance(resumed, trainer) == 0


def test_an_upload_outlives_its_checkpoints_rotation(tmp_path, hub, repo_id):
    settings = {"hub_strategy": "all_checkpoints", "save_steps": 1, "save_total_limit": 1, "max_steps": 4}
    trainer = pushing(tmp_path, repo_id, push_to_hub=True, **settings)
    gate = hub.faults["/preupload/"] = threading.Event()
    trainer.add_callback(tiny.on_step_end(lambda state: state.global_step == 4 and gate.set()))
    trainer.train()
    assert folders(hub.repos[repo_id]) == {f"checkpoint-{step}" for step in (1, 2, 3, 4)}


def test_a_branch_a_named_critic_and_fewer_shards(tmp_path, hub, repo_id):
    for size in ("20KB", "50GB"):
        trainer = pushing(
            tmp_path / size, repo_id, hub_revision="run-1", hub_value_model_id=f"{repo_id}-judge", max_shard_size=size
        )
        trainer.train()
        trainer.push_to_hub(blocking=False).result()
    assert_published(trainer, repo_id, f"{repo_id}-judge", "run-1")
    for repo in (hub.repos[repo_id], hub.repos[f"{repo_id}-judge"]):
        assert repo.files == {}
        assert [path for path in repo.branches["run-1"] if "safetensors" in path] == ["model.safetensors"]


def test_save_model_pushes_and_save_pretrained_does_not(tmp_path, hub, repo_id):
    trainer = pushing(tmp_path, repo_id, push_to_hub=True, save_value_model=False)
    trainer.save_pretrained(tmp_path)
    assert hub.repos[repo_id].commits == []
    trainer.save_model()
    assert hub.repos[repo_id].commits == ["Model save"] and f"{repo_id}-value-model" not in hub.repos


@pytest.mark.parametrize(
    ("exists_private", "asked", "expected"),
    [(False, None, False), (False, True, True), (True, None, True), (True, False, True)],
)
def test_the_critic_follows_the_policys_privacy(exists_private, asked, expected, tmp_path, hub, repo_id):
    if exists_private:
        HfApi().create_repo(repo_id, private=True)
    trainer = pushing(tmp_path, repo_id, hub_private_repo=asked)
    trainer.push_to_hub()
    assert hub.repos[repo_id].private == hub.repos[f"{repo_id}-value-model"].private == expected
    assert_published(trainer, repo_id)


def test_a_public_critic_for_a_private_policy_and_one_repo_for_both_are_refused(tmp_path, repo_id):
    HfApi().create_repo(f"{repo_id}-value-model")
    with pytest.raises(ValueError, match="value-model exists and is public"):
        pushing(tmp_path, repo_id, push_to_hub=True, hub_private_repo=True)
    with pytest.raises(ValueError, match="is public, and the policy's is not"):
        pushing(tmp_path, repo_id, push_to_hub=True)
    with pytest.raises(ValueError, match="cannot share"):
        pushing(tmp_path, repo_id.split("/")[1], push_to_hub=True, hub_value_model_id=repo_id)


@pytest.mark.parametrize("suffix", ["", "-value-model"])
def test_missing_permission_shows_before_training(suffix, tmp_path, hub, repo_id):
    hub.faults[f"{repo_id}{suffix}/auth-check/write"] = 403
    with pytest.raises(OSError, match=f"repo {repo_id}{suffix}: .*write access"):
        pushing(tmp_path, repo_id, push_to_hub=True)


@pytest.mark.parametrize("fault", [403, "drop"])
def test_a_failed_explicit_push_raises_and_can_be_retried(fault, tmp_path, hub, repo_id):
    trainer = pushing(tmp_path, repo_id)
    hub.faults["-value-model/commit"] = fault
    with pytest.raises(OSError, match=f"{repo_id}-value-model"):
        trainer.push_to_hub()
    assert_published(trainer, tmp_path, tmp_path / "_value_model")
    hub.faults.clear()
    trainer.train()
    trainer.push_to_hub()
    assert_published(trainer, repo_id)


@pytest.mark.parametrize("fault", [429, 500])
def test_a_failed_background_push_warns_and_the_final_one_catches_up(fault, tmp_path, hub, repo_id):
    trainer = pushing(tmp_path, repo_id, push_to_hub=True, hub_strategy="all_checkpoints", save_steps=1)
    hub.faults["/commit/"] = fault
    trainer.add_callback(
        tiny.on_step_end(
            lambda state: state.global_step == 2 and (trainer._storage.publisher.uploader.wait(), hub.faults.clear())
        )
    )
    with pytest.warns(UserWarning, match=f"Could not push to the Hub repo {repo_id}"):
        trainer.train()
    assert_published(trainer, repo_id)
    assert folders(hub.repos[repo_id]) == {"checkpoint-1", "checkpoint-2"}


def test_a_gate_is_not_privacy(tmp_path, hub, repo_id):
    HfApi().create_repo(repo_id)
    hub.repos[repo_id].gated = "auto"
    with pytest.raises(ValueError, match="gate may approve anyone"):
        pushing(tmp_path, repo_id, push_to_hub=True, hub_private_repo=True)
    pushing(tmp_path, repo_id, push_to_hub=True)
    critic = hub.repos[f"{repo_id}-value-model"]
    assert critic.private
    hub.repos[repo_id].private, critic.private, critic.gated = True, False, "manual"
    with pytest.raises(ValueError, match=r"critic's repo.*gate may approve anyone"):
        pushing(tmp_path, repo_id, push_to_hub=True)


def test_a_push_deletes_the_earlier_models_files_and_no_others(tmp_path, hub, repo_id):
    settings = {"push_to_hub": True, "hub_strategy": "checkpoint", "save_steps": 1, "max_steps": 1}
    settings["hub_private_repo"] = False
    pushing(tmp_path / "whole", repo_id, max_shard_size="30KB", **settings).train()
    files = hub.repos[repo_id].files
    others = ("model-v1/model-00001-of-00002.safetensors", "model-best-of-3.safetensors", "last-checkpoint/notes.txt")
    files.update(dict.fromkeys(others, b"mine"))
    pushing(tmp_path / "lora", repo_id, peft_config=tiny.lora(), **settings).train()
    pushing(tmp_path / "fresh", f"{repo_id}-fresh", peft_config=tiny.lora(), **settings).train()
    assert files.keys() == {*hub.repos[f"{repo_id}-fresh"].files, *others}


def test_a_card_edited_on_the_hub_is_kept(tmp_path, hub, repo_id):
    trainer = pushing(tmp_path, repo_id, hub_value_model_id=f"{repo_id}-judge")
    trainer.push_to_hub()
    hub.repos[repo_id].files["README.md"] = b"# Mine"
    trainer.push_to_hub(tags="again")
    assert hub.repos[repo_id].files["README.md"] == b"# Mine"
    assert "again" in ModelCard.load(f"{repo_id}-judge").data.tags
    assert tiny.distance_to_saved(trainer, PolicyAndValueWrapper.from_pretrained(repo_id)) == 0
    AutoModelForCausalLMWithValueHead.from_pretrained(tiny.policy(), tiny.lora()).push_to_hub(repo_id)  # PEFT's card
    assert hub.repos[repo_id].files["README.md"] == b"# Mine"
    (tmp_path / "README.md").write_text("# Mine, from here")
    trainer.push_to_hub()
    assert hub.repos[repo_id].files["README.md"] == b"# Mine, from here"


def test_a_pull_request_takes_the_policy_alone(tmp_path, hub, repo_id):
    with pytest.raises(ValueError, match="critic has nowhere to go"):
        pushing(tmp_path, repo_id, hub_revision="refs/pr/1")
    settings = {"hub_revision": "refs/pr/1", "save_value_model": False, "push_to_hub": True}
    with pytest.raises(OSError, match="No push can succeed"):
        pushing(tmp_path, repo_id, **settings)
    request = hub.repos[repo_id].branches["refs/pr/1"] = {}
    pushing(tmp_path, repo_id, **settings).save_model()
    assert "model.safetensors" in request and not hub.repos[repo_id].files


def test_trainers_card_keywords_and_the_models_tags_reach_the_card(tmp_path, repo_id):
    model = tiny.policy()
    model.add_model_tags("before")
    trainer = pushing(tmp_path, repo_id, model=model, peft_config=tiny.lora())
    trainer.model.add_model_tags(["after"])
    trainer.push_to_hub(tasks="text-generation", dataset_tags="wikitext", dataset_args="raw-v1", dataset="wikitext raw")
    card = ModelCard.load(repo_id)
    assert {"before", "after"} < {*card.data.tags} and card.data.datasets == ["wikitext"] and "`raw-v1`" in card.text


def test_a_rejected_card_gives_its_cause_and_no_hope(tmp_path, repo_id):
    trainer = pushing(tmp_path, repo_id, push_to_hub=True, max_steps=1)
    with pytest.raises(OSError, match='"license" must be one of') as raised:
        trainer.push_to_hub(license="mti")
    assert not re.search("again|catch up", str(raised.value))
    trainer.push_to_hub(license="mit")
    assert_published(trainer, repo_id)


def test_a_pushs_commit_loads_the_pair_of_that_push(tmp_path, repo_id):
    trainer = pushing(tmp_path, repo_id, max_steps=1)
    commit, first = trainer.push_to_hub(), pushing(tmp_path / "untrained", repo_id)
    trainer.train()
    trainer.push_to_hub()
    assert tiny.distance_to_saved(first, PolicyAndValueWrapper.from_pretrained(repo_id, revision=commit.oid)) == 0
    assert (
        tiny.distance_to_saved(trainer, PolicyAndValueWrapper.from_pretrained(repo_id))
        == 0
        < tiny.distance(trainer, first)
    )
