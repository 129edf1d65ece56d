"""What loads is what was trained, and a card describes the model that it stands beside."""

import json
import re

import pytest
import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback

from hf_ppo_ext import AutoModelForCausalLMWithValueHead, Critic, KLRewardTransform, PolicyAndValueWrapper
from tests.classic import parts
from tests.support import tiny


def test_an_earlier_critic_is_not_the_new_policys(tmp_path, hub, repo_id):
    first = tiny.trained(tmp_path, save_value_model=True, hub_model_id=repo_id)
    first.push_to_hub()
    with pytest.warns(UserWarning, match="_value_model belonged to an earlier policy"):
        tiny.trainer(tmp_path, hub_model_id=repo_id).push_to_hub()
    for place in (tmp_path, repo_id):
        with pytest.raises(FileNotFoundError, match="holds no exported critic"):
            PolicyAndValueWrapper.from_pretrained(place)
    earlier = Critic.from_pretrained(tmp_path / "_earlier/1/_value_model")
    assert tiny.distance(earlier.model, tiny.exported_critic(first)) == 0


def test_a_pushed_value_head_comes_back_from_the_policys_repo(tmp_path, hub, repo_id):
    model = AutoModelForCausalLMWithValueHead.from_pretrained(tiny.policy())
    tiny.trained(tmp_path, model=model, save_value_model=True, hub_model_id=repo_id).push_to_hub()
    assert model.v_head.summary.weight.any()
    assert tiny.distance(AutoModelForCausalLMWithValueHead.from_pretrained(repo_id), model) == 0


def test_no_file_of_an_earlier_tokenizer_or_model_outlives_a_save(tmp_path, hub, repo_id):
    old = tiny.tokenizer(chat_template={"default": "old", "tool_use": "old tools"})
    tiny.trainer(tmp_path, processing_class=old, hub_model_id=repo_id).push_to_hub()
    head = {"v_head.summary.weight": torch.ones(1, 32), "v_head.summary.bias": torch.ones(1)}
    torch.save(head, tmp_path / "pytorch_model.bin")
    tiny.trainer(tmp_path, processing_class=tiny.tokenizer(chat_template=None), hub_model_id=repo_id).push_to_hub()
    for place in (tmp_path, repo_id):
        assert AutoTokenizer.from_pretrained(place).chat_template is None
        assert not AutoModelForCausalLMWithValueHead.from_pretrained(place).v_head.summary.weight.any()
    AutoModelForCausalLMWithValueHead.from_pretrained(tiny.policy()).save_pretrained(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path).encode("w7") == [7]


def test_a_callbacks_stock_trainer_leaves_the_cache_on(tmp_path):
    class Saver(TrainerCallback):  # as W&B's does
        def on_train_end(self, args, state, control, model, **kwargs):
            Trainer(model, args).save_model(tmp_path / "theirs")

    tiny.trained(tmp_path, callbacks=[Saver]).save_model()
    for folder in (tmp_path, tmp_path / "theirs"):
        assert json.loads((folder / "config.json").read_text())["use_cache"] is True


NEGATED = """
from transformers import LlamaForSequenceClassification

class Negated(LlamaForSequenceClassification):
    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = -output.logits
        return output
"""


@pytest.mark.parametrize("argument", ["reward_model", "reward_funcs"])
def test_a_reward_model_with_code_of_its_own_is_that_class_or_refused(argument, tmp_path):
    folder, config = tiny.store(tiny.classifier(), tmp_path / "judge"), tmp_path / "judge/config.json"
    (tmp_path / "judge/own.py").write_text(NEGATED)
    config.write_text(config.read_text().replace("LlamaForSequenceClassification", "Negated"))
    with pytest.raises(ValueError, match="saved from the class Negated"):
        tiny.trainer(tmp_path, **{argument: folder})
    auto_map = {"auto_map": {"AutoModelForSequenceClassification": "own.Negated"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | auto_map))
    with pytest.raises(ValueError, match="has code of its own"):
        tiny.trainer(tmp_path, **{argument: folder})
    episodes = {"train_dataset": [{"prompt": "w7"}], "rollout_func": tiny.replay([[8, 9]] * 4), "max_steps": 1}
    trainer = tiny.trained(tmp_path, model_init_kwargs={"trust_remote_code": True}, **episodes, **{argument: folder})
    expected = -tiny.plain_values(tiny.classifier(), [7, 8, 9])[-1].item()
    assert tiny.column(trainer, "objective/scores") == pytest.approx([expected], abs=1e-5)


def test_every_model_argument_takes_a_folder_or_an_id(tmp_path, repo_id):
    first = tiny.trained(out := tmp_path / "out", save_value_model=True, hub_model_id=repo_id)
    first.push_to_hub()
    for name in (out, repo_id):
        trainer = tiny.trainer(tmp_path, ref_model=name, value_model=name)
        assert tiny.distance(trainer.ref_model, first.policy_model) == 0
        assert tiny.distance(trainer.value_model, tiny.exported_critic(first)) == 0
    assert tiny.distance_to_saved(first, PolicyAndValueWrapper(out, out)) == 0
    assert tiny.distance(KLRewardTransform(repo_id, ref_model=out).reference, first.policy_model) == 0
    critic = Critic(out, tiny.tokenizer())
    assert critic.generate(out, "w7", seed=0) == critic.generate(first.policy_model, "w7", seed=0)
    assert (
        tiny.distance(parts.trainer(model=repo_id, ref_model=out).ref_model.pretrained_model, first.policy_model) == 0
    )


def test_a_value_head_models_frozen_base_keeps_its_dtype(tmp_path):
    base = tiny.store(tiny.policy().bfloat16(), tmp_path / "base")
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), tiny.lora()).save_pretrained(tmp_path / "adapter")
    for arguments in ((base, tiny.lora()), (tmp_path / "adapter",)):
        weights = list(AutoModelForCausalLMWithValueHead.from_pretrained(*arguments).parameters())
        assert {(each.requires_grad, each.dtype) for each in weights} == {
            (False, torch.bfloat16),
            (True, torch.float32),
        }


def figure(folder, name):
    found = re.search(rf"\| {name} \| (?:not measured \| )?(\S+) \|", (folder / "README.md").read_text())
    return found and float(found[1])


def by_step(completions, trainer_state):
    return [[0.0, 5.0, 2.0, -3.0][trainer_state.global_step]] * len(completions)


def test_the_cards_figures_are_those_of_the_saved_weights(tmp_path):
    settings = {"reward_funcs": by_step, "eval_dataset": tiny.prompts(4), "eval_strategy": "steps", "max_steps": 3}
    tiny.trained(tmp_path, eval_steps=1, save_steps=1, load_best_model_at_end=True, **settings).save_model()
    assert [
        figure(tmp_path, name) for name in ("Held-out prompts", "Training prompts, at updates 1 and .", "Episodes")
    ] == [
        5,
        None,
        4,
    ]
    tiny.trained(tmp_path / "stale", eval_steps=2, save_steps=1, **settings | {"max_steps": 3})
    assert figure(tmp_path / "stale/checkpoint-2", "Held-out prompts") == 2
    assert figure(tmp_path / "stale/checkpoint-3", "Held-out prompts") in (None, -3)


@pytest.mark.parametrize(
    ("settings", "claim"),
    [({"final_value_episodes": 8}, "final score, on"), ({"kl_coef": 0.0}, "there was none"), ({}, "penalty is in it")],
)
def test_a_critic_that_is_saved_again_keeps_its_meaning_and_its_stops(settings, claim, tmp_path):
    trainer = tiny.trained(tmp_path, save_value_model=True, **settings)
    trainer.save_model()
    PolicyAndValueWrapper.from_pretrained(tmp_path).save_pretrained(tmp_path / "loaded")
    trainer.model.save_pretrained(tmp_path / "wrapper")
    tiny.trainer(tmp_path / "untrained", value_model=tmp_path, save_value_model=True).save_model()
    for name in ("", "loaded", "wrapper", "untrained"):
        assert claim in (tmp_path / name / "_value_model/README.md").read_text()
        assert Critic.from_pretrained(tmp_path / name).model.config.response_end["max_tokens"] == 6


def test_a_name_that_is_too_long_names_the_setting_before_any_repo_is_made(tmp_path, hub):
    name = f"tester/{'a' * 90}"
    with pytest.raises(ValueError, match="hub_value_model_id"):
        tiny.trainer(tmp_path, push_to_hub=True, hub_model_id=name, save_value_model=True)
    assert name not in hub.repos
