"""The kinds of model that the trainer takes, and their precision."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from peft import PromptTuningConfig, get_peft_model
from torch import nn

from hf_ppo_ext import Critic, PPOTrainer
from tests.support import architectures, tiny


class PlainModule(nn.Module):
    """A reward model or critic as TRL's users wrote them."""

    base_model_prefix = "body"

    class Body(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(len(tiny.WORDS), 4)

        def forward(self, input_ids, attention_mask, position_ids, output_hidden_states, **kwargs):
            assert output_hidden_states and input_ids.shape == attention_mask.shape == position_ids.shape
            return SimpleNamespace(hidden_states=[(self.embed(input_ids) * attention_mask[..., None]).cumsum(1)])

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.body, self.score = self.Body(), nn.Linear(4, 1)


def test_plain_modules_score_train_and_resume(tmp_path):
    def run(**settings):
        parts = (tiny.tokenizer(), tiny.policy(), None, PlainModule(), tiny.prompts(), PlainModule(seed=1))
        trainer = PPOTrainer(tiny.settings(tmp_path, save_steps=1, **settings), *parts)
        trainer.train()
        return trainer

    whole = run()
    assert tiny.distance(whole.value_model, PlainModule(seed=1)) > 0
    assert tiny.distance(whole, run(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))) == 0
    for record in whole.generate_completions():
        ids = torch.tensor(tiny.tokenizer().encode(f"{record['query']} {record['model response']}"))
        expected = whole.reward_model.score(whole.reward_model.body.embed(ids).sum(0)).item()
        assert record["score"] == pytest.approx(expected, abs=1e-5)
    with pytest.raises(ValueError, match="cannot be exported"):
        tiny.trainer(tmp_path, value_model=PlainModule(), save_value_model=True)


def saved_policy(folder, **settings):
    tiny.policy(**settings).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.filterwarnings("ignore:Weights are trained in bfloat16")
def test_a_model_id_brings_its_tokenizer_and_loads_in_fp32(tmp_path):
    name = saved_policy(tmp_path / "model", dtype=torch.bfloat16)
    assert tiny.trained(tmp_path, model=name, processing_class=None).policy_model.dtype == torch.float32
    assert tiny.trainer(tmp_path, model=name, model_init_kwargs={"dtype": "auto"}).policy_model.dtype == torch.bfloat16


def test_a_second_network_is_a_copy(tmp_path):
    reward = tiny.classifier()
    from_reward, from_policy = tiny.trainer(tmp_path, reward_model=reward), tiny.trainer(tmp_path, **tiny.NETWORK)
    assert from_reward.value_model is not reward and tiny.distance(from_reward.value_model, reward) == 0
    assert tiny.distance(from_policy.value_model.model, tiny.policy().model) == 0
    assert not from_policy.value_model.score.weight.any()
    assert from_policy.value_model.model.norm.weight.data_ptr() != from_policy.policy_model.model.norm.weight.data_ptr()


def test_named_adapters_are_the_policy_and_the_reference(tmp_path):
    model = get_peft_model(tiny.policy(), tiny.lora(init_lora_weights=False), "reference")
    model.add_adapter("trained", tiny.lora(init_lora_weights=False))
    reference = tiny.plain_logprobs(model, [7], [8, 9], 0.7).sum().item()
    trainer = tiny.trainer(tmp_path, model=model, model_adapter_name="trained", ref_adapter_name="reference")
    before, policy = tiny.weights(model), tiny.plain_logprobs(model, [7], [8, 9], 0.7).sum().item()
    assert trainer.step([[7]], [[8, 9]], [1.0])["objective/kl"] == pytest.approx(policy - reference, abs=1e-5)
    moved = {name.split(".")[-2] for name, weight in model.state_dict().items() if not weight.equal(before[name])}
    assert moved == {"trained"} and trainer.ref_model is None
    trainer.save_model()
    assert (tmp_path / "adapter_model.safetensors").exists()


@pytest.mark.parametrize("value_adapter", [None, tiny.lora()], ids=["full-critic", "lora-critic"])
def test_qlora_trains_resumes_and_exports(value_adapter, tmp_path):
    pytest.importorskip("bitsandbytes")
    name = saved_policy(tmp_path / "model", hidden_size=64, intermediate_size=64)
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    settings = {"model": name, "value_peft_config": value_adapter, "save_steps": 1, "save_value_model": True}
    settings["model_init_kwargs"] = {"quantization_config": quantization, "device_map": "cpu"}
    whole = tiny.trained(tmp_path, peft_config=tiny.lora(), **settings)
    first, second = tiny.column(whole, "objective/kl")
    assert abs(first) < 1e-3 < abs(second)
    resumed = tiny.trained(
        tmp_path, peft_config=tiny.lora(), resume_from_checkpoint=str(tmp_path / "checkpoint-1"), **settings
    )
    assert tiny.distance(whole, resumed) == 0
    whole.save_model()
    expected = whole.model(input_ids=torch.tensor([[7, 8]]))[1][0, -1].item()
    assert Critic.from_pretrained(tmp_path).score("w7 w8") == pytest.approx([expected], abs=1e-4)
    with pytest.raises(ValueError, match="peft_config"):
        tiny.trainer(tmp_path, **settings)


@pytest.mark.filterwarnings("error:The probability ratio")
@pytest.mark.parametrize(
    "use_cpu", [True, pytest.param(False, marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))]
)
@pytest.mark.parametrize(("setting", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
@pytest.mark.parametrize("family", ["llama", "opt"])
def test_mixed_precision_learns(family, setting, dtype, use_cpu, tmp_path):
    model, dtypes = tiny.policy(family), set()
    layer = next(module for name, module in model.named_modules() if name.endswith("q_proj"))
    layer.register_forward_hook(lambda module, inputs, output: dtypes.add(output.dtype))
    settings = {setting: True, "use_cpu": use_cpu, "per_device_train_batch_size": 16, "max_grad_norm": 1.0}
    trainer = tiny.trained(tmp_path, model=model, max_steps=12, learning_rate=3e-3, kl_coef=0.01, **settings)
    scores = tiny.column(trainer, "objective/scores")
    assert dtypes == {dtype} and (trainer.accelerator.scaler is not None) == (setting == "fp16")
    assert sum(scores[-2:]) > sum(scores[:2]) + 0.3


def test_activation_checkpointing_recomputes_both_networks(tmp_path):
    def training_passes(**settings):
        trainer, passes = tiny.trainer(tmp_path, max_steps=1, num_ppo_epochs=1, **tiny.NETWORK, **settings), []
        for model in (trainer.policy_model, trainer.value_model):
            model.model.layers[0].input_layernorm.register_forward_hook(
                lambda *_: passes.append(torch.is_grad_enabled())
            )
        trainer.train()
        return sum(passes)

    assert (training_passes(), training_passes(gradient_checkpointing=True)) == (2, 4)


@pytest.mark.slow
def test_torch_compile_is_used_and_changes_no_result(tmp_path):
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    compiled = tiny.trained(tmp_path, torch_compile_backend="aot_eager", **tiny.SGD)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    assert tiny.distance(compiled, tiny.trained(tmp_path, **tiny.SGD)) < 2e-6


def test_a_users_optimizer_is_the_one_that_steps(tmp_path):
    policy, critic = tiny.policy(), tiny.classifier()
    optimizer = torch.optim.SGD([*policy.parameters(), *critic.parameters()], lr=0.05)
    theirs = tiny.trained(
        tmp_path, model=policy, value_model=critic, optimizers=(optimizer, None), lr_scheduler_type="constant"
    )
    assert tiny.distance(theirs, tiny.trained(tmp_path, value_model=tiny.classifier(), **tiny.SGD)) == 0
    with pytest.warns(UserWarning, match="no weight of the critic"):
        tiny.trainer(tmp_path, model=policy, optimizers=(optimizer, None), **tiny.NETWORK)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (lambda: {"model": tiny.classifier()}, "no language-model head"),
        (lambda: dict.fromkeys(["model", "ref_model"], tiny.policy()), "ref_model=None"),
        (lambda: {"model": get_peft_model(tiny.policy(), tiny.lora()), "peft_config": tiny.lora()}, "already has"),
        (lambda: {"model": get_peft_model(tiny.policy(), tiny.lora(inference_mode=True))}, "is_trainable"),
        (lambda: {"peft_config": PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")}, "adds tokens"),
        (lambda: {"peft_config": tiny.lora(), "ref_adapter_name": "other"}, "not among"),
        (lambda: {"model": get_peft_model(tiny.policy(), tiny.lora()).get_base_model()}, "adapter layers"),
        (lambda: {"model_init_kwargs": {"dtype": "auto"}}, "given by id"),
        (lambda: {"importance_weight_cap": 2.0}, "rollout_func"),
        (lambda: {"processing_class": None}, "processing_class"),
    ],
)
def test_refusals(parts, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        tiny.trainer(tmp_path, **parts())


@pytest.mark.parametrize("model_type", ["gemma3_text", "gemma3"])
def test_liger_is_given_text_backbones(model_type, monkeypatch, tmp_path):
    given = []  # its kernels need a GPU, and so does importing it
    monkeypatch.setattr(
        "hf_ppo_ext.run.devices.apply_liger_kernel", lambda model, _: given.append(type(model).__name__)
    )
    tiny.trainer(tmp_path, model=architectures.build(model_type), use_liger_kernel=True, **tiny.NETWORK)
    assert given == ["Gemma3TextModel"] * 3
