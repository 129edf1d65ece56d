"""A critic is no more open than the weights in it."""

import pytest
from huggingface_hub import HfApi, snapshot_download
from peft import PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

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


def push_after_reloading(folder, name, private, source):
    tiny.trainer(folder, reward_model=source, save_value_model=True).save_model()
    PolicyAndValueWrapper.from_pretrained(folder).push_to_hub(name, private=private)


def push_by_fit(folder, name, private, source):
    settings = {"push_to_hub": True, "hub_model_id": f"{name}-value-model", "hub_private_repo": private}
    tiny.fit(tiny.policy(), folder, processing_class=tiny.tokenizer(), reward_model=source, **settings)


WAYS = {
    "reward_model": lambda *push, source: push_by_trainer(*push, reward_model=source),
    "snapshot": lambda *push, source: push_by_trainer(*push, reward_funcs=snapshot_download(source)),
    "value_model": lambda *push, source: push_by_trainer(*push, value_model=source, value_peft_config=tiny.lora()),
    "policy": lambda *push, source: push_by_trainer(*push, model=f"{source}-lm", peft_config=tiny.lora()),
    "shared": lambda *push, source: push_by_trainer(
        *push, model=AutoModelForCausalLMWithValueHead.from_pretrained(f"{source}-lm")
    ),
    "wrapper": lambda _, name, private, source: PolicyAndValueWrapper(tiny.policy(), source).push_to_hub(
        name, private=private
    ),
    "reloaded": push_after_reloading,
    "classic": lambda _, name, private, source: classic.AutoModelForCausalLMWithValueHead.from_pretrained(
        f"{source}-lm"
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
