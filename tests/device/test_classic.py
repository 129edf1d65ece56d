"""The classic loop on a GPU, or on the simulated device."""

import pytest
import torch
from accelerate.state import AcceleratorState
from safetensors.torch import load_file

from hf_ppo_ext.classic import AutoModelForCausalLMWithValueHead
from hf_ppo_ext.modeling.critics import HEAD_FILE
from tests.classic import parts
from tests.device import test_gpu
from tests.support import tiny

pytestmark = test_gpu.pytestmark


@pytest.mark.parametrize(
    ("lora", "mixed", "penalty"), [(True, "no", "kl"), (True, "bf16", "full"), (False, "bf16", "kl")]
)
def test_a_bf16_model_trains_on_episodes_from_the_cpu_and_saves(lora, mixed, penalty, tmp_path):
    AcceleratorState._reset_state(reset_partial_state=True)
    tiny.policy("qwen3", num_hidden_layers=1).save_pretrained(tmp_path / "base")
    load = AutoModelForCausalLMWithValueHead.from_pretrained
    model = load(tmp_path / "base", tiny.lora() if lora else None, torch_dtype=torch.bfloat16)
    settings = {"kl_penalty": penalty, "use_score_scaling": True, "whiten_rewards": True, "max_grad_norm": 1.0}
    settings |= {"accelerator_kwargs": {"mixed_precision": mixed}, "gradient_checkpointing": lora, "mini_batch_size": 4}
    trainer = parts.trainer(model=model, dataset=parts.dataset(4), **settings)
    assert {weight.device.type for weight in model.parameters()} == {test_gpu.DEVICE}

    queries, responses, scores = parts.episodes()
    first = trainer.step(queries, responses, scores, [torch.arange(len(response)) > 0 for response in responses])
    assert abs(first["objective/kl"]) < 1e-3 and first["ppo/policy/approxkl"] < 1e-4
    [(_, _, second)] = parts.loop(trainer)
    assert abs(second["objective/kl_dist"]).max() > 1e-3
    trainer.save_pretrained(tmp_path / "out", save_value_model=True)
    assert load_file(tmp_path / "out" / HEAD_FILE)["v_head.summary.weight"].equal(model.v_head.summary.weight.cpu())
