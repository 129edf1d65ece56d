"""Ranking and guided generation, against plain forward passes."""

import pytest
import torch

from hf_ppo_ext import Critic
from hf_ppo_ext.critic import guidance
from hf_ppo_ext.modeling.copies import merged_copy
from hf_ppo_ext.modeling.critics import critic_on
from hf_ppo_ext.sampling.states import DecodingState, ModelCacheState
from tests.support import architectures, tiny

PROMPTS = ["w7", "w8 w9 w10 w11 w12", "w13 w14"]
SETTINGS = {"max_new_tokens": 11, "chunk_tokens": 3, "num_candidates": 3, "temperature": 1.5, "seed": 0}


def critic_for(policy, batch_size=16):
    model = critic_on(merged_copy(policy))
    torch.nn.init.normal_(model.score.weight)
    return Critic(model, tiny.tokenizer(), batch_size)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "opt", "bloom", "mamba", "qwen3_5", "t5", "bart"])
def test_caches_change_no_response_and_each_token_is_read_once(family, monkeypatch):
    policy = tiny.policy(family) if family in tiny.FAMILIES else architectures.build(family)
    critic, chosen, choose = critic_for(policy), [], guidance.choose_state
    monkeypatch.setattr(guidance, "choose_state", lambda *args: chosen.append(choose(*args)) or chosen[-1])
    cached = critic.generate(policy, PROMPTS, **SETTINGS)
    assert chosen == [ModelCacheState] * 2
    monkeypatch.setattr(guidance, "choose_state", lambda *args: DecodingState)
    assert cached == Critic(critic.model, critic.tokenizer, batch_size=1).generate(policy, PROMPTS, **SETTINGS)


def test_the_tokens_that_are_read_grow_linearly():
    policy, counts = tiny.policy(eos_token_id=None), []
    critic = Critic(tiny.classifier(), tiny.tokenizer(eos_token=None, chat_template=None))
    for model in (policy, critic.model):
        model.get_input_embeddings().register_forward_hook(lambda _, ids, output: counts.append(ids[0].numel()))

    def read(length):
        counts.clear()
        critic.generate(policy, "w7", max_new_tokens=length, num_candidates=3)
        return sum(counts)

    assert read(80) - read(8) == 72 * 3 * 2


def test_guidance_stops_at_each_stop_token():
    policy = tiny.policy()
    policy.generation_config.eos_token_id = [tiny.EOS, 20, 21]
    responses = critic_for(policy).generate(policy, PROMPTS * 8, **SETTINGS | {"max_new_tokens": 40})
    words = [response.split() for response in responses]
    assert not any({"w20", "w21"} & {*each[:-1]} for each in words)
    assert {"w20", "w21"} < {each[-1] for each in words if each}


def test_rank_reads_each_response_as_it_would_have_been_sampled(tmp_path):
    model = tiny.classifier()

    def ranking(critic, prompt, responses):
        ranked = critic.rank(prompt, responses)
        assert [each.value for each in ranked] == sorted((each.value for each in ranked), reverse=True)
        assert all(each.response == responses[each.position] for each in ranked)
        return [each.value for each in sorted(ranked, key=lambda each: each.position)]

    def after(*sequences):
        return pytest.approx([tiny.plain_values(model, ids)[-1].item() for ids in sequences], abs=1e-5)

    bare, eos = Critic(model, tiny.tokenizer()), tiny.EOS
    assert ranking(bare, "w7", ["w8", "w9 <eos>", [10], ""]) == after([7, 8, eos], [7, 9, eos], [7, 10], [7, eos])
    settings = {"value_model": model, "save_value_model": True, "response_length": 3}
    tiny.trainer(tmp_path, stop_token=None, stop_token_id=5, stop_strings="w12", **settings).save_model()
    trained, chat = Critic.from_pretrained(tmp_path), [{"role": "user", "content": "w7"}]
    assert ranking(trained, "w7", ["w8", "w8 w9 w10", "w12"]) == after([7, 8, 5], [7, 8, 9, 10], [7, 12])
    assert ranking(trained, chat, ["w8"]) == after([3, 7, eos, 4, 8, eos])
