"""What bounds memory, and what a run holds."""

import pytest
import torch
import transformers
from peft import get_peft_model

from hf_ppo_ext import Critic
from tests.support import tiny


def passes_of(trainer):
    """The shape of every pass of every network, and whether it decodes."""
    passes = []
    for model in (trainer.policy_model, trainer.value_model, trainer.ref_model, trainer.reward_model):
        backbone = getattr(model.base_model, "decoder", model.base_model)
        backbone.register_forward_pre_hook(
            lambda _, args, inputs: passes.append(((args or [inputs["input_ids"]])[0].shape, inputs["use_cache"])),
            with_kwargs=True,
        )
    return passes


@pytest.mark.parametrize("family", ["llama", "opt"])
def test_a_token_budget_bounds_every_training_and_scoring_pass_and_changes_no_result(family, tmp_path):
    def run(**settings):
        trainer = tiny.trainer(tmp_path, family, reward_model=tiny.classifier(family), **tiny.SGD, **settings)
        passes = passes_of(trainer)
        trainer.train()
        return trainer, max(shape.numel() for shape, decodes in passes if not decodes)

    (free, largest), (bounded, most) = run(), run(max_tokens_per_micro_batch=24)
    assert 17 < most <= 24 < largest and tiny.distance(free, bounded) < 2e-6
    with pytest.warns(UserWarning, match="longer than max_tokens_per_micro_batch=8"):
        run(max_tokens_per_micro_batch=8)


@pytest.mark.parametrize(("size", "rows"), [(None, 1), (4, 4)])
def test_sampling_has_a_batch_size_of_its_own(size, rows, tmp_path):
    settings = {"local_rollout_forward_batch_size": 1, "local_rollout_sampling_batch_size": size, "stop_token": None}
    trainer = tiny.trainer(tmp_path, reward_model=tiny.classifier(), **settings)
    passes = passes_of(trainer)
    trainer.evaluate(tiny.prompts(4))
    assert max(shape[0] for shape, decodes in passes if decodes) == rows
    assert max(shape.numel() for shape, decodes in passes if not decodes) <= 11 + 6


@pytest.mark.parametrize(
    ("fails", "message"),
    [
        (lambda inputs: inputs["use_cache"], "while sampling.*local_rollout_sampling_batch_size"),
        (
            lambda inputs: torch.is_grad_enabled(),
            "while optimising.*max_tokens_per_micro_batch.*gradient_checkpointing",
        ),
    ],
)
def test_running_out_of_memory_names_the_phase_and_its_settings(fails, message, tmp_path):
    def hook(_module, _arguments, inputs):
        if fails(inputs):
            raise torch.OutOfMemoryError("Tried to allocate 2 GiB")

    trainer = tiny.trainer(tmp_path)
    trainer.policy_model.model.register_forward_pre_hook(hook, with_kwargs=True)
    with pytest.raises(torch.OutOfMemoryError, match=f"{message}.*2 GiB"):
        trainer.train()


@pytest.mark.parametrize("family", ["phi", "gptj"], ids=["tiled", "own head"])
def test_large_logits_are_not_rounded_to_bf16(family, tmp_path):
    model = tiny.policy(family)
    model.lm_head.bias.data += 200  # which changes no probability, but in bf16 leaves steps of 1
    trainer = tiny.trainer(tmp_path, model=model, bf16=True, per_device_train_batch_size=8)
    queries = tiny.ragged(8)
    responses = trainer.generate(queries)
    exact = [
        tiny.plain_logprobs(tiny.policy(family), q, r.tolist(), 0.7).sum().item()
        for q, r in zip(queries, responses, strict=True)
    ]
    metrics = trainer.step(queries, responses, [0.0] * 8)
    assert metrics["objective/entropy"] == pytest.approx(-sum(exact) / 8, abs=0.05)
    assert metrics["val/ratio_deviation"] < 0.1 and metrics["val/ratio_outside_clip"] == 0


def test_reward_models_run_under_autocast(tmp_path):
    judge, dtypes = tiny.classifier(), set()
    trainer = tiny.trainer(tmp_path, reward_model=judge, bf16=True)
    judge.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: dtypes.add(output.dtype))
    trainer.evaluate(tiny.prompts(2))
    assert dtypes == {torch.bfloat16}


@pytest.fixture
def base(tmp_path):
    tiny.policy(hidden_size=64, intermediate_size=64).save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


def frozen(model):
    return {weight for weight in model.parameters() if not weight.requires_grad and weight.shape[0] > 1}


def test_a_frozen_base_loads_in_the_compute_dtype_and_a_critic_exports_in_fp32(base, tmp_path):
    settings = {"model": base, "bf16": True, "peft_config": tiny.lora(), "value_peft_config": tiny.lora()}
    trainer = tiny.trained(tmp_path, save_value_model=True, learning_rate=1e-5, **settings)
    assert {weight.dtype for weight in frozen(trainer.model)} == {torch.bfloat16}
    trainer.save_model()
    exported = Critic.from_pretrained(tmp_path).model.model.layers[0].mlp.up_proj.weight
    layer = trainer.model.critic.backbone.layers[0].mlp.up_proj
    change = layer.get_delta_weight("default")
    assert 0 < change.abs().max() < 1e-4 and exported.equal(layer.weight.float() + change)
    named = tiny.trainer(tmp_path, **settings, model_init_kwargs={"dtype": "float32"})
    assert {weight.dtype for weight in named.model.parameters()} == {torch.float32}


@pytest.mark.parametrize("quantized", [False, True], ids=["fp32", "4-bit"])
def test_an_adapter_critic_shares_the_policys_base(quantized, base, tmp_path):
    settings = {"model": base, "peft_config": tiny.lora(), "value_peft_config": tiny.lora()}
    if quantized:
        pytest.importorskip("bitsandbytes")
        quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        settings["model_init_kwargs"] = {"quantization_config": quantization, "device_map": "cpu"}
    trainer = tiny.trained(tmp_path, **settings)
    assert frozen(trainer.value_model) < frozen(trainer.policy_model)
    with trainer.policy_model.disable_adapter():
        untouched = tiny.trainer(tmp_path, **settings).policy_model(torch.tensor([[7, 8]])).logits
        assert trainer.policy_model(torch.tensor([[7, 8]])).logits.equal(untouched)


@pytest.mark.parametrize(
    "parts",
    [
        lambda: {"model": get_peft_model(tiny.policy(), tiny.lora(init_lora_weights=False))},
        lambda: {"peft_config": tiny.lora(init_lora_weights="pissa")},
        lambda: {"peft_config": tiny.lora(bias="all"), "family": "gpt2"},
    ],
    ids=["merged", "pissa", "bias"],
)
def test_a_base_that_differs_or_changes_is_not_shared(parts, tmp_path):
    trainer = tiny.trainer(tmp_path, value_peft_config=tiny.lora(), **parts())
    assert {*trainer.value_model.parameters()}.isdisjoint(trainer.policy_model.parameters())


def test_a_full_critic_beside_an_adapter_is_announced_with_its_size(tmp_path):
    size = sum(weight.numel() for weight in tiny.classifier().parameters())
    with pytest.warns(UserWarning, match=f"{size:,} weights.*value_peft_config"):
        tiny.trainer(tmp_path, peft_config=tiny.lora(), **tiny.NETWORK)


def test_a_head_on_a_frozen_bf16_backbone_is_exported_as_trained(tmp_path):
    critic = tiny.classifier().bfloat16()
    critic.model.requires_grad_(False)
    tiny.trained(tmp_path, value_model=critic, save_value_model=True).save_model()
    assert Critic.from_pretrained(tmp_path).model.score.weight.equal(critic.score.weight)
