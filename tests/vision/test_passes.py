"""Passes on shared image features, against each model's own forward pass on pixels."""

import copy

import pytest
import torch
from torch.testing import assert_close
from transformers import BitsAndBytesConfig

from hf_ppo_ext import AutoModelForCausalLMWithValueHead, Critic
from hf_ppo_ext.modeling.adapter import adapter_for
from hf_ppo_ext.modeling.vision import IMAGE_FAMILIES
from tests.support import tiny, vision

NO_TORCHVISION = pytest.mark.skipif(not vision.HAS_TORCHVISION, reason="needs torchvision")
# Only vLLM's environment has torchvision.
MARKS = dict.fromkeys(vision.MAIN, ()) | dict.fromkeys(
    vision.NEED_TORCHVISION, (pytest.mark.slow, pytest.mark.vllm, NO_TORCHVISION)
)
FAMILIES = [pytest.param(family, marks=MARKS.get(family, pytest.mark.slow)) for family in sorted(IMAGE_FAMILIES)]
CRITICS = {"probe": {}, "network": tiny.NETWORK}


@pytest.mark.parametrize("critic", CRITICS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_mixed_batch_gives_what_a_plain_forward_pass_gives(family, critic, tmp_path):
    start = vision.policy(family)
    trainer = vision.trainer(tmp_path, family, model=copy.deepcopy(start), save_value_model=True, **CRITICS[critic])
    trainer.train()
    assert max(tiny.column(trainer, "val/ratio_deviation")) < 1e-4
    assert tiny.sampler(trainer).engine.uses_generate
    trainer.save_model()
    saved, seen = Critic.from_pretrained(tmp_path).model, vision.observing(trainer)
    trainer.evaluate(vision.mixed_rows())
    [(rollout, old)], temperature = seen, trainer.args.temperature
    for row, (episode, chat) in enumerate(zip(rollout.episodes, vision.mixed_chats(), strict=True)):
        inputs, length = vision.plain_inputs(trainer.processing_class, chat, episode.response), len(episode.response)
        assert inputs["input_ids"][0].tolist() == episode.prompt.ids + episode.response
        for model, ours in ((trainer.policy_model, old.logprobs), (start, old.ref_logprobs)):
            assert_close(
                ours[row, :length], vision.plain_logprobs(model, inputs, length, temperature), atol=1e-4, rtol=0
            )
        assert_close(old.values[row, :length], vision.plain_values(saved, inputs)[-length - 1 : -1], atol=1e-4, rtol=0)
    # The comparison could not pass by accident: training moved the policy, and the pixels alone move all outputs.
    assert (old.logprobs - old.ref_logprobs).abs().max() > 1e-2
    assert abs(old.values[0, 0] - old.values[3, 0]) > 1e-6


def count_tower_calls(policy):
    calls = []
    tower = next(part for part in adapter_for(policy).unused_parts() if hasattr(part, "main_input_name"))
    # A hook is copied with its module, so this also counts the calls of a reference's or a critic's own tower.
    tower.register_forward_hook(lambda *_: calls.append(1))
    return calls


@pytest.mark.parametrize("family", vision.MAIN)
def test_the_tower_runs_once_for_each_distinct_image(family, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_ppo_ext.data.images.KEPT_BYTES", 0)  # so that only the episodes keep an image
    policy = vision.policy(family)
    calls = count_tower_calls(policy)
    rows = [
        {"prompt": vision.chat(None, "w7"), "image": vision.picture(0)},
        {"prompt": vision.chat("w8", vision.picture(0), vision.picture(1))},
        {"prompt": vision.chat("w9")},
        {"prompt": vision.chat(vision.picture(2), "w7")},
    ]
    sizes = {"num_generations": 2, "gradient_accumulation_steps": 2, "num_ppo_epochs": 3, "max_steps": 1}
    trainer = vision.trainer(tmp_path, family, model=policy, train_dataset=rows, **sizes, **tiny.NETWORK)
    assert not calls
    trainer.train()
    assert len(calls) == 3


def test_later_rollouts_and_evaluations_reuse_the_features(tmp_path):
    policy = vision.policy("smolvlm")
    calls = count_tower_calls(policy)
    vision.trained(tmp_path, model=policy, max_steps=3).evaluate(vision.mixed_rows())
    assert len(calls) == 4


@pytest.mark.parametrize("filters", [{}, {"top_k": 1}, {"min_p": 0.5}, {"temperature": 0.01}], ids=str)
def test_the_placeholder_is_never_sampled_however_likely_it_is(filters, tmp_path):
    policy = vision.policy("smolvlm")
    policy.lm_head.bias = torch.nn.Parameter(20.0 * (torch.arange(32) == vision.IMAGE))
    trainer = vision.trainer(tmp_path, model=policy, max_steps=1, **filters)
    seen = vision.observing(trainer)
    trainer.train()
    responses = [token for episode in seen[0][0].episodes for token in episode.response]
    assert vision.IMAGE not in responses and len(set(responses)) > 2
    assert tiny.column(trainer, "val/ratio_deviation")[0] < 1e-2


def test_prompts_that_differ_only_in_their_images_are_not_equal(tmp_path):
    rows = [{"prompt": vision.chat(vision.picture(seed), "w7")} for seed in (0, 1, 0)]
    encoder = vision.trainer(tmp_path)._run.rollouts.encoder
    first, other, again = (each.model_input([8]) for each in encoder.encode([*enumerate(rows)], "rows"))
    assert first.tokens == other.tokens
    assert first.key == again.key != other.key and first.prompt_key == again.prompt_key != other.prompt_key


@pytest.mark.parametrize("family", vision.MAIN)
def test_the_tower_stays_as_it_was(family, tmp_path):
    start = vision.policy(family)
    trainer = vision.trained(tmp_path, family, model=copy.deepcopy(start), weight_decay=0.5)
    for before, after in zip(
        *(adapter_for(each).unused_parts() for each in (start, trainer.policy_model)), strict=True
    ):
        assert tiny.distance(before, after) == 0
    assert tiny.distance(start, trainer.policy_model) > 0


@pytest.mark.parametrize("family", vision.MAIN)
def test_mixed_precision_and_checkpointing_keep_the_first_ratio_near_1(family, tmp_path):
    trainer = vision.trained(tmp_path, family, bf16=True, gradient_checkpointing=True, **tiny.NETWORK)
    assert max(tiny.column(trainer, "val/ratio_deviation")) < 0.2


def test_the_probe_takes_its_states_from_sampling(tmp_path):
    trainer, passes = vision.trainer(tmp_path, max_steps=1, num_ppo_epochs=1, kl_coef=0.0), []
    embeddings = trainer.policy_model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].shape[1] > 1))
    trainer.train()
    assert sum(passes) == 2  # the prompts for sampling, and the episodes for training


def test_the_balancing_loss_of_experts_counts_the_images(tmp_path):
    def loss(seed):
        rows = [{"prompt": vision.chat(vision.picture(seed), "w7")}]
        settings = {"router_aux_loss_coef": 0.1, "response_length": 1, "max_steps": 1, "num_ppo_epochs": 1}
        trainer = vision.trained(tmp_path, "qwen3_vl_moe", train_dataset=rows, **settings)
        inputs = vision.plain_inputs(trainer.processing_class, rows[0]["prompt"])
        return tiny.column(trainer, "aux_loss")[0], vision.policy("qwen3_vl_moe")(**inputs, output_router_logits=True)

    ours, plain = loss(0)
    assert ours == pytest.approx(plain.aux_loss.item(), rel=1e-3) and ours != loss(1)[0]


@pytest.mark.parametrize("family", [*vision.MAIN, pytest.param("4-bit", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_an_adapter_trains_on_a_base_of_few_bits(family, tmp_path):
    keywords = {"dtype": "bfloat16"}
    if family == "4-bit":
        pytest.importorskip("bitsandbytes")
        family, keywords = "gemma3", {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    vision.policy(family).save_pretrained(base := str(tmp_path / "base"))
    settings = {"model_init_kwargs": keywords, "peft_config": tiny.lora(), "save_value_model": True}
    trainer = vision.trained(tmp_path, family, model=base, **settings)
    assert max(tiny.column(trainer, "val/ratio_deviation")) < 0.2 and tiny.column(trainer, "objective/kl")[-1] != 0
    trainer.save_model()
    seen = vision.observing(trainer)
    trainer.evaluate(vision.mixed_rows())
    saved = Critic(Critic.from_pretrained(tmp_path).model, trainer.processing_class)
    assert saved.score(vision.mixed_chats()) == pytest.approx(seen[0][1].values[:, 0].tolist(), abs=0.05)


@pytest.mark.parametrize("kind", ["shared", "context"])
def test_a_shared_backbone_and_a_critic_with_a_context_see_the_image(kind, tmp_path):
    rows = [row | ({"critic_context": "w12"} if kind == "context" else {}) for row in vision.mixed_rows()]
    model = vision.policy("smolvlm")
    model = AutoModelForCausalLMWithValueHead(model) if kind == "shared" else model
    trainer = vision.trained(tmp_path, model=model, train_dataset=rows, save_value_model=True)
    trainer.save_model()
    seen = vision.observing(trainer)
    trainer.evaluate(rows)
    values = seen[0][1].values[:, 0].tolist()
    assert Critic.from_pretrained(tmp_path).score(rows) == pytest.approx(values, abs=1e-5) and values[0] != values[3]
