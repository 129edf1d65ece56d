"""Loading by id or folder gives the model that was saved, or an error."""

import json

import pytest
import torch
from peft import get_peft_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from hf_ppo_ext import Critic
from tests.support import tiny

IDS = torch.tensor([[7, 8, 9]])


@pytest.fixture
def base(tmp_path):
    tiny.policy().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def edit(file, change):
    if file.suffix == ".json":
        file.write_text(json.dumps(change(json.loads(file.read_text()))))
    else:
        save_file(change(load_file(file)), file, {"format": "pt"})


def without(*parts):
    return lambda entries: {key: value for key, value in entries.items() if not any(part in key for part in parts)}


def test_a_reward_model_that_is_an_adapter(base, tmp_path):
    judge = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    judge = get_peft_model(judge, tiny.lora(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    judge.save_pretrained(tmp_path / "judge")
    trainer = tiny.trainer(tmp_path, reward_model=str(tmp_path / "judge"))
    assert_close(trainer.reward_model(IDS).logits, judge(IDS).logits)
    assert_close(trainer.value_model(IDS).logits, judge(IDS).logits)
    edit(tmp_path / "judge/adapter_model.safetensors", without("score"))
    with pytest.raises(ValueError, match="no trained reward model"):
        tiny.trainer(tmp_path, reward_model=str(tmp_path / "judge"))


def test_a_one_label_checkpoint_whose_config_names_no_labels(tmp_path):
    tiny.classifier().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    edit(tmp_path / "config.json", without("label"))
    expected = tiny.classifier()(IDS).logits
    assert_close(tiny.trainer(tmp_path / "run", reward_model=str(tmp_path)).reward_model(IDS).logits, expected)
    assert Critic.from_pretrained(tmp_path).score("w7 w8 w9") == pytest.approx(expected[0].tolist())


@pytest.mark.parametrize("trained", [None, ["embed_tokens", "lm_head"]])
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`", "ignore:Found unexpected adapter keys")
def test_an_adapter_that_resized_the_vocabulary(trained, base, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(36, mean_resizing=False)
    model = get_peft_model(model, tiny.lora(init_lora_weights=False, modules_to_save=trained))
    model.save_pretrained(tmp_path / "sft")
    trainer = tiny.trainer(tmp_path / "run", model=str(tmp_path / "sft"))
    assert_close(trainer.policy_model(IDS).logits, model(IDS).logits)
    trainer.train()
    trainer.save_model()
    again = tiny.trainer(tmp_path, model=str(tmp_path / "run"))
    assert_close(again.policy_model(IDS).logits, trainer.policy_model(IDS).logits)
    edit(tmp_path / "sft/adapter_model.safetensors", without("lm_head"))
    with pytest.raises(ValueError, match="only one of the two embeddings"):
        tiny.trainer(tmp_path, model=str(tmp_path / "sft"))


def test_no_weight_is_made_up(base, tmp_path):
    tiny.classifier().save_pretrained(tmp_path / "classifier")
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), tiny.lora()).save_pretrained(tmp_path / "adapter")
    edit(tmp_path / "adapter/adapter_model.safetensors", without("q_proj"))
    for parts, message in (
        ({"model": str(tmp_path / "classifier")}, "lacks the weights .*lm_head"),
        ({"model": str(tmp_path / "adapter")}, "does not fit its base model"),
        ({"reward_model": str(base)}, "no trained reward model"),
    ):
        with pytest.raises(ValueError, match=message):
            tiny.trainer(tmp_path, **parts)


@pytest.mark.parametrize("role", ["reward_model", "value_model", "ref_model"])
def test_a_model_with_fewer_spare_rows_than_the_policy_trains(role, tmp_path):
    sampled = []

    def record(completion_ids, **kwargs):
        sampled.extend(token for ids in completion_ids for token in ids)
        return tiny.high_tokens(completion_ids)

    smaller = tiny.policy(seed=3) if role == "ref_model" else tiny.classifier()
    trainer = tiny.trained(tmp_path, model=tiny.policy(vocab_size=64), reward_funcs=record, **{role: smaller})
    assert max(sampled) >= len(tiny.WORDS) and max(tiny.column(trainer, "val/ratio_deviation")) < 2e-5
    assert tiny.distance(trainer.policy_model, tiny.policy(vocab_size=64)) > 0
