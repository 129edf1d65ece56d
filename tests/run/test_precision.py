"""What is trained moves, and stays finite."""

import pytest
import torch
from peft import get_peft_model

from hf_ppo_ext import AutoModelForCausalLMWithValueHead, PPOConfig
from tests.support import tiny

EPISODES = ([[7], [9, 10]], [[8, 9, 20], [11, 21]], [0.0, 1.0])


def dtypes(model, trainable):
    return {weight.dtype for weight in model.parameters() if weight.requires_grad == trainable}


def is_finite(model):
    return all(weight.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_policy_trains_and_exports_as_in_fp32(dtype, tmp_path, caplog):
    wide = tiny.trained(tmp_path, model=tiny.policy(dtype=dtype).float(), learning_rate=3e-6)
    assert "Upcast" not in caplog.text
    reference = tiny.policy(dtype=dtype)
    half = tiny.trained(tmp_path, model=tiny.policy(dtype=dtype), ref_model=reference, learning_rate=3e-6)
    assert tiny.distance(half, wide) == 0 and caplog.text.count("Upcast") == 1
    assert abs(tiny.column(half, "objective/kl")[0]) < 1e-5
    assert reference.dtype == dtype and tiny.distance(reference, tiny.policy(dtype=dtype)) == 0
    half.save_model()
    assert tiny.distance(type(reference).from_pretrained(tmp_path), half.policy_model) == 0


@pytest.mark.parametrize(
    ("dtype", "parts"),
    [
        (torch.float16, lambda: {"peft_config": tiny.lora(), "fp16": True}),
        (torch.bfloat16, lambda: {"peft_config": tiny.lora(), "value_peft_config": tiny.lora()}),
        (torch.bfloat16, lambda: {"peft_config": tiny.lora(modules_to_save=["embed_tokens", "lm_head", "norm"])}),
    ],
    ids=["fp16", "two-adapters", "modules-to-save"],
)
def test_adapters_on_a_half_precision_base_train_and_resume(dtype, parts, tmp_path):
    def build(**settings):
        return tiny.trainer(tmp_path, model=tiny.policy(dtype=dtype), max_steps=4, save_steps=2, **parts(), **settings)

    trainer = build()
    before = [tiny.weights(model) for model in (trainer.policy_model, trainer.value_model)]
    trainer.train()
    assert dtypes(trainer.model, True) == {torch.float32} and dtypes(trainer.policy_model, False) == {dtype}
    assert dtypes(trainer.value_model, False) == {dtype if trainer.model.critic.is_trained else torch.float32}
    assert tiny.distance(before[0], trainer.policy_model) > 0 < tiny.distance(before[1], trainer.value_model)
    resumed = build(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    resumed.train()
    assert is_finite(trainer.model) and tiny.distance(trainer, resumed) == 0


def test_a_partly_frozen_model_computes_as_it_came_on_fp32_master_weights(tmp_path):
    model, ids = tiny.policy("gpt2", dtype=torch.bfloat16), torch.tensor([[7, 8, 9]])
    for name, weight in model.named_parameters():
        weight.requires_grad_(name.endswith("bias") or ".h.1." in name)
    expected = model(ids).logits
    trainer = tiny.trainer(tmp_path, model=model, learning_rate=3e-6)
    assert model(ids).logits.equal(expected) and dtypes(model, False) == {torch.bfloat16}
    before = model.transformer.h[1].mlp.c_fc.weight.clone()
    assert trainer.step(*EPISODES)["objective/kl"] == 0
    assert (model.transformer.h[1].mlp.c_fc.weight != before).float().mean() > 0.99


def test_an_adapter_in_half_precision_is_upcast(tmp_path):
    model = get_peft_model(tiny.policy(dtype=torch.bfloat16), tiny.lora(), autocast_adapter_dtype=False)
    assert dtypes(tiny.trained(tmp_path, model=model).model, True) == {torch.float32}


def test_an_explicit_dtype_is_honoured_with_a_warning(tmp_path):
    tiny.policy().save_pretrained(tmp_path / "base")
    for parts, dtype in (
        ({"model": str(tmp_path / "base"), "model_init_kwargs": {"dtype": "bfloat16"}}, torch.bfloat16),
        ({"model": tiny.policy().half(), "keep_model_dtype": True, "learning_rate": 1e-4}, torch.float16),
    ):
        with pytest.warns(UserWarning, match="rounds most small steps away"):
            trainer = tiny.trained(tmp_path, **parts)
        assert dtypes(trainer.model, True) == {dtype} and is_finite(trainer.model)
    with pytest.raises(ValueError, match=r"fp16=True.*keep_model_dtype"):
        tiny.trainer(tmp_path, model=tiny.policy().half(), keep_model_dtype=True, fp16=True)


@pytest.mark.parametrize("shared", [False, True])
def test_value_heads_compute_in_fp32_under_autocast(shared, tmp_path):
    model = AutoModelForCausalLMWithValueHead(tiny.policy(), 0.0, "normal")
    parts = {"model": model} if shared else {"value_model": tiny.classifier()}
    trainer, calls = tiny.trainer(tmp_path, bf16=True, learning_rate=0.0, **parts), []
    head = model.v_head.summary if shared else trainer.value_model.score
    head.register_forward_hook(lambda _, inputs, output: calls.append((inputs[0], output)))
    trainer.step(*EPISODES)
    hidden, values = calls[-1]
    torch.testing.assert_close(values, hidden.float() @ head.weight.T)


def test_a_ratio_that_would_overflow_leaves_the_weights_finite(tmp_path):
    trainer = tiny.trainer(tmp_path, dual_clip=3.0, temperature=0.005, value_model=tiny.classifier())
    stats = trainer.step(tiny.ragged(8), tiny.ragged(8, seed=1, longest=6), [float(row) for row in range(8)])
    assert stats["policy/approxkl_avg"] > 89**2 and is_finite(trainer.model)  # exp(89) is past fp32


@pytest.mark.parametrize("role", ["policy", "critic"])
def test_a_non_finite_gradient_names_its_network_and_touches_no_weight(role, tmp_path):
    trainer = tiny.trainer(tmp_path, num_ppo_epochs=1, save_steps=1, value_model=tiny.classifier())
    network, before = trainer.policy_model if role == "policy" else trainer.value_model, tiny.weights(trainer.model)
    network.model.norm.weight.register_hook(lambda gradient: gradient * torch.inf)
    with pytest.raises(FloatingPointError, match=f"gradient of the {role} is not finite"):
        trainer.train()
    assert tiny.distance(before, trainer.model) == 0 and not list(tmp_path.glob("checkpoint-*"))


def test_fp16s_scaler_skips_a_non_finite_gradient(tmp_path):
    trainer = tiny.trainer(tmp_path, fp16=True)
    trainer.policy_model.model.norm.weight.register_hook(lambda gradient: gradient * torch.inf)
    trainer.train()
    assert trainer.state.global_step == 2 and tiny.distance(trainer.policy_model, tiny.policy()) == 0


def test_a_huge_reward_is_named_unless_it_is_clipped(tmp_path):
    def jackpot(prompts):
        return [1e20] + [0.0] * 3

    with pytest.raises(ValueError, match=r"jackpot gave a reward of size 1e\+20"):
        tiny.trained(tmp_path, reward_funcs=[tiny.high_tokens, jackpot])
    assert is_finite(tiny.trained(tmp_path, reward_funcs=jackpot, score_clip=5.0).model)


@pytest.mark.skipif(not torch.cuda.is_available() or torch.version.hip, reason="needs an NVIDIA GPU")
def test_bf16_is_the_default_only_where_it_is_native():
    assert PPOConfig().bf16 == (torch.cuda.get_device_capability()[0] >= 8)
