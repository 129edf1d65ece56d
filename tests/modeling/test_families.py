"""Every kind of language model, against its own unbatched `forward`."""

import re

import pytest
import torch
import transformers
from torch.testing import assert_close

from hf_ppo_ext import (
    AutoModelForCausalLMWithValueHead,
    AutoModelForSeq2SeqLMWithValueHead,
    Critic,
    PolicyAndValueWrapper,
)
from hf_ppo_ext.forward.passes import forward_policy
from hf_ppo_ext.types import TokenSequence
from tests.support import architectures, tiny
from tests.support.architectures import build, inputs_of

CURRENT = (
    *("llama", "qwen3", "gemma3_text", "gemma4_text", "phi3", "olmo3", "granite", "cohere2", "youtu"),
    *("qwen3_moe", "olmoe", "gpt_oss", "deepseek_v3", "llama4_text", "qwen3_5_moe_text"),
    *("qwen3_next", "jamba", "lfm2", "falcon_h1", "mamba2", "rwkv"),
    *("gemma3", "gemma4", "qwen3_5", "qwen2_5_vl", "mistral3", "t5", "bart"),
)


@pytest.mark.parametrize("model_type", CURRENT)
def test_it_trains_and_both_exports_give_its_numbers(model_type, tmp_path):
    architectures.check(build(model_type), tmp_path)


def saved(model, folder):
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def run_snippet(card):
    names = {}
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], names)
    return names


@pytest.mark.parametrize("model_type", ["olmoe", "t5", "qwen2_5_vl"])
def test_a_critic_with_no_classifier_class_takes_lora_resumes_and_loads_by_its_card(model_type, tmp_path, hub, repo_id):
    base = saved(build(model_type), tmp_path / "base")

    def run(**settings):
        modules = ["q", "v"] if model_type == "t5" else ["q_proj", "v_proj"]
        adapters = {name: tiny.lora(target_modules=modules) for name in ("peft_config", "value_peft_config")}
        settings |= {
            "save_steps": 1,
            "save_value_model": True,
            "hub_model_id": repo_id,
            "eval_dataset": tiny.prompts(3),
        }
        return tiny.trained(tmp_path / "run", model=base, **adapters, **settings)

    whole = run()
    assert tiny.distance(whole, run(resume_from_checkpoint=str(tmp_path / "run/checkpoint-1"))) == 0
    assert abs(whole.evaluate()["eval_kl"]) > 0
    whole.push_to_hub()
    inputs = inputs_of(whole.policy_model, [7, 8], [9])
    output, values = whole.model.eval()(**inputs)
    again, values_again = PolicyAndValueWrapper.from_pretrained(repo_id).eval()(**inputs)
    assert_close((again.logits, values_again), (output.logits, values), atol=1e-5, rtol=1e-4)
    names = run_snippet(hub.repos[f"{repo_id}-value-model"].files["README.md"].decode())
    assert_close(names["value"].item(), whole.model(**names["inputs"])[1][0, -1].item(), atol=1e-6, rtol=1e-4)
    assert names["value"] != 0
    run_snippet(hub.repos[repo_id].files["README.md"].decode())


def test_a_vision_tower_is_neither_trained_nor_copied(tmp_path):
    start = build("qwen3_5")
    settings = {"model": saved(start, tmp_path / "base"), "weight_decay": 0.5, "save_steps": 1}
    whole = tiny.trained(tmp_path / "run", **settings)
    assert not [name for part in (whole.ref_model, whole.value_model) for name in part.state_dict() if "visual" in name]
    resumed = tiny.trained(tmp_path / "run", resume_from_checkpoint=str(tmp_path / "run/checkpoint-1"), **settings)
    assert tiny.distance(whole, resumed) == 0
    whole.save_model()
    export = type(start).from_pretrained(tmp_path / "run")
    assert tiny.distance(export.model.visual, start.model.visual) == 0 < tiny.distance(export, start)


def test_an_encoder_decoder_scores_and_samples_as_its_own_forward_does(tmp_path):
    model = build("t5")
    trainer = tiny.trainer(tmp_path, model=model)
    prompts, responses = tiny.ragged(3), tiny.ragged(3, seed=1, longest=5)
    losses = [
        model(input_ids=torch.tensor([ids]), labels=torch.tensor([response])).loss.item() * len(response)
        for ids, response in zip(prompts, responses, strict=True)
    ]
    trainer.args.temperature = 1.0
    assert trainer.step(prompts, responses, [0.0, 1.0, 2.0])["objective/entropy"] == pytest.approx(sum(losses) / 3)


def test_the_seq2seq_value_head_trains_exports_and_guides(tmp_path):
    with pytest.raises(ValueError, match="needs AutoModelForSeq2SeqLMWithValueHead"):
        AutoModelForCausalLMWithValueHead(build("t5"))
    model = AutoModelForSeq2SeqLMWithValueHead.from_pretrained(saved(build("t5"), tmp_path / "base"))
    tiny.trained(tmp_path, model=model, save_value_model=True).save_model()
    values = model.eval()(**inputs_of(model, [7, 8], [9, 10]))[2][0].tolist()
    critic = Critic.from_pretrained(tmp_path)
    [found] = critic.token_values("w7 w8", "w9 w10")
    assert found.tokens == ["w7 w8", " w9", " w10"] and found.values == pytest.approx(values, abs=1e-5)
    guided, sampled = (
        critic.generate(model, ["w7 w8"] * 12, max_new_tokens=4, chunk_tokens=2, num_candidates=count, seed=0)
        for count in (8, 1)
    )
    assert sum(critic.score(["w7 w8"] * 12, guided)) > sum(critic.score(["w7 w8"] * 12, sampled))


@pytest.mark.parametrize("family", ["mixtral", "olmoe"])
def test_the_balancing_loss_is_transformers_own_over_the_whole_minibatch(family, tmp_path):
    def model():
        policy = tiny.policy(family) if family == "mixtral" else build(family)
        policy.config.update({"output_router_logits": True, "router_aux_loss_coef": 0.5})
        return policy

    prompts, responses, plain = tiny.ragged(4), tiny.ragged(4, seed=1, longest=5), model()
    batch = tiny.tokenizer(padding_side="right").pad(
        {"input_ids": [p + r for p, r in zip(prompts, responses, strict=True)]}
    )
    expected = plain(**batch.convert_to_tensors("pt")).aux_loss
    (0.5 * expected).backward()
    for size in (1, 4):
        settings = {"per_device_train_batch_size": size, "num_ppo_epochs": 1, "kl_coef": 0.0, **tiny.SGD}
        trainer = tiny.trainer(tmp_path, model=model(), **settings)
        assert trainer.step(prompts, responses, [0.0] * 4)["aux_loss"] == pytest.approx(expected.item(), rel=1e-5)
        for ours, theirs in zip(trainer.policy_model.parameters(), plain.parameters(), strict=True):
            assert_close(ours, theirs if theirs.grad is None else theirs - 0.05 * theirs.grad, atol=1e-6, rtol=0)
    assert len(trainer.generate(prompts)) == 4 and trainer.policy_model.config.output_router_logits


def test_the_balancing_loss_is_off_unless_asked_for(tmp_path):
    assert not tiny.column(tiny.trained(tmp_path, "mixtral"), "aux_loss")
    assert tiny.column(tiny.trained(tmp_path, "mixtral", router_aux_loss_coef=0.1), "aux_loss")
    with pytest.raises(ValueError, match="no router logits"):
        tiny.trainer(tmp_path, router_aux_loss_coef=0.1)


@pytest.mark.parametrize("subclass", [False, True], ids=["fast", "padded"])
def test_under_longrope_each_token_gets_what_its_own_prefix_gives(subclass, tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    model = tiny.policy("phi3", rope_parameters=rope, original_max_position_embeddings=8)
    if subclass:
        model.__class__ = type("Subclass", (type(model),), {})
    prompts = [tiny.ragged(1, seed, length, length)[0] for seed, length in enumerate((2, 6, 8, 12))]
    trainer = tiny.trainer(tmp_path, model=model, stop_token=None, response_length=5, learning_rate=0.0, kl_coef=0.0)
    responses = [response.tolist() for response in trainer.generate(prompts)]
    expected = [
        (model(torch.tensor([ids + response[:place]])).logits[0, -1] / 0.7).log_softmax(0)[token].item()
        for ids, response in zip(prompts, responses, strict=True)
        for place, token in enumerate(response)
    ]
    metrics = trainer.step(prompts, responses, [0.0] * 4)
    assert metrics["objective/entropy"] == pytest.approx(-sum(expected) / 4, abs=1e-4)
    assert metrics["val/ratio_deviation"] < 2e-5


def test_dynamic_rope_is_refused_beyond_the_length_where_it_starts_to_act(tmp_path):
    model = tiny.policy(max_position_embeddings=12, rope_parameters={"rope_type": "dynamic", "factor": 4.0})
    with pytest.raises(ValueError, match="context window of 12"):
        tiny.trainer(tmp_path, model=model)


def test_a_model_that_is_not_causal_is_refused(tmp_path):
    torch.manual_seed(0)
    config = transformers.RoFormerConfig(**{**tiny.DECODER, "vocab_size": 32, "initializer_range": 0.3})
    with pytest.raises(ValueError, match="later tokens"):
        tiny.trainer(tmp_path, model=transformers.RoFormerForCausalLM(config))


def test_in_mixed_precision_a_causal_model_keeps_its_cache_and_another_is_refused(tmp_path):
    assert tiny.sampler(tiny.trainer(tmp_path, "opt", bf16=True)).engine.uses_generate
    torch.manual_seed(0)
    config = transformers.RoFormerConfig(**{**tiny.DECODER, "vocab_size": 32, "initializer_range": 1.0})
    with pytest.raises(ValueError, match="later tokens"):
        tiny.trainer(tmp_path, model=transformers.RoFormerForCausalLM(config), bf16=True)


def test_a_probe_reads_what_gemma_3ns_head_reads(tmp_path):
    trainer, queries, responses = tiny.trainer(tmp_path, model=build("gemma3n_text")), tiny.ragged(4), [[7, 8]] * 4
    trainer.step(queries, responses, [0.0, 1.0, 2.0, 3.0])
    [states] = forward_policy(trainer.policy_model, [TokenSequence([7, 8, 9], [1], [1])], 1.0, with_states=True).states
    assert_close(states, trainer.policy_model.model(torch.tensor([[7, 8]])).last_hidden_state[0, -1])
