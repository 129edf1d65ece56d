import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from peft import PeftModel
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, pipeline

from hf_ppo_ext import AutoModelForCausalLMWithValueHead, PolicyAndValueWrapper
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
    expected = [trainer.model(input_ids=torch.tensor([ids]))[1][0, -1].item() for ids in texts]
    assert [result["score"] for result in results] == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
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


def test_an_interrupted_save_never_leaves_a_mix_that_loads(tmp_path, monkeypatch):
    old, new = (tiny.trainer(tmp_path, model=tiny.policy(seed=seed), max_shard_size="30KB") for seed in (0, 1))
    old.save_model()
    replace, moves = os.replace, []

    def watched(source, target):
        replace(source, target)
        if Path(target).parent != tmp_path:
            return
        with suppress(OSError):  # what a kill at this point would leave
            loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
            assert min(tiny.distance(loaded, trainer.policy_model) for trainer in (old, new)) == 0
        moves.append(target)
        if "00002-of" in str(target):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(os, "replace", watched)
    with pytest.raises(KeyboardInterrupt):
        new.save_model()
    assert len(moves) > 3 and tiny.distance(AutoModelForCausalLM.from_pretrained(tmp_path), new.policy_model) == 0


def test_a_shard_size_that_cannot_be_read_is_refused_before_training(tmp_path):
    with pytest.raises(ValueError, match=r"max_shard_size.*'5G'"):
        tiny.trainer(tmp_path, max_shard_size="5G")


@pytest.mark.filterwarnings("ignore:.*`tie_word_embeddings=", "ignore:Setting `save_embedding_layers`")
def test_an_adapter_on_a_tied_head_stays_out_of_the_critics_embeddings(tmp_path):
    model = AutoModelForCausalLMWithValueHead(tiny.policy("qwen2"), v_head_init_strategy="normal")
    adapter = tiny.lora(target_modules=["lm_head", "v_proj"])
    trainer = tiny.trained(tmp_path, model=model, peft_config=adapter, save_value_model=True)
    trainer.save_model()
    critic = AutoModelForSequenceClassification.from_pretrained(tmp_path / "_value_model")
    assert_close(critic(IDS).logits, outputs(trainer.model)[1][:, -1])


@pytest.mark.filterwarnings("ignore:.* belonged to an earlier policy")
def test_a_value_head_model_is_not_hidden_by_an_earlier_save(tmp_path):
    first = AutoModelForCausalLMWithValueHead(tiny.policy())
    PolicyAndValueWrapper(first.pretrained_model, first.v_head).save_pretrained(tmp_path)
    for seed, size in ((1, "20KB"), (2, "1GB")):
        model = AutoModelForCausalLMWithValueHead(tiny.policy(seed=seed), v_head_init_strategy="normal")
        model.save_pretrained(tmp_path, max_shard_size=size)
        assert tiny.distance(AutoModelForCausalLMWithValueHead.from_pretrained(tmp_path), model) == 0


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
    with pytest.warns(UserWarning, match="an earlier policy"):
        tiny.trainer(base).save_model()


def test_cards_keep_text_as_text_and_paths_out(tmp_path):
    tiny.policy().save_pretrained(tmp_path / "base")
    trainer = tiny.trainer(tmp_path, model=str(tmp_path / "base"))
    trainer.create_model_card(model_name="<b>*x*</b>", dataset_name=str(tmp_path / "a|b.csv"), license="mit")
    card = ModelCard.load(tmp_path / "README.md")
    assert (card.data.base_model, card.data.datasets, card.data.license) == (None, None, "mit")
    assert not any(markup in card.text for markup in ("<b>", "*x*", "a|b", str(tmp_path)))
