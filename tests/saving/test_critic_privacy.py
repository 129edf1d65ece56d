"""A critic is no more open than the weights in it."""

import pytest
from huggingface_hub import HfApi, snapshot_download
from peft import PeftModel, get_peft_model
from transformers import AutoModelForCausalLM
from transformers import AutoModelForSequenceClassification as Classifier

from hf_ppo_ext import AutoModelForCausalLMWithValueHead, PolicyAndValueWrapper, classic
from tests.support import tiny


@pytest.fixture
def secret_adapter(repo_id):
    base = AutoModelForCausalLM.from_pretrained(tiny.publish(tiny.policy(), f"{repo_id}-base"))
    return tiny.publish(get_peft_model(base, tiny.lora(init_lora_weights=False)), f"{repo_id}-lora", private=True)


def test_a_fit_follows_a_private_adapter_and_names_it_as_the_policy(secret_adapter, tmp_path, hub, repo_id):
    tiny.fit(secret_adapter, tmp_path, push_to_hub=True, hub_model_id=repo_id)
    assert hub.repos[repo_id].private
    assert f"(value model) of [{secret_adapter}]" in hub.repos[repo_id].files["README.md"].decode()


def test_an_adapter_that_the_user_loaded_counts_as_private(secret_adapter, tmp_path, hub, repo_id):
    policy = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(f"{repo_id}-base"), secret_adapter)
    tiny.fit(policy, tmp_path, push_to_hub=True, hub_model_id=repo_id)
    assert hub.repos[repo_id].private and "of one policy" in hub.repos[repo_id].files["README.md"].decode()


def push_by_trainer(folder, name, private, **parts):
    tiny.trainer(folder, hub_model_id=name, save_value_model=True, hub_private_repo=private, **parts).push_to_hub()


def push_by_fit(folder, name, private, source):
    settings = {"push_to_hub": True, "hub_model_id": f"{name}-value-model", "hub_private_repo": private}
    tiny.fit(f"{source}-lm", folder, **settings)


WAYS = {
    "reward_model": lambda *push, source: push_by_trainer(*push, reward_model=source),
    "object": lambda *push, source: push_by_trainer(*push, value_model=Classifier.from_pretrained(source)),
    "value_model": lambda *push, source: push_by_trainer(*push, value_model=source, value_peft_config=tiny.lora()),
    "policy": lambda *push, source: push_by_trainer(*push, model=f"{source}-lm", peft_config=tiny.lora()),
    "shared": lambda *push, source: push_by_trainer(
        *push, model=AutoModelForCausalLMWithValueHead.from_pretrained(f"{source}-lm", tiny.lora())
    ),
    "wrapper": lambda _, name, private, source: PolicyAndValueWrapper(tiny.policy(), source).push_to_hub(
        name, private=private
    ),
    "classic": lambda _, name, private, source: classic.AutoModelForCausalLMWithValueHead.from_pretrained(
        f"{source}-lm", tiny.lora()
    ).push_to_hub(name, private=private, save_value_model=True),
    "fit": push_by_fit,
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_publish_follows_the_sources(way, tmp_path, hub, repo_id):
    source = tiny.publish(tiny.classifier(), f"{repo_id}-source")
    tiny.publish(tiny.policy(), f"{source}-lm")

    def push(name, private=None):
        WAYS[way](tmp_path / name, f"{repo_id}-{name}", private, source=source)
        return hub.repos[f"{repo_id}-{name}-value-model"]

    assert not push("open").private
    hub.repos[source].private, hub.repos[f"{source}-lm"].gated = True, "manual"
    assert push("closed").private
    commits = list(hub.repos[f"{repo_id}-open-value-model"].commits)
    with pytest.raises(ValueError, match=f"has weights from {source}.*private.*=False"):
        push("open")
    assert hub.repos[f"{repo_id}-open-value-model"].commits == commits
    assert not push("wanted", private=False).private


def test_checkpoints_hold_the_critic_so_their_repo_follows_it_too(tmp_path, hub, repo_id):
    source = tiny.publish(tiny.classifier(), f"{repo_id}-source", private=True)
    settings = {"reward_model": source, "push_to_hub": True, "hub_strategy": "checkpoint"}
    tiny.trainer(tmp_path, hub_model_id=repo_id, **settings)
    assert hub.repos[repo_id].private
    HfApi().create_repo(f"{repo_id}-open")
    with pytest.raises(ValueError, match="has weights from"):
        tiny.trainer(tmp_path, hub_model_id=f"{repo_id}-open", **settings)


def merged_with_private_adapter(source, _):
    adapter = tiny.lora(init_lora_weights=False, task_type="SEQ_CLS")
    return get_peft_model(Classifier.from_pretrained(source), adapter).merge_and_unload()


def with_other_head(source, _):
    model = Classifier.from_pretrained(source)
    model.score.load_state_dict(tiny.classifier(seed=7).score.state_dict())
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda source, folder: tiny.store(Classifier.from_pretrained(source), folder), "a local folder"),
        (lambda source, _: snapshot_download(source), "a local folder"),
        (lambda *_: tiny.classifier(), "a model with no Hub id"),
        (merged_with_private_adapter, "a model that differs from the files of"),
        (with_other_head, "a model that differs from the files of"),
    ],
    ids=["folder", "snapshot", "object", "merged", "head"],
)
def test_what_is_not_known_to_be_public_is_private(make, reason, tmp_path, hub, repo_id, caplog):
    start = make(tiny.publish(tiny.classifier(), f"{repo_id}-source"), tmp_path / "start")
    push_by_trainer(tmp_path / "run", repo_id, None, value_model=start)
    assert hub.repos[f"{repo_id}-value-model"].private and not hub.repos[repo_id].private
    assert reason in caplog.text and "hub_private_repo=False" in caplog.text


@pytest.mark.parametrize(("family", "dtype"), [("mixtral", "float32"), ("gpt2", "bfloat16")])
def test_a_public_model_is_recognised_with_joined_experts_or_in_another_dtype(family, dtype, hub, repo_id):
    source = tiny.publish(tiny.classifier(family), f"{repo_id}-source")
    PolicyAndValueWrapper(tiny.policy(family), Classifier.from_pretrained(source, dtype=dtype)).push_to_hub(repo_id)
    assert not hub.repos[f"{repo_id}-value-model"].private


def test_a_fit_on_the_folder_of_a_private_run_is_private(tmp_path, hub, repo_id):
    folder = tmp_path / repo_id.split("/")[1]
    tiny.trained(folder, push_to_hub=True, hub_private_repo=True, max_steps=1)
    tiny.fit(folder, tmp_path / f"{folder.name}-critic", push_to_hub=True)
    assert hub.repos[f"{repo_id}-critic"].private


@pytest.mark.parametrize("start", ["private", "public", "unrecorded"])
@pytest.mark.filterwarnings("ignore:.* was saved with num_total_batches")
def test_a_resumed_run_goes_by_the_checkpoints_critic(start, tmp_path, hub, repo_id):
    source = tiny.publish(tiny.classifier(), f"{repo_id}-source", private=start == "private")
    tiny.trained(tmp_path, value_model=source, save_steps=1, max_steps=1)
    if start == "unrecorded":
        record = tmp_path / "checkpoint-1/ppo_state.json"
        record.write_text(record.read_text().replace("critic_origin", "something_else"))
    resumed = tiny.trainer(tmp_path, save_steps=1, save_value_model=True, push_to_hub=True, hub_model_id=repo_id)
    if start == "public":
        resumed.train(True)
    else:
        with pytest.raises(ValueError, match="hub_private_repo=False"):
            resumed.train(True)
        assert resumed.state.global_step == 0
    assert bool(hub.repos[f"{repo_id}-value-model"].files) == (start == "public")


def test_checkpoints_that_are_asked_for_in_mid_run_are_checked_too(tmp_path, hub, repo_id):
    trainer = tiny.trainer(
        tmp_path, value_model=tiny.classifier(), push_to_hub=True, hub_model_id=repo_id, save_steps=1
    )
    trainer.args.hub_strategy = "checkpoint"
    with pytest.raises(ValueError, match="hub_private_repo=False"):
        trainer.train()
    assert not hub.repos[repo_id].files


def test_a_push_leaves_out_other_models(tmp_path, hub, repo_id):
    tiny.trainer(tmp_path / "clean", hub_model_id=f"{repo_id}-clean").push_to_hub()
    tiny.fit(tiny.policy(), tmp_path / "run/critic", processing_class=tiny.tokenizer())
    (tmp_path / "run/reward.pt").write_bytes(b"weights")
    with pytest.warns(UserWarning, match="another model, so it is not uploaded"):
        tiny.trainer(tmp_path / "run", hub_model_id=repo_id).push_to_hub()
    assert hub.repos[repo_id].files.keys() == hub.repos[f"{repo_id}-clean"].files.keys()
