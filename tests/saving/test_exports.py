import json

import pytest
import torch
from huggingface_hub import ModelCard
from peft import PeftModel
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, pipeline

from hf_ppo_ext import PolicyAndValueWrapper
from tests.support import processes, tiny

IDS = torch.tensor([[7, 8, 9]])


def outputs(wrapper):
    output, values = wrapper.eval()(input_ids=IDS)
    return output.logits, values


def tokenizer_with_unembedded_pad():
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    return tokenizer


@pytest.mark.parametrize(
    ("family", "tokenizer"),
    [
        ("gpt2", tiny.tokenizer),
        ("gpt_neox", lambda: tiny.tokenizer(pad_token=None)),
        ("llama", lambda: tiny.tokenizer(pad_token="<eos>")),
        ("opt", tokenizer_with_unembedded_pad),
    ],
    ids=["left", "no-pad", "eos", "unembedded"],
)
def test_the_critics_pipeline_gives_raw_values_in_batches(family, tokenizer, tmp_path):
    trainer = tiny.trained(tmp_path, family, processing_class=tokenizer(), save_value_model=True, max_steps=1)
    trainer.save_model()
    texts = [[7], [8, 9, 10, 11], [12, tiny.EOS]]
    results = pipeline("text-classification", str(tmp_path / "_value_model"))(list(map(tiny.text, texts)), batch_size=3)
    expected = [tiny.plain_values(trainer.value_model, ids)[-1].item() for ids in texts]
    assert [result["score"] for result in results] == pytest.approx(expected, abs=1e-5)


def test_exports_load_without_this_package(tmp_path):
    tiny.trained(tmp_path, save_value_model=True).save_pretrained(tmp_path / "out")
    script = (
        "import sys; sys.modules['hf_ppo_ext'] = None; from transformers import pipeline\n"
        "print(pipeline('text-generation', 'out')('w7', max_new_tokens=2)[0]['generated_text'])\n"
        "print(pipeline('text-classification', 'out/_value_model')('w7')[0]['label'])"
    )
    text, label = processes.python("-c", script, cwd=tmp_path).stdout.splitlines()
    assert text.startswith("w7") and label == "value"


def test_without_the_setting_no_critic_is_written(tmp_path):
    tiny.trainer(tmp_path).save_model()
    assert not list(tmp_path.glob("_*"))
    with pytest.raises(FileNotFoundError, match="save_value_model"):
        PolicyAndValueWrapper.from_pretrained(tmp_path)


@pytest.mark.parametrize("adapters", [False, True])
def test_wrapper_round_trips_through_a_folder_and_the_hub(adapters, tmp_path, hub, repo_id):
    tiny.policy().save_pretrained(tmp_path / "base")
    parts = {"peft_config": tiny.lora(), "value_peft_config": tiny.lora(use_dora=True)} if adapters else {}
    wrapper = tiny.trained(tmp_path / "run", model=str(tmp_path / "base"), **parts).model
    expected = outputs(wrapper)
    wrapper.save_pretrained(tmp_path / "saved")
    wrapper.push_to_hub(repo_id, f"{repo_id}-judge", revision="next")
    for loaded in (
        PolicyAndValueWrapper.from_pretrained(tmp_path / "saved"),
        PolicyAndValueWrapper.from_pretrained(repo_id, revision="next"),
    ):
        assert_close(outputs(loaded), expected)
        assert isinstance(loaded.policy, PeftModel) == adapters
        assert loaded.processing_class.get_vocab() == tiny.tokenizer().get_vocab()
    assert_close(outputs(wrapper), expected, atol=0, rtol=0)


def test_a_wrapper_saves_with_no_trainer_or_tokenizer(tmp_path):
    wrapper = PolicyAndValueWrapper(tiny.policy("gpt_neox"), tiny.classifier("gpt2"))
    wrapper.save_pretrained(tmp_path)
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits, outputs(wrapper)[0])
    critic = AutoModelForSequenceClassification.from_pretrained(tmp_path / "_value_model")
    assert_close(critic(IDS).logits, outputs(wrapper)[1][:, -1])


def test_saving_again_replaces_the_model_and_keeps_the_users_files(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    (tmp_path / "notes.txt").write_text("mine")
    for settings, expected in (
        ({"max_shard_size": "20KB"}, "model.safetensors.index.json"),
        ({}, "model.safetensors"),
        ({"peft_config": tiny.lora()}, "adapter_model.safetensors"),
    ):
        tiny.trainer(tmp_path, **settings).save_model()
        assert [path.name for path in tmp_path.glob("*safetensors*") if "-of-" not in path.name] == [expected]
    assert not list(tmp_path.glob("*-of-*")) and not (tmp_path / "config.json").exists()
    assert (tmp_path / "README.md").read_text() == (tmp_path / "notes.txt").read_text() == "mine"


def test_an_adapter_never_replaces_its_base_and_a_stale_critic_is_announced(tmp_path, repo_id):
    base = tmp_path / "base"
    tiny.trainer(base, save_value_model=True).save_model()
    tiny.policy().push_to_hub(repo_id)
    for attempt in (
        lambda: tiny.trainer(base, model=str(base), peft_config=tiny.lora()),
        lambda: tiny.trainer(tmp_path, model=str(base), peft_config=tiny.lora()).save_model(base),
        lambda: tiny.trainer(tmp_path, model=repo_id, peft_config=tiny.lora(), hub_model_id=repo_id).push_to_hub(),
    ):
        with pytest.raises(ValueError, match="its own base model"):
            attempt()
    with pytest.warns(UserWarning, match="earlier save's critic"):
        tiny.trainer(base).save_model()


def test_cards_keep_text_as_text_and_paths_out(tmp_path):
    tiny.policy().save_pretrained(tmp_path / "base")
    trainer = tiny.trainer(tmp_path, model=str(tmp_path / "base"))
    trainer.create_model_card(model_name="<b>*x*</b>", dataset_name=str(tmp_path / "a|b.csv"), license="mit")
    card = ModelCard.load(tmp_path / "README.md")
    assert (card.data.base_model, card.data.datasets, card.data.license) == (None, None, "mit")
    assert not any(markup in card.text for markup in ("<b>", "*x*", "a|b", str(tmp_path)))


def test_no_token_reaches_a_file(tmp_path, hub, repo_id):
    tiny.policy().save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    secrets = {"hub_token": "hf_secretOne", "model_init_kwargs": {"token": "hf_secretTwo"}}
    pushing = {"push_to_hub": True, "hub_model_id": repo_id, "hub_strategy": "checkpoint", "save_value_model": True}
    tiny.trained(tmp_path, model=str(tmp_path / "base"), processing_class=None, save_steps=1, **secrets, **pushing)
    contents = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()] + [
        *hub.repos[repo_id].files.values()
    ]
    assert not any(b"hf_secret" in content for content in contents)
    assert hub.repos[repo_id].tokens == hub.repos[f"{repo_id}-value-model"].tokens == {"hf_secretOne"}
    assert json.loads((tmp_path / "training_args.json").read_text())["stop_token"] == "eos"
