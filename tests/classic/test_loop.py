"""The classic loop as scripts run it: the dataloader, `generate`, `step` and `log_stats`."""

import runpy
import sys
from statistics import mean

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, StoppingCriteriaList

from hf_ppo_ext import classic
from tests.classic import oracle, parts
from tests.support import architectures, processes, tiny

GREEDY = {"do_sample": False, "max_new_tokens": 5}


def as_lists(rows):
    return [row.tolist() for row in rows]


def test_rewards_rise_and_tensorboard_gets_every_step(tmp_path):
    logging = {"log_with": "tensorboard", "project_kwargs": {"logging_dir": tmp_path}}
    trainer = parts.trainer(dataset=parts.dataset(165), batch_size=16, mini_batch_size=16, init_kl_coef=0.01, **logging)
    batches, rewards, stats = zip(*parts.loop(trainer), strict=True)
    trainer.accelerator.end_training()
    assert len(batches) == 10 and batches[0].keys() == {"input_ids", "query", "label", "response"}
    assert mean(rewards[-1]) > mean(rewards[0]) + 0.25
    events = EventAccumulator(str(tmp_path / "trl")).Reload()
    assert [event.step for event in events.Scalars("objective/kl")] == list(range(1, 11))
    assert [event.value for event in events.Scalars("env/reward_mean")] == pytest.approx(list(map(mean, rewards)))
    assert events.Scalars("ppo/loss/value")[-1].value == pytest.approx(stats[-1]["ppo/loss/value"])


@pytest.mark.slow
def test_the_example_trains_and_saves(tmp_path, monkeypatch, capsys):
    judge = tiny.classifier(num_labels=2, id2label={0: "NEGATIVE", 1: "POSITIVE"}, num_hidden_layers=1)
    start = tiny.policy(num_hidden_layers=1)
    for name, model in (("base", start), ("judge", judge)):
        model.save_pretrained(tmp_path / name)
        tiny.tokenizer().save_pretrained(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        sys, "argv", ["example", "--model", "base", "--reward_model", "judge", "--output_dir", "out", "--epochs", "1"]
    )
    runpy.run_path(str(processes.ROOT / "examples/classic_sentiment.py"), run_name="__main__")
    assert capsys.readouterr().out.count("epoch 0: reward") == 9
    assert tiny.distance(AutoModelForCausalLM.from_pretrained("out"), start) > 0


def test_a_batch_gives_what_each_prompt_gives_alone_without_a_pad_token():
    prompts = [[3, 7, tiny.EOS, 4], *tiny.ragged(6)]  # a chat's prompt holds EOS
    trainer = parts.trainer(model=parts.model("gpt2").train(), tokenizer=tiny.tokenizer(pad_token=None))
    expected = [tiny.greedy(tiny.policy("gpt2"), prompt, 5) for prompt in prompts]
    queries = list(map(torch.tensor, prompts))
    assert as_lists(trainer.generate(queries, return_prompt=False, pad_to_multiple_of=8, **GREEDY)) == expected
    assert as_lists(trainer.generate(queries, **GREEDY)) == [a + b for a, b in zip(prompts, expected, strict=True)]
    assert trainer.generate(queries[0], **GREEDY).tolist() == [prompts[0] + expected[0]]
    assert trainer.generate(queries[0], lambda: 2, return_prompt=False, do_sample=False).tolist() == [expected[0][:2]]


@pytest.mark.parametrize("how", ["eos_token_id", "stopping_criteria"])
def test_a_response_that_ends_early_loses_its_padding(how):
    prompts = tiny.ragged(4)
    whole = [tiny.greedy(tiny.policy(), prompt, 5) for prompt in prompts]
    end = whole[0][1]
    stop = [tiny.EOS, end] if how == "eos_token_id" else StoppingCriteriaList([lambda ids, _: ids[:, -1] == end])
    rows = parts.trainer().generate(list(map(torch.tensor, prompts)), return_prompt=False, **GREEDY, **{how: stop})
    assert as_lists(rows) == [row[: row.index(end) + 1] if end in row else row for row in whole]
    assert len(rows[0]) < max(map(len, rows))


def test_an_encoder_decoders_response_begins_with_its_start_token():
    model = oracle.value_head_model(classic, "t5", lora=False, shift=0.0).eval()
    queries = parts.episodes()[0]
    expected = [model.pretrained_model.generate(query[None], **GREEDY)[0].tolist() for query in queries]
    trainer = parts.trainer(model=model, mini_batch_size=4)
    responses = trainer.generate(queries, return_prompt=False, **GREEDY)
    assert as_lists(responses) == expected and {row[0] for row in expected} == {0}
    with pytest.warns(UserWarning, match="lacks the decoder's start token"):
        trainer.step(queries, [response[1:] for response in responses], [0.0, 1.0, 2.0, 3.0])


@pytest.mark.parametrize("lora", [False, True])
def test_the_references_responses_are_those_of_the_starting_model(lora):
    trainer = parts.trainer(model=parts.model(lora=lora), learning_rate=0.1)
    trainer.step(*parts.episodes())
    queries = parts.episodes()[0]
    ours, theirs = map(as_lists, trainer.generate(queries, return_prompt=False, generate_ref_response=True, **GREEDY))
    assert ours != theirs == [tiny.greedy(tiny.policy(), query.tolist(), 5) for query in queries]


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("asked", [{}, {"do_sample": True}, {"top_k": 3}])
def test_sampling_is_as_the_script_says_and_else_plain(asked, lora):
    inherited = {"do_sample": True, "temperature": 0.3, "top_k": 2, "repetition_penalty": 3.0, "suppress_tokens": [9]}
    trainer, plain = parts.trainer(model=parts.model(lora=lora)), tiny.policy()
    trainer.model.pretrained_model.generation_config.update(**inherited)
    query, length = torch.tensor([7, 8]), {"max_new_tokens": 30, "eos_token_id": -1}
    torch.manual_seed(0)
    sampled = trainer.generate(query, **asked, **length)
    torch.manual_seed(0)
    assert sampled.tolist() == plain.generate(query[None], **{"do_sample": True, "top_k": 0} | asked, **length).tolist()
    assert trainer.model.pretrained_model.generation_config.top_k == 2


def test_left_padding_does_not_shift_learned_positions():
    queries, responses, scores = parts.episodes()
    stats = parts.trainer(model=parts.model("gpt2").train()).step(queries, responses, scores)
    for row, query, response in zip(stats["objective/logprobs"], queries, responses, strict=True):
        expected = tiny.plain_logprobs(tiny.policy("gpt2"), query.tolist(), response.tolist())
        assert_close(torch.tensor(row[-len(response) :]), expected)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_bf16_model_starts_at_its_reference_and_takes_small_steps(lora):
    model = parts.model("qwen3", lora, torch.bfloat16)
    trainer = parts.trainer(model=model, mini_batch_size=4, learning_rate=1e-6)
    start = tiny.weights(model.pretrained_model)
    stats = trainer.step(*parts.episodes())
    assert stats["objective/kl"] == 0 and stats["ppo/policy/approxkl"] < 1e-8
    assert tiny.distance(model.pretrained_model, start) == pytest.approx(1e-6, rel=0.1)
    kinds = {(weight.requires_grad, weight.dtype) for weight in model.parameters()}
    assert kinds == {(True, torch.float32), *([(False, torch.bfloat16)] if lora else [])}


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "gpt_oss"])
def test_a_recent_family_is_scored_as_it_is_alone(family):
    policy, (queries, responses, scores) = architectures.build(family), parts.episodes()
    expected = tiny.plain_logprobs(policy, queries[0].tolist(), responses[0].tolist())
    model = classic.AutoModelForCausalLMWithValueHead.from_pretrained(policy)
    trainer = parts.trainer(model=model, mini_batch_size=4)
    assert trainer.generate(queries[0], **GREEDY)[0, len(queries[0])] == tiny.greedy(policy, queries[0].tolist(), 1)[0]
    stats = trainer.step(queries, responses, scores)
    assert_close(torch.tensor(stats["objective/logprobs"][0, -len(expected) :]), expected, atol=1e-4, rtol=0)
    assert tiny.distance(trainer.ref_model, model) > 0


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.filterwarnings("ignore:A minibatch gives no gradient")
def test_checkpointing_runs_layers_again_and_changes_no_weight(lora):
    calls, models = [], [parts.model(lora=lora).train() for _ in range(2)]
    for model, on in zip(models, (False, True), strict=True):
        trainer = parts.with_sgd(model, gradient_checkpointing=on)
        attention = next(module for name, module in model.named_modules() if name.endswith("self_attn"))
        attention.register_forward_pre_hook(lambda *_, on=on: calls.append(on))
        trainer.step(*parts.episodes())
    assert calls.count(True) == calls.count(False) + 2 and tiny.distance(*models) < 1e-6


def test_every_optimizer_step_is_clipped():
    trainer = parts.with_sgd(mini_batch_size=4, max_grad_norm=0.01)
    for seed in range(2):
        before = torch.nn.utils.parameters_to_vector(trainer.model.parameters())
        trainer.step(*parts.episodes(seed))
        change = torch.nn.utils.parameters_to_vector(trainer.model.parameters()) - before
        assert change.norm().item() == pytest.approx(0.01, rel=1e-3)


def test_gradients_also_accumulate_in_the_dataloaders_last_batch():
    trainer = parts.trainer(dataset=parts.dataset(8), gradient_accumulation_steps=2)
    assert len(list(parts.loop(trainer))) == 2
    assert {state["step"].item() for state in trainer.optimizer.state.values()} == {2}


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("queries", [torch.tensor([7])] * 3, "got 3 queries. Pass config.batch_size=4"),
        ("queries", [torch.tensor([[7]])] * 4, r"queries\[0\] must be a flat"),
        ("responses", [torch.tensor([99])] * 4, r"responses\[0\] has token id 99"),
        ("responses", [torch.tensor([], dtype=torch.long)] * 4, r"responses\[0\] is empty"),
        ("scores", [0.0, torch.nan, 0.0, 0.0], r"scores\[1\] must be one finite number"),
        ("response_masks", [torch.ones(9)] * 4, r"response_masks\[0\] needs a 0 or 1 for each"),
    ],
)
def test_bad_episodes_are_refused(name, value, message):
    given = dict(zip(("queries", "responses", "scores"), parts.episodes(), strict=True))
    with pytest.raises(ValueError, match=message):
        parts.trainer().step(**given | {name: value})


def test_the_helpers_of_trl_core():
    classic.set_seed(0)
    sampler = classic.LengthSampler(2, 5)
    assert {sampler() for _ in range(60)} == {2, 3, 4}
    responses = classic.respond_to_batch(parts.model(), torch.tensor([[7, 8]]), txt_len=3, top_k=1)
    assert responses.tolist() == [tiny.greedy(tiny.policy(), [7, 8], 3)]
    logits = torch.tensor([[[1.0, 3.0]]]).log()
    assert classic.logprobs_from_logits(logits, torch.tensor([[1]])).exp().item() == pytest.approx(0.75)
