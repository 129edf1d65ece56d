"""`pytest -m gpu`: on CUDA, or under `-p tests.support.second_device` on a simulated device. Nothing is downloaded."""

import sys

import pytest
import torch
from peft import get_peft_model
from torch.testing import assert_close

from hf_ppo_ext import Critic, KLRewardTransform
from hf_ppo_ext.forward.attention import takes_varlen
from hf_ppo_ext.forward.modes import ppo_mode
from hf_ppo_ext.forward.passes import forward_policy
from hf_ppo_ext.types import TokenSequence
from tests.forward.test_passes import PROMPTS, RESPONSES, SEQUENCES
from tests.support import architectures, engine_job, tiny

SIMULATED = sys.modules.get("tests.support.second_device")
DEVICE = "sim" if SIMULATED else "cuda"
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (SIMULATED or torch.cuda.is_available()), reason="needs CUDA"),
    pytest.mark.filterwarnings("error:.*probability ratio"),
]
counts = pytest.mark.skipif(not SIMULATED, reason="only the simulated device counts")
PRECISIONS = {"bf16": {"bf16": True}, "fp16": {"fp16": True}}


@pytest.fixture(autouse=True)
def fresh_accelerator():
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)


def on_device(folder, precision="bf16", lora=False, **settings):
    if lora:
        tiny.policy().save_pretrained(folder / "base")
        settings |= {"model": str(folder / "base"), "peft_config": tiny.lora(), "value_peft_config": tiny.lora()}
    trainer = tiny.trainer(folder / "run", use_cpu=False, **PRECISIONS[precision], **settings)
    assert trainer.args.device.type == DEVICE
    return trainer


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_it_trains_evaluates_saves_and_resumes(precision, lora, tmp_path):
    def build():
        settings = {
            "max_steps": 2,
            "save_steps": 1,
            "save_value_model": True,
            "learning_rate": 3e-3,
            "max_grad_norm": 1.0,
        }
        settings |= {"eval_dataset": tiny.prompts(3), "eval_strategy": "steps", "eval_steps": 2, "response_length": 4}
        return on_device(
            tmp_path,
            precision,
            lora,
            reward_model=None if lora else tiny.classifier(),
            reward_funcs=tiny.high_tokens,
            **settings,
        )

    whole, resumed = build(), build()
    start = tiny.weights(whole)
    whole.train()
    resumed.train(tmp_path / "run/checkpoint-1")
    assert tiny.distance(whole, resumed) <= (0 if SIMULATED else 1e-2) and tiny.distance(whole, start) > 1e-3
    assert abs(tiny.column(whole, "objective/kl")[0]) < 0.1 and tiny.column(whole, "eval_score")
    whole.save_model()
    in_fp32 = type(whole.model).forward(whole.model.float(), input_ids=torch.tensor([[7, 8]], device=DEVICE))
    value = in_fp32[1][0, -1].item()
    assert Critic.from_pretrained(tmp_path / "run").score("w7 w8") == pytest.approx([value], abs=1e-4)


def test_it_learns(tmp_path):
    trainer = on_device(
        tmp_path, per_device_train_batch_size=16, max_steps=8, num_ppo_epochs=1, stop_token=None, kl_coef=0.0
    )
    trainer.train()
    scores = tiny.column(trainer, "objective/scores")
    assert sum(scores[-2:]) > sum(scores[:2]) + 0.3


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "opt"])
def test_half_precision_passes_agree_with_fp32_on_the_host(family):
    model = tiny.policy(family)
    expected = torch.cat([tiny.plain_logprobs(model, *pair) for pair in zip(PROMPTS, RESPONSES, strict=True)])
    name = next(name for name, _ in model.named_parameters() if "v_proj" in name)
    [slope] = torch.autograd.grad(expected.sum(), model.get_parameter(name))
    with ppo_mode(model.to(DEVICE)):
        with torch.autocast(DEVICE, torch.bfloat16):
            logprobs = forward_policy(model, SEQUENCES, 1.0).logprobs
        logprobs.sum().backward()
    assert_close(logprobs.cpu(), expected, atol=0.1, rtol=0)
    assert torch.cosine_similarity(model.get_parameter(name).grad.cpu().flatten(), slope.flatten(), 0) > 0.99


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gemma3", "bart"])
def test_other_kinds_of_model(model_type, tmp_path):
    settings = {"router_aux_loss_coef": 0.01} if "moe" in model_type else {}
    settings |= {"max_steps": 1, "num_ppo_epochs": 1, "response_length": 3}  # a second epoch may clip every token
    trainer = on_device(tmp_path, model=architectures.build(model_type), **settings)
    trainer.train()
    assert tiny.logs(trainer)[0]["grad_norm"] > 0


@pytest.mark.skipif(bool(SIMULATED), reason="transformers' continuous batching knows only real devices")
def test_continuous_batching(tmp_path):
    trainer = on_device(tmp_path, model=engine_job.policy(), use_transformers_continuous_batching=True)
    trainer.train()
    assert max(tiny.column(trainer, "sampling/logprob_gap_mean")) < 0.05


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_the_kl_transform_follows_its_actor(lora):
    actor = get_peft_model(tiny.policy(), tiny.lora(init_lora_weights=False)) if lora else tiny.policy()
    transform = KLRewardTransform(actor)
    before = transform([[7]], [[8, 9]], [1.0])
    actor.to(DEVICE)
    assert_close(transform([[7]], [[8, 9]], [1.0]), before, atol=1e-4, rtol=0)
    assert {weight.device.type for weight in transform.reference.parameters()} == {DEVICE}


real = pytest.mark.skipif(bool(SIMULATED), reason="needs CUDA's own kernels")
LONG = {"hidden_size": 256, "intermediate_size": 512, "max_position_embeddings": 2048, "initializer_range": 0.03}


@real
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["varlen", "fp32"])
def test_long_packed_rows_agree_with_plain_passes_and_take_no_quadratic_or_cudnn_kernel(dtype):
    model, pairs = (
        tiny.policy(**LONG).cuda(),
        list(zip(tiny.ragged(4, 0, 50, 500), tiny.ragged(4, 1, 300, 1024), strict=True)),
    )
    with torch.device("cuda"):
        expected = torch.cat([tiny.plain_logprobs(model, *pair) for pair in pairs])
    weight = model.model.layers[0].self_attn.k_proj.weight
    [slope] = torch.autograd.grad(expected.sum(), weight)
    sequences = [TokenSequence(p + r, range(len(p) - 1, len(p + r) - 1), (), len(p)) for p, r in pairs]
    with ppo_mode(model), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        with torch.autocast("cuda", torch.bfloat16, enabled=dtype != torch.float32):
            logprobs = forward_policy(model, sequences, 1.0).logprobs
        logprobs.sum().backward()
    operators = " ".join({event.name for event in profile.events()})
    assert "cudnn_attention" not in operators and "attention_math" not in operators
    assert ("varlen" in operators) == takes_varlen(torch.device("cuda"), dtype, 64)
    assert_close(logprobs, expected, atol=1e-3 if dtype == torch.float32 else 0.1, rtol=0)
    assert torch.cosine_similarity(weight.grad.flatten(), slope.flatten(), 0) > 0.99


@pytest.mark.parametrize("ahead", [0, 1])
def test_lora_on_a_bf16_base_resumes_at_realistic_lengths(ahead, tmp_path):
    prompt, response = (20, 6) if SIMULATED else (512, 512)
    base = tiny.store(tiny.policy(**{} if SIMULATED else LONG).bfloat16(), tmp_path / "base")
    rows = [{"input_ids": ids} for ids in tiny.ragged(16, 0, prompt // 8, prompt)]
    settings = {"model": base, "train_dataset": rows, "response_length": response, "stop_token": "none"}
    settings |= {"max_staleness": ahead, "save_steps": 1, "learning_rate": 1e-3, "num_ppo_epochs": 1}
    whole, resumed = (
        on_device(tmp_path, peft_config=tiny.lora(), value_peft_config=tiny.lora(), **settings) for _ in "ab"
    )
    whole.train()
    resumed.train(tmp_path / "run/checkpoint-1")
    assert whole.policy_model.get_input_embeddings().weight.dtype == torch.bfloat16
    assert tiny.distance(whole.policy_model, resumed.policy_model) <= (0 if SIMULATED else 3e-3)
    assert max(tiny.column(whole, "val/ratio_deviation")) < 0.2 and whole.value_model.score.weight.any()


@real
def test_liger_trains_gemma_3_and_its_critic(tmp_path):
    pytest.importorskip("liger_kernel")
    trainer = on_device(tmp_path, model=architectures.build("gemma3_text"), use_liger_kernel=True)
    trainer.train()
    assert "liger" in trainer.value_model.model.norm.forward.__module__ and tiny.logs(trainer)[0]["grad_norm"] > 0


@real
def test_continuous_batching_without_flash_attention_is_said_to_be_slow(tmp_path):
    with pytest.warns(UserWarning, match="no CUDA graphs"):
        tiny.trainer(
            tmp_path, model=engine_job.policy(), use_cpu=False, bf16=False, use_transformers_continuous_batching=True
        )


def counted(work):
    with SIMULATED.counting() as seen:
        work()
    return seen


@counts
def test_sampling_waits_once_in_eight_tokens(tmp_path):
    trainer = on_device(tmp_path, stop_token=None, stop_token_id=31, temperature=0.3)
    short, long = (counted(lambda n=n: trainer.generate(tiny.ragged(32), max_new_tokens=n)) for n in (9, 41))
    assert long.launches["embedding"] + long.launches["index_select"] > short.launches["index_select"] + 31
    assert 0 < long.syncs.total() - short.syncs.total() <= 32 / 8


@counts
@pytest.mark.parametrize("precision", PRECISIONS)
def test_an_optimizer_step_waits_at_most_twice_and_masks_no_attention(precision, tmp_path):
    def step(epochs):
        trainer = on_device(
            tmp_path, precision, num_ppo_epochs=epochs, max_grad_norm=1.0, per_device_train_batch_size=2
        )
        return counted(lambda: trainer.step(tiny.ragged(4), tiny.ragged(4, seed=1, longest=5), [0.0, 1.0, 2.0, 3.0]))

    one, four = step(1), step(4)
    assert 0 < four.syncs.total() - one.syncs.total() <= 2 * 3
    assert four.written["attention calls with a mask"] == 0 < four.written["attention calls without a mask"]


@counts
@pytest.mark.parametrize("precision", PRECISIONS)
def test_no_frozen_weight_is_cast_for_each_token(precision, tmp_path):
    trainer = on_device(tmp_path, precision, lora=True, stop_token=None)
    shapes = {
        weight.shape for weight in trainer.policy_model.parameters() if weight.ndim == 2 and not weight.requires_grad
    }

    class Casts(torch.utils._python_dispatch.TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += function.__name__.split(".")[0] in ("_to_copy", "to") and args[0].shape in shapes
            return function(*args, **kwargs or {})

    def casts(tokens):
        with Casts() as mode:
            trainer.generate([[7, 8, 9]], max_new_tokens=tokens)
        return mode.count

    assert casts(2) == casts(6)
    trainer.policy_model.float()
    assert casts(2) < casts(6)
