"""The shared backbone, and the tools for a published critic."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from hf_ppo_ext import AutoModelForCausalLMWithValueHead, Critic
from tests.support import tiny

IDS = torch.tensor([[7, 8, 9]])


def with_head(family="llama", **settings):
    return AutoModelForCausalLMWithValueHead.from_pretrained(
        tiny.policy(family), v_head_init_strategy="normal", **settings
    ).eval()


def test_value_head_forward_and_generate():
    model = with_head()
    logits, loss, values = model(IDS, labels=IDS)
    plain = model.pretrained_model(IDS, labels=IDS, output_hidden_states=True)
    assert_close(
        (logits, loss, values), (plain.logits, plain.loss, model.v_head.summary(plain.hidden_states[-1])[..., 0])
    )
    assert model.generate(IDS, max_new_tokens=1, do_sample=False)[0, -1] == logits[0, -1].argmax()


@pytest.mark.parametrize("adapter", [None, tiny.lora(init_lora_weights=False)], ids=["full", "lora"])
def test_value_head_round_trips(adapter, tmp_path, repo_id):
    tiny.policy().save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLMWithValueHead.from_pretrained(
        tmp_path / "base", adapter, v_head_init_strategy="normal"
    ).eval()
    model.save_pretrained(tmp_path / "saved")
    model.push_to_hub(repo_id)
    for name in (tmp_path / "saved", repo_id):
        assert_close(AutoModelForCausalLMWithValueHead.from_pretrained(name).eval()(IDS)[::2], model(IDS)[::2])


@pytest.mark.parametrize("family", ["llama", "opt"])
def test_a_shared_backbone_runs_once_and_learns_like_two_tied_networks(family, tmp_path):
    model, passes = with_head(family), []
    policy, critic = tiny.policy(family), tiny.classifier(family)
    critic.model, critic.score.weight.data = policy.model, model.v_head.summary.weight.detach().clone()
    model.pretrained_model.get_input_embeddings().register_forward_hook(
        lambda *_: passes.append(torch.is_grad_enabled())
    )
    tiny.trained(tmp_path, model=model, **tiny.SGD)
    tiny.trained(tmp_path, model=policy, value_model=critic, **tiny.SGD)
    assert sum(passes) == 2 * 2  # updates × epochs
    assert tiny.distance(model.pretrained_model, policy) < 1e-6 < tiny.distance(policy, tiny.policy(family))
    assert_close(model.v_head.summary.weight, critic.score.weight)


@pytest.mark.parametrize("adapter", [None, tiny.lora()], ids=["full", "lora"])
@pytest.mark.parametrize("bias", [0.0, 0.5])
def test_a_shared_backbone_resumes_and_exports_two_plain_models(adapter, bias, tmp_path):
    tiny.policy("gpt2").save_pretrained(tmp_path / "base")

    def run(**settings):
        model = AutoModelForCausalLMWithValueHead.from_pretrained(tmp_path / "base")
        model.v_head.summary.bias.data.fill_(bias)
        return tiny.trained(tmp_path, model=model, peft_config=adapter, save_steps=1, save_value_model=True, **settings)

    whole = run()
    assert tiny.distance(whole, run(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))) == 0
    whole.save_model()
    output, values = whole.model.eval()(input_ids=IDS)
    for folder in (tmp_path, tmp_path / "checkpoint-2"):
        assert_close(AutoModelForCausalLMWithValueHead.from_pretrained(folder).eval()(IDS)[2], values[..., 0])
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits, output.logits)
    assert_close(
        AutoModelForSequenceClassification.from_pretrained(tmp_path / "_value_model")(IDS).logits + bias, values[:, -1]
    )
    assert Critic.from_pretrained(tmp_path).score("w7 w8 w9") == pytest.approx([values[0, -1].item()], abs=1e-5)
    assert ("value_offset" in (tmp_path / "_value_model" / "README.md").read_text()) == bool(bias)


def test_scores_and_token_values_of_texts_and_chats(tmp_path, repo_id):
    model = tiny.classifier("gpt2")
    tiny.trainer(tmp_path, "gpt2", value_model=model, save_value_model=True, hub_model_id=repo_id).push_to_hub()
    critic = Critic.from_pretrained(f"{repo_id}-value-model", batch_size=2)
    user, partial = {"role": "user", "content": "w7"}, {"role": "assistant", "content": "w8"}
    sequences = [[7, 8, 9], [3, 7, tiny.EOS, 4], [3, 7, tiny.EOS, 4, 8]]
    expected = [tiny.plain_values(model, ids).tolist() for ids in sequences]
    assert critic.score(["w7 w8 w9", [user], [user, partial]]) == pytest.approx([row[-1] for row in expected], abs=1e-5)
    assert critic.score([user]) == pytest.approx(expected[1][-1:], abs=1e-5)
    [(tokens, values)] = critic.token_values("w7 w8 w9")
    assert tokens == ["w7", " w8", " w9"] and values == pytest.approx(expected[0], abs=1e-5)
    for bad, message in (("", "empty"), ("w7 " * 97, "Shorten")):
        with pytest.raises(ValueError, match=message):
            critic.score(["w7", bad])
    assert Critic.from_pretrained(repo_id).score("w7") == critic.score("w7")
    tiny.policy().push_to_hub(f"{repo_id}-alone")
    with pytest.raises(ValueError, match="no trained critic"):
        Critic.from_pretrained(f"{repo_id}-alone")


def test_guidance_keeps_the_candidate_of_highest_value():
    critic, policy = Critic(tiny.classifier(seed=2), tiny.tokenizer()), tiny.policy()
    settings = {"max_new_tokens": 2, "chunk_tokens": 1, "num_candidates": 1500, "temperature": 50.0, "seed": 0}
    ids = [7]
    for _ in range(2):  # so many candidates that every token is among them
        ids.append(max(range(len(tiny.WORDS)), key=lambda token: tiny.plain_values(critic.model, [*ids, token])[-1]))
    assert tiny.EOS not in ids
    assert critic.generate(policy, "w7", **settings) == [critic.tokenizer.decode(ids[1:], skip_special_tokens=True)]
