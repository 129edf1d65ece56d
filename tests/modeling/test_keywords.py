"""The loading keywords that scripts for TRL pass."""

import pytest
import torch
from peft import PeftModel, get_peft_model

from hf_ppo_ext import AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead, PolicyAndValueWrapper
from tests.support import architectures, tiny


def trainable(model):
    return {name for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.filterwarnings("error:The model is loaded already")
@pytest.mark.parametrize(
    ("kind", "family", "task"),
    [
        (AutoModelForCausalLMWithValueHead, "llama", "CAUSAL_LM"),
        (AutoModelForSeq2SeqLMWithValueHead, "t5", "SEQ_2_SEQ_LM"),
    ],
)
def test_is_trainable_acts_on_the_adapter_as_in_peft(kind, family, task, tmp_path):
    def base():
        return type(original).from_pretrained(tmp_path / "base")

    original = architectures.build(family) if family == "t5" else tiny.policy(family)
    original.save_pretrained(tmp_path / "base")
    get_peft_model(base(), tiny.lora(task_type=task)).save_pretrained(tmp_path / "adapter")
    for wanted in (True, False):
        expected = trainable(PeftModel.from_pretrained(base(), tmp_path / "adapter", is_trainable=wanted))
        assert bool(expected) == wanted
        opposite = PeftModel.from_pretrained(base(), tmp_path / "adapter", is_trainable=not wanted)
        for source in (tmp_path / "adapter", opposite):
            model = kind.from_pretrained(source, is_trainable=wanted, torch_dtype=torch.float32, device_map="cpu")
            assert trainable(model.pretrained_model) == expected and trainable(model.v_head)


def test_a_loaded_model_stays_as_it_is_and_says_so():
    with pytest.warns(UserWarning, match="Pass `dtype` where you load it"):
        model = AutoModelForCausalLMWithValueHead.from_pretrained(tiny.policy(), torch_dtype=torch.bfloat16, token=None)
    assert tiny.distance(model.pretrained_model, tiny.policy()) == 0
    with pytest.raises(TypeError, match="num_hidden_layers"):
        AutoModelForCausalLMWithValueHead.from_pretrained(tiny.policy(), num_hidden_layers=1)


def test_the_keywords_of_transformers_4_are_honoured(tmp_path):
    PolicyAndValueWrapper(tiny.policy(), tiny.classifier(), tiny.tokenizer()).save_pretrained(tmp_path)
    both = PolicyAndValueWrapper.from_pretrained(tmp_path, torch_dtype=torch.bfloat16)
    shared = AutoModelForCausalLMWithValueHead.from_pretrained(tmp_path, torch_dtype=torch.bfloat16)
    assert both.policy.dtype == both.value_model.dtype == shared.pretrained_model.dtype == torch.bfloat16
    pytest.importorskip("bitsandbytes")
    quantized = AutoModelForCausalLMWithValueHead.from_pretrained(
        tmp_path, load_in_4bit=True, bnb_4bit_quant_type="nf4", device_map="cpu"
    )
    assert quantized.pretrained_model.model.layers[0].mlp.up_proj.weight.quant_type == "nf4"


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing.* is deprecated:FutureWarning")
def test_the_wrapper_follows_its_language_model():
    model = AutoModelForCausalLMWithValueHead.from_pretrained(tiny.policy(summary_dropout_prob=0.3))
    model.gradient_checkpointing_enable()
    assert model.v_head.dropout.p == 0.3 and model.pretrained_model.is_gradient_checkpointing
