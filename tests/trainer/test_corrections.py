"""One test, or more, for each fault of TRL 1.12 that docs/migration.md lists."""

import json
import random

import pytest
import torch
from datasets import Dataset
from peft import get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from hf_ppo_ext.types import Episode, Prompt, Rollout
from tests.support import tiny


def with_generation_settings(family):
    model = tiny.policy(family)
    model.generation_config.update(
        repetition_penalty=1.3, do_sample=True, top_k=2, suppress_tokens=[7, 8], max_length=3
    )
    return model


@pytest.mark.parametrize(
    "cause",
    [
        lambda: {"model": tiny.policy(attention_dropout=0.3).train()},
        lambda: {"model": tiny.policy("opt", dropout=0.3, layerdrop=0.5).train(), "gradient_checkpointing": True},
        lambda: {"model": tiny.policy("mixtral", router_jitter_noise=0.3).train()},
        lambda: {"peft_config": tiny.lora(lora_dropout=0.5, init_lora_weights=False)},
        lambda: {"model": tiny.policy("gpt2"), "processing_class": tiny.tokenizer(padding_side="right")},
        lambda: {"model": with_generation_settings("llama")},
        lambda: {"model": with_generation_settings("opt")},
    ],
    ids=["dropout", "checkpointed-dropout", "jitter", "lora-dropout", "right-padding", "penalty", "penalty-plain"],
)
def test_sampling_and_scoring_agree(cause, tmp_path):
    for line in tiny.logs(tiny.trained(tmp_path, learning_rate=0.0, **cause())):
        assert line["val/ratio_deviation"] < 2e-5
        assert line["objective/kl"] == pytest.approx(0, abs=2e-5)


def test_a_real_disagreement_is_reported_once(tmp_path):
    model = tiny.policy()
    model.model.norm.register_forward_hook(lambda module, inputs, output: output + torch.randn_like(output))
    with pytest.warns(UserWarning, match="Likely causes") as caught:
        tiny.trained(tmp_path, model=model)
    assert sum("Likely causes" in str(warning.message) for warning in caught) == 1


def test_eos_is_learned_and_seen_when_it_is_also_the_padding(tmp_path):
    def stops(completion_ids, **kwargs):
        return [float(ids[-1] == tiny.EOS) for ids in completion_ids]

    model, prompt = tiny.policy(), [7, tiny.EOS, 8]
    before = tiny.plain_logprobs(model, prompt, [tiny.EOS], 0.7).item()
    trainer = tiny.trainer(
        tmp_path,
        model=model,
        processing_class=tiny.tokenizer(pad_token="<eos>"),
        train_dataset=[{"input_ids": prompt}],
        reward_funcs=stops,
        stop_token=None,
        per_device_train_batch_size=32,
        max_steps=6,
    )
    stats = tiny.trainer(tmp_path, processing_class=trainer.processing_class).step([prompt], [[tiny.EOS]], [0.0])
    assert stats["objective/entropy"] == pytest.approx(-before, abs=1e-5)
    trainer.train()
    rates = tiny.column(trainer, "objective/stop_rate")
    assert rates[0] < 0.4 and rates[-1] > 0.8


def test_the_reference_is_the_adapter_as_handed_in(tmp_path):
    model = get_peft_model(tiny.policy(), tiny.lora(init_lora_weights=False))
    first, second = tiny.column(tiny.trained(tmp_path, model=model), "objective/kl")
    assert abs(first) < 2e-5 < abs(second)


def test_every_minibatch_takes_a_step(tmp_path):
    trainer = tiny.trained(
        tmp_path, gradient_accumulation_steps=4, num_mini_batches=2, num_ppo_epochs=3, max_steps=1, learning_rate=0.0
    )
    assert {state["step"].item() for state in trainer.optimizer.state.values()} == {6}
    assert tiny.column(trainer, "val/ratio") == pytest.approx([1], abs=1e-5)


@pytest.mark.parametrize("aggregation", ["token-mean", "sequence-mean"])
def test_memory_settings_change_no_result(aggregation, tmp_path):
    shared = {**tiny.SGD, "whiten_rewards": True, "num_mini_batches": 2, "response_length": 12}
    shared["loss_aggregation"] = aggregation
    wide = tiny.trained(tmp_path, per_device_train_batch_size=16, **shared)
    narrow = tiny.trained(
        tmp_path,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=8,
        local_rollout_forward_batch_size=3,
        gradient_checkpointing=True,
        **shared,
    )
    assert 0 < tiny.column(wide, "objective/stop_rate")[0] < 1
    assert tiny.distance(wide, narrow) < 2e-6


def test_a_rows_slots_do_not_depend_on_its_neighbours():
    rows = [Episode(Prompt([7], ""), [8] * length) for length in (2, 3, 4)]
    assert Rollout.of(rows[:2], response_length=4).value_mask.sum(1).tolist() == [3, 4]
    assert Rollout.of(rows, response_length=4).value_mask.sum(1).tolist() == [3, 4, 4]


@pytest.mark.filterwarnings("ignore:A new run starts beside an earlier run's checkpoints")
def test_watching_does_not_change_training(tmp_path):
    def noisy(completion_ids, **kwargs):
        return [random.random() + torch.rand(()).item() for _ in completion_ids]

    shared = {"reward_funcs": noisy, "gradient_accumulation_steps": 2, "max_steps": 3}
    shared |= {"normalize_scores": True, "kl_target": 1.0, "kl_horizon": 20}
    watched = tiny.trained(
        tmp_path,
        eval_dataset=tiny.prompts(4, seed=1),
        eval_strategy="steps",
        eval_on_start=True,
        generate_completions_steps=1,
        save_steps=1,
        save_value_model=True,
        **shared,
    )
    assert tiny.distance(watched, tiny.trained(tmp_path, **shared)) == 0


def test_metrics_count_real_tokens_only(tmp_path):
    queries, responses = [[7, 8], [9]], [[10, tiny.EOS], [11, 12, 13, 14, 15, 16]]
    trainer = tiny.trainer(tmp_path, num_ppo_epochs=2, **tiny.SGD)
    once = tiny.trainer(tmp_path, num_ppo_epochs=1, **tiny.SGD)
    once.step(queries, responses, [1.0, 0.0])
    stats = trainer.step(queries, responses, [1.0, 0.0])

    logprobs, entropy = [], []
    for model in (tiny.policy(), once.policy_model):  # the policy in each of the two epochs
        pairs = list(zip(queries, responses, strict=True))
        logprobs.append(torch.cat([tiny.plain_logprobs(model, q, r, 0.7) for q, r in pairs]))
        logits = torch.cat([model(torch.tensor([q + r])).logits[0, len(q) - 1 : -1] for q, r in pairs])
        entropy.append(torch.distributions.Categorical(logits=logits / 0.7).entropy().mean().item())
    gap = (logprobs[1] - logprobs[0]).detach()
    assert stats["policy/entropy_avg"] == pytest.approx(sum(entropy) / 2, rel=1e-4)
    assert stats["val/ratio"] == pytest.approx((1 + gap.exp().mean().item()) / 2, rel=1e-4)
    assert stats["policy/approxkl_avg"] == pytest.approx(gap.square().mean().item() / 4, rel=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "opt"])
def test_users_objects_are_saved_as_they_came(family, tmp_path):
    model, tokenizer, critic = with_generation_settings(family).train(), tiny.tokenizer(), tiny.classifier(family)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    model.save_pretrained(tmp_path / "before")
    tokenizer.save_pretrained(tmp_path / "before")
    structure, critic_config = repr(model), critic.config.to_dict()
    parts = {"model": model, "processing_class": tokenizer, "value_model": critic}
    tiny.trained(tmp_path / "after", stop_token=None, save_value_model=True, **parts).save_model()

    for name in ("config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json"):
        before, after = (json.loads((tmp_path / folder / name).read_text()) for folder in ("before", "after"))
        assert before == after
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "after").generation_config.eos_token_id == tiny.EOS
    assert AutoTokenizer.from_pretrained(tmp_path / "after").pad_token == "[PAD]"
    assert (repr(model), critic.config.to_dict()) == (structure, critic_config)
    assert all(module.training and "forward" not in vars(module) for module in model.modules())


@pytest.mark.parametrize("shared", ["model", "backbone", "policy"])
def test_the_reward_model_is_not_trained(shared, tmp_path):
    reward, critic, policy = tiny.classifier(), tiny.classifier(seed=2), tiny.policy()
    if shared == "backbone":
        critic.model = reward.model
    elif shared == "policy":
        reward.model = policy.model
    before = tiny.weights(reward)
    trainer = tiny.trained(
        tmp_path, model=policy, reward_model=reward, value_model=reward if shared == "model" else critic
    )
    assert tiny.distance(trainer.reward_model, before) == 0
    assert tiny.distance(trainer.value_model, before) > 0


def test_a_custom_stop_token_escapes_the_penalty(tmp_path):
    trainer = tiny.trainer(tmp_path, stop_token=None, stop_token_id=9, missing_eos_penalty=10.0)
    assert trainer.step([[7]] * 4, [[8, 9], [9], [8, 9], [8] * 6], [0.0] * 4)["objective/scores"] == -2.5
    assert all(9 not in response[:-1] for response in trainer.generate([[7]] * 64))


@pytest.mark.parametrize("source", ["reward", "critic", "reference"])
def test_non_finite_numbers_stop_before_any_step(source, tmp_path):
    parts = {"reward_model": tiny.classifier(), "value_model": tiny.classifier(seed=2), "ref_model": tiny.policy()}
    broken = dict(zip(["reward", "critic", "reference"], parts.values(), strict=True))[source]
    broken.model.embed_tokens.weight.data[3] = torch.nan
    rows = [{"prompt": "user w7"}]
    trainer = tiny.trainer(tmp_path, train_dataset=rows, save_steps=1, **parts)
    with pytest.raises((ValueError, FloatingPointError), match=f"{source}.*'user w7'"):
        trainer.train()
    assert tiny.distance(trainer.policy_model, tiny.policy()) == 0
    assert not list(tmp_path.glob("checkpoint-*"))


def test_markup_is_printed_as_it_is(tmp_path, capsys):
    words = [*tiny.WORDS[:-2], "[bold]", "\x1b[2J"]
    rows = [{"prompt": "[/INST] [bold] \x1b[2J"}]
    tiny.trainer(tmp_path, train_dataset=rows, processing_class=tiny.tokenizer(words)).generate_completions()
    assert r"[/INST] [bold] \x1b[2J" in capsys.readouterr().out


def test_small_data_trains_and_every_eval_row_counts(tmp_path):
    small = {"train_dataset": tiny.prompts(3), "eval_dataset": tiny.prompts(3, seed=1)}
    trainer = tiny.trained(tmp_path, per_device_train_batch_size=8, per_device_eval_batch_size=8, **small)
    assert trainer.state.episode == 16
    assert [record["query"] for record in trainer.generate_completions()] == list(small["eval_dataset"]["prompt"])


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (lambda: {"value_model": tiny.classifier(num_labels=2)}, "2 labels.*num_labels=1"),
        (lambda: {"value_model": tiny.policy()}, "AutoModelForSequenceClassification"),
        (lambda: {"value_model": tiny.classifier(vocab_size=20)}, "share the policy's tokenizer"),
        (lambda: {"ref_model": tiny.policy(vocab_size=500)}, "share the policy's tokenizer"),
        (lambda: {"train_dataset": [{"prompt": "w7"}, {"prompt": " "}]}, "row 1 of train_dataset is empty"),
        (lambda: {"eval_dataset": {"a": [{"input_ids": []}]}}, r"row 0 of eval_dataset\['a'\] is empty"),
        (lambda: {"train_dataset": [{"input_ids": [7] * 91}]}, "91 tokens.*96.*max_prompt_length"),
        (lambda: {"value_model": tiny.classifier("gpt2", n_positions=8)}, "context window of 8"),
        (lambda: {"train_dataset": [{"input_ids": [40]}]}, "token id 40"),
        (lambda: {"train_dataset": [{"text": "w7"}]}, "`prompt` or `input_ids` column"),
        (lambda: {"train_dataset": Dataset.from_dict({"prompt": []})}, "no rows"),
        (lambda: {"stop_token": None, "stop_token_id": 99}, "stop token has token id 99"),
    ],
)
def test_errors_come_before_training_and_name_the_fix(parts, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        tiny.trainer(tmp_path, **parts())


def test_the_seed_alone_decides_a_run(tmp_path):
    class Meddler(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            torch.seed()

    first = tiny.trained(tmp_path, num_mini_batches=2, peft_config=tiny.lora())
    second = tiny.trained(tmp_path, num_mini_batches=2, peft_config=tiny.lora(), callbacks=[Meddler()])
    assert tiny.distance(first, second) == 0
    assert tiny.distance(tiny.trained(tmp_path, seed=1), tiny.trained(tmp_path)) > 0
