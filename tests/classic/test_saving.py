"""Saving and pushing from the classic trainer and its models."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_ppo_ext import Critic
from hf_ppo_ext.classic import AutoModelForCausalLMWithValueHead
from tests.classic import parts
from tests.support import tiny
from tests.support.hub_server import TOKEN

IDS = torch.tensor([[7, 8, 9]])


def assert_loads_as(source, model):
    logits, _, values = AutoModelForCausalLMWithValueHead.from_pretrained(source).eval()(IDS)
    assert_close((logits, values), model.eval()(IDS)[::2])


def assert_is_critic_of(source, model):
    [value] = Critic.from_pretrained(source).score("w7 w8", "w9")
    assert 0 != value == pytest.approx(model.eval()(IDS)[2][0, -1].item(), abs=1e-5)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_save_loads_with_its_head_and_with_its_critic_on_request(lora, tmp_path):
    tiny.policy().save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLMWithValueHead.from_pretrained(tmp_path / "base", tiny.lora() if lora else None)
    trainer, out = parts.trainer(model=model), tmp_path / "out"
    trainer.step(*parts.episodes())
    trainer.save_pretrained(out, save_value_model=True)
    assert_loads_as(out, model)
    assert AutoTokenizer.from_pretrained(out).encode("w7") == [7]
    assert_is_critic_of(out, model)
    assert not [*out.rglob("*.bin"), *out.rglob("*.pt")]

    trainer.step(*parts.episodes())
    with pytest.warns(UserWarning, match="an earlier policy"):
        trainer._save_pretrained(out)
    assert_loads_as(out, model)


def test_the_critic_gets_a_repo_on_request(hub, repo_id, tmp_path):
    model = parts.model()
    model.save_pretrained(tmp_path, push_to_hub=True, repo_id=repo_id)
    assert f"{repo_id}-value-model" not in hub.repos
    assert_loads_as(repo_id, model)
    parts.trainer(model=model).push_to_hub(repo_id, save_value_model=True)
    assert tiny.distance(AutoModelForCausalLM.from_pretrained(repo_id), model.pretrained_model) == 0
    assert_is_critic_of(f"{repo_id}-value-model", model)


@pytest.mark.filterwarnings("ignore:The KL is -")
def test_only_the_best_steps_are_pushed_and_the_token_is_written_nowhere(hub, repo_id, tmp_path):
    trainer = parts.trainer(
        push_to_hub_if_best_kwargs={"repo_id": repo_id, "token": TOKEN, "commit_message": "Best"},
        compare_steps=2,
        log_with="tensorboard",
        project_kwargs={"logging_dir": tmp_path},
    )
    pushes = []
    for shift in (1, 5, 0, 0, 2):  # of the scores. Every second step is compared.
        trainer.step(*parts.episodes(shift))
        pushes.append(hub.repos[repo_id].commits.count("Best"))
    trainer.accelerator.end_training()
    assert pushes == [1, 1, 1, 1, 2]
    written = [
        *hub.repos[repo_id].files.values(),
        *(path.read_bytes() for path in tmp_path.rglob("*.*") if path.is_file()),
    ]
    assert not any(TOKEN.encode() in data for data in (*written, repr(trainer.config).encode()))


def test_keywords_that_cannot_act_are_refused(tmp_path):
    with pytest.raises(ValueError, match="always safetensors"):
        parts.model().save_pretrained(tmp_path, safe_serialization=False)
    with pytest.raises(TypeError, match="set push_to_hub=True"):
        parts.model().save_pretrained(tmp_path, private=True)
