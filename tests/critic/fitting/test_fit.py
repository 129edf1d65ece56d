"""Fitting a critic to a frozen policy, and measuring it, against values that are worked out exactly."""

import random
from collections import defaultdict
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from transformers import AutoModelForSequenceClassification

from hf_ppo_ext import AutoModelForCausalLMWithValueHead, Critic
from hf_ppo_ext.critic.fitting.agreement import Prefix, measure_agreement
from hf_ppo_ext.critic.fitting.examples import Example
from hf_ppo_ext.critic.fitting.fitter import CriticFitter
from hf_ppo_ext.critic.fitting.loop import split
from hf_ppo_ext.forward.modes import ppo_mode
from hf_ppo_ext.reports import CriticFit
from hf_ppo_ext.types import TokenSequence
from tests.support import architectures, tiny

VOCABULARY, LENGTH, GOOD = 5, 2, 4
PROMPTS = [[2], [3], [4]]


def reward(prompt, response):
    return (response.count(GOOD) + (prompt == [3])) / 3


def small_policy(seed=0):
    """With learnt positions, since under RoPE alone a run of equal tokens cannot be counted."""
    return tiny.policy("gpt2", seed, vocab_size=VOCABULARY, initializer_range=0.05, tie_word_embeddings=False)


def small_task(folder, **overrides):
    def rewards(completion_ids, ids, **_):
        return list(map(reward, ids, completion_ids))

    rows = [{"input_ids": ids, "ids": ids} for ids in PROMPTS]
    parts = {"model": small_policy(), "processing_class": tiny.tokenizer(tiny.WORDS[:VOCABULARY])}
    parts |= {"train_dataset": rows, "eval_dataset": rows, "reward_funcs": rewards}
    sizes = {"response_length": LENGTH, "local_rollout_forward_batch_size": 512, "per_device_train_batch_size": 64}
    return tiny.trainer(folder, **parts | sizes | overrides)


def exact_states(policy, reference=None, kl_coef=0.0, gamma=1.0):
    """Each prompt and beginning of a response, with its probability and its true value."""
    states = {}

    @torch.no_grad()
    def next_token(model, ids):
        return (model(input_ids=torch.tensor([ids])).logits[0, -1] / 0.7).log_softmax(dim=0)

    def visit(prompt, response, probability):
        value = reward(prompt, response)
        if len(response) < LENGTH and tiny.EOS not in response:
            logprobs, value = next_token(policy, prompt + response), 0.0
            penalties = kl_coef * (logprobs - next_token(reference or policy, prompt + response))
            for token, chance in enumerate(logprobs.exp().tolist()):
                later = visit(prompt, [*response, token], probability * chance)
                value += chance * (later * (gamma if len(response) < LENGTH - 1 else 1) - penalties[token].item())
        states[(*prompt, *response)] = probability, value
        return value

    for prompt in PROMPTS:
        visit(prompt, [], 1 / len(PROMPTS))
    return states


def errors(trainer, states):
    with torch.no_grad():
        return [abs(tiny.plain_values(trainer.value_model, ids)[-1].item() - x) for ids, (_, x) in states.items()]


def true_correlation(trainer, states, tokens):
    kept = [ids for ids in states if len(ids) == 1 + tokens and tiny.EOS not in ids]
    values = [tiny.plain_values(trainer.value_model, ids)[-1].item() for ids in kept]
    covariance = np.cov(values, [states[ids][1] for ids in kept], aweights=[states[ids][0] for ids in kept])
    return covariance[0, 1] / (covariance[0, 0] * covariance[1, 1]) ** 0.5


@pytest.mark.slow
def test_the_fit_finds_the_true_values_and_the_report_the_true_correlation(tmp_path):
    trainer = small_task(tmp_path, value_model=tiny.classifier("gpt2", vocab_size=VOCABULARY), save_value_model=True)
    states = exact_states(trainer.policy_model)
    before = trainer.evaluate_critic(target="score")
    low, high = before.middle.true_interval
    assert low < true_correlation(trainer, states, 1) < high < low + 0.35
    assert "middle" in before.warning

    fit = trainer.fit_critic(10000, target="score", batch_size=64, max_epochs=3)
    assert max(errors(trainer, states)) < 0.05 and fit.error < fit.constant_error < fit.errors[0][1]
    report = trainer.evaluate_critic()
    low, high = report.middle.true_interval
    assert low <= true_correlation(trainer, states, 1) <= high and report.warning is None
    assert report.middle.correlation == pytest.approx(report.middle.ceiling, abs=0.02) and report.middle.ceiling < 0.99
    assert report.end.correlation > 0.99 and report.start.mean_absolute_error < 0.05
    assert all(abs(value - outcome) < 0.03 for value, outcome, _ in report.middle.calibration)

    trainer.save_model()
    card = ModelCard.load(tmp_path / "_value_model/README.md").text
    assert "KL penalty is not in it" in card and f"{report.middle.correlation:.2f} (" in card and "Warning" not in card
    for picture in ("critic_calibration.svg", "ppo_training_curve.svg"):
        assert f"]({picture})" in card and ElementTree.parse(tmp_path / "_value_model" / picture).findall("{*}polyline")
    trainer.train()  # after which those figures no longer hold
    trainer.save_model()
    card = ModelCard.load(tmp_path / "_value_model/README.md").text
    assert "KL penalty is in it" in card and "ceiling" not in card
    assert not (tmp_path / "_value_model/critic_calibration.svg").exists()


def test_pretraining_aims_at_ppos_returns(tmp_path):
    reference = small_policy(seed=3)
    trainer = small_task(tmp_path, ref_model=reference, kl_coef=0.4, gamma=0.5)
    assert trainer.fit_critic(3000, batch_size=32).target == "returns"

    def mean_error(states):
        return np.average(errors(trainer, states), weights=[probability for probability, _ in states.values()])

    right, *wrong = (exact_states(trainer.policy_model, reference, *each) for each in ((0.4, 0.5), (0.4, 1), (0, 0.5)))
    assert mean_error(right) < 0.025 and 2 * mean_error(right) < min(map(mean_error, wrong))


@pytest.mark.parametrize("critic", ["probe", "own"])
@pytest.mark.slow
def test_a_fit_leaves_the_policy_and_the_run_as_they_were(critic, tmp_path):
    def noisy(completion_ids, **_):
        return [random.random() + np.random.random() + torch.rand(()).item() for _ in completion_ids]

    def run(fits):
        own = tiny.classifier() if critic == "own" else None
        trainer = tiny.trainer(tmp_path, reward_funcs=noisy, max_steps=3, normalize_scores=True, value_model=own)

        def fit_and_undo(state):
            policy, before = tiny.weights(trainer.policy_model), tiny.weights(tiny.exported_critic(trainer))
            trainer.fit_critic(32, target="score", held_out_share=0.3)
            trainer.fit_critic(32, target="returns", held_out_share=0.3)
            trainer.evaluate_critic(tiny.prompts(4), prefixes=4, continuations=2)
            assert tiny.distance(policy, trainer.policy_model) == 0
            moved.append(tiny.distance(before, trainer.value_model))
            if own is not None:  # the probe comes back by itself
                trainer.value_model.load_state_dict(before)

        trainer.add_callback(tiny.on_step_end(fit_and_undo if fits else lambda state: None))
        trainer.train()
        return trainer.policy_model

    moved = []
    assert tiny.distance(run(fits=True), run(fits=False)) == 0 < max(moved)


def shifted(completion_ids, **_):
    """A reward that even one step gains on."""
    return [3 + score for score in tiny.high_tokens(completion_ids)]


KINDS = {
    "shared": lambda: {"model": AutoModelForCausalLMWithValueHead(tiny.policy())},
    "adapters": lambda: {"peft_config": tiny.lora(), "value_peft_config": tiny.lora(), "gradient_checkpointing": True},
    "encoder-decoder": lambda: {"model": architectures.build("t5")},
    "fp16": lambda: {"fp16": True, "value_model": tiny.zero_critic()},
    "schedule-free": lambda: {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant"},
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_the_final_fit_moves_the_critic_alone_and_is_what_gets_published(kind, tmp_path, hub, repo_id):
    settings = {"max_steps": 1, "learning_rate": 1e-4, "reward_funcs": shifted, "eval_dataset": tiny.prompts(3)}
    publishing = {"save_value_model": True, "push_to_hub": True, "hub_model_id": repo_id}
    plain = tiny.trained(tmp_path / "plain", **settings, **KINDS[kind]())
    if kind == "adapters":  # the hub is asked about an adapter's base
        publishing = {}
    fitted = tiny.trained(tmp_path, final_value_episodes=48, **settings, **publishing, **KINDS[kind]())
    assert tiny.distance(plain.policy_model, fitted.policy_model) == 0
    fit = fitted._storage.facts.critic_fit
    assert fit.target == "score" and fit.error < fit.errors[0][1]
    if publishing:
        files = hub.repos[f"{repo_id}-value-model"].files
        assert b"on 48 episodes" in files["README.md"] and "critic_calibration.svg" in files
        [value] = Critic.from_pretrained(f"{repo_id}-value-model").score("w7 w8", "w9")
        with ppo_mode(fitted.model):
            live = fitted.model.critic.values([TokenSequence.after([7, 8], [9])]).item()
        assert value == pytest.approx(live, abs=1e-4) and value > 0.02


@pytest.mark.parametrize(
    ("checks", "kept"),
    [([0.5, 0.0935, 0.096], 0.096), ([0.5, 0.1, 0.108, 0.116], 0.108), ([0.1, 0.105], 0.1), ([0.5, 0.2, np.inf], 0.2)],
)
def test_later_weights_are_kept_unless_clearly_worse(checks, kept):
    assert CriticFit("score", 64, tuple(enumerate(checks)), constant_error=1.0).error == kept


def test_a_fit_that_only_does_harm_stops_early_and_keeps_the_first_weights(tmp_path):
    trainer = tiny.trainer(tmp_path, save_value_model=True, **tiny.NETWORK)
    before = tiny.weights(trainer)
    fit = trainer.fit_critic(64, learning_rate=1e3, max_epochs=20, held_out_share=0.25)
    assert tiny.distance(before, trainer) == 0 and fit.error == fit.errors[0][1] and len(fit.errors) == 4
    trainer.save_model()
    assert "no better than a constant" in (tmp_path / "_value_model/README.md").read_text()


def test_a_rollout_func_is_measured_at_the_start_and_the_end(tmp_path):
    trainer = tiny.trainer(
        tmp_path, rollout_func=tiny.replay([[20, 7, 8], [9, 21]] * 40), value_model=tiny.classifier()
    )
    report = trainer.evaluate_critic(tiny.prompts(4), prefixes=8, continuations=2, target="score")
    assert list(report.places) == ["start", "end"] and report.end.prefixes == 8
    with pytest.raises(ValueError, match="without tools, an environment or a rollout_func"):
        trainer.fit_critic(target="score", exploration_temperature=1.0)
    prompts = tiny.tokenizer()(list(tiny.prompts(4)["prompt"]))["input_ids"]
    start = np.mean([tiny.plain_values(trainer.value_model, ids)[-1].item() for ids in prompts])
    assert report.start.mean_error == pytest.approx(start - (1 / 3 + 1 / 2) / 2, abs=1e-5)


def test_a_stop_string_across_a_cut_ends_the_branch(tmp_path):
    trainer = tiny.trainer(tmp_path, stop_token="none", stop_strings="w7 w", rollout_func=tiny.replay([[7, 3, 3]]))
    rollouts = trainer._run.rollouts
    request = rollouts.training_request([(0, {"prompt": "w8"})])
    [parent] = rollouts.source.collect(request).episodes
    branches = tiny.sampler(trainer).branch(request, [parent] * 20, 1, [(seed,) for seed in range(20)])
    assert all(each.response[0] == 7 and (len(each.response) == 2) == (each.response[1] >= 6) for each in branches)
    assert len({each.response[1] for each in branches}) > 3


def test_agreement_by_hand():
    outcomes = [[0, 0], [0, 2], [2, 4], [4, 4]]  # means 0 1 3 4, of variance 10/3 and a mean noise of 1/2
    found = measure_agreement([Prefix(x, each, x) for x, each in zip([0.0, 2.0, 2.0, 5.0], outcomes, strict=True)])
    assert found.correlation == pytest.approx(10 / (10 * 12.75) ** 0.5) and found.ceiling == pytest.approx(0.85**0.5)
    assert (found.mean_error, found.mean_absolute_error, found.beats_constant) == (0.25, 0.75, True)
    assert found.calibration == ((0, 0, 1), (2, 1, 1), (2, 3, 1), (5, 4, 1))
    constant = measure_agreement([Prefix(2.0, each[:1], 0) for each in outcomes])
    assert (constant.correlation, constant.ceiling, constant.beats_constant) == (None, None, False)


def outcome_sampler(trainer):
    return CriticFitter(trainer._run, trainer.state).outcome_sampler("score", (4, 0))


def test_branches_find_more_of_a_rare_outcome_and_bias_no_value(tmp_path):
    def rare(completion_ids, **_):
        return [float(ids[0] == GOOD and ids[-1] != 3) for ids in completion_ids]

    def sampled(branches):
        sampler = outcome_sampler(trainer)
        return sampler.examples(trainer.train_dataset, 1500, np.random.default_rng(0), branches=branches)

    def mean_after(examples, response):
        at = len(response)  # every prompt is one token
        seen = [
            each for each in examples if each.sequence.tokens[1 : 1 + at] == response and at in each.sequence.values_at
        ]
        return np.mean([each.targets[0] for each in seen])

    trainer = small_task(tmp_path, reward_funcs=rare)
    plain, branched = sampled(False), sampled(True)
    assert len(plain) == len(branched) == 1500
    assert sum(each.targets[0] for each in branched) > 1.5 * sum(each.targets[0] for each in plain)
    for response in ([], [GOOD]):
        assert mean_after(branched, response) == pytest.approx(mean_after(plain, response), abs=0.04)


def test_exploring_starts_are_hot_and_bias_no_value(tmp_path):
    policy = small_policy()
    with torch.no_grad():
        policy.lm_head.weight *= 4  # so that the temperature matters
        hot = (policy(input_ids=torch.tensor(PROMPTS)).logits[:, -1] / 20).softmax(dim=1).mean(dim=0)
    trainer, states = small_task(tmp_path, model=policy), exact_states(policy)
    sampler = outcome_sampler(trainer)
    examples = sampler.exploring_starts(trainer.train_dataset, 6001, np.random.default_rng(0), 20.0)
    starts = [each.sequence.tokens[1] for each in examples if 0 not in each.sequence.values_at]
    assert len(examples) == 6001 and len(starts) == 5000
    assert np.bincount(starts) / len(starts) == pytest.approx(hot.tolist(), abs=0.02)
    targets = defaultdict(list)
    for each in examples:
        for at, target in zip(each.sequence.values_at, each.targets, strict=True):
            targets[tuple(each.sequence.tokens[: at + 1])].append(target)
    assert {ids for ids in states if len(ids) <= LENGTH} <= targets.keys() <= states.keys()
    assert max(abs(np.mean(seen) - states[ids][1]) for ids, seen in targets.items()) < 0.03


def test_the_exploration_temperature_reaches_the_fit(tmp_path):
    def fit(temperature):
        return small_task(tmp_path).fit_critic(60, target="score", max_epochs=1, exploration_temperature=temperature)

    assert fit(20.0) == fit(20.0) != fit(0.01)


def test_an_exploring_start_goes_past_eos_where_nothing_stops(tmp_path):
    trainer = small_task(tmp_path, stop_token="none")
    request = trainer._run.rollouts.training_request([(0, {"input_ids": [2]})] * 40)
    episodes = tiny.sampler(trainer).explore(request, 1, 20.0).episodes
    assert {len(each.response) for each in episodes} == {LENGTH} and tiny.EOS in [each.response[0] for each in episodes]


def test_layer_decay_slows_each_layer_by_those_above_it(tmp_path):
    def first_step(layer_decay):
        trainer = tiny.trainer(tmp_path, value_model=tiny.classifier(), reward_funcs=shifted)
        before = tiny.weights(trainer.value_model)
        trainer.fit_critic(64, target="score", batch_size=64, max_epochs=1, learning_rate=1e-4, layer_decay=layer_decay)
        return {name: (x - before[name]).abs().max().item() for name, x in tiny.weights(trainer.value_model).items()}

    even, decayed = first_step(1.0), first_step(0.5)
    shares = {
        "model.embed_tokens": 0.25,
        "model.layers.0.mlp.up_proj": 0.5,
        "model.layers.1.mlp.up_proj": 1,
        "score": 1,
    }
    assert {name: decayed[f"{name}.weight"] / even[f"{name}.weight"] for name in shares} == pytest.approx(shares, 0.01)
    with pytest.raises(ValueError, match="layers of its own"):
        tiny.trainer(tmp_path, **KINDS["shared"]()).fit_critic(layer_decay=0.5)


def test_a_prompt_is_held_out_whole():
    examples = [Example(TokenSequence([n % 150, 7], (), [0], 1), [0.0], n) for n in range(3000)]
    training, held_out = split(examples, 0.1, np.random.default_rng(0))
    assert len(held_out) == 300 and {each.sequence.prompt_key for each in training}.isdisjoint(
        each.sequence.prompt_key for each in held_out
    )


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda trainer: trainer.fit_critic(3), "episodes must be"),
        (lambda trainer: trainer.fit_critic(target="reward"), "target must be"),
        (lambda trainer: trainer.fit_critic(held_out_share=1), "held_out_share"),
        (lambda trainer: trainer.fit_critic(dataset=[]), "the dataset gave 0"),
        (lambda trainer: trainer.fit_critic(exploration_temperature=0), "must be above 0"),
        (lambda trainer: trainer.fit_critic(exploration_temperature=1.0), "needs target='score'"),
        (lambda trainer: trainer.fit_critic(layer_decay=1.5), "at most 1"),
        (lambda trainer: trainer.evaluate_critic(), "Pass an eval_dataset"),
        (lambda trainer: trainer.evaluate_critic([]), "has no rows"),
        (lambda trainer: trainer.evaluate_critic(tiny.prompts(), continuations=1), "continuations must be"),
        (lambda trainer: tiny.trained("x", final_value_episodes=8, train_dataset=None), "needs a train_dataset"),
        (lambda trainer: tiny.settings("x", num_value_epochs=1), "at least num_ppo_epochs"),
    ],
)
def test_refusals(act, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        act(tiny.trainer(tmp_path))


def test_extra_value_epochs_are_the_critics_alone(tmp_path):
    def run(**epochs):
        return tiny.trained(tmp_path, value_model=tiny.classifier(), max_steps=1, **tiny.SGD, **epochs)

    both, two, five = run(num_value_epochs=5), run(), run(num_ppo_epochs=5)
    assert tiny.distance(both.policy_model, two.policy_model) == 0
    assert tiny.distance(both.value_model, five.value_model) < 1e-6 < tiny.distance(both.value_model, two.value_model)


def test_a_critic_for_any_policy_is_a_repo_of_its_own(tmp_path, hub, repo_id):
    tiny.policy().push_to_hub(repo_id, private=True)
    tiny.tokenizer().push_to_hub(repo_id)
    publishing = {"push_to_hub": True, "hub_model_id": f"{repo_id}-critic"}
    settings = {"reward_funcs": tiny.high_tokens, "response_length": 1, "episodes": 400, "disable_tqdm": True}
    settings |= {"local_rollout_forward_batch_size": 400, "per_device_train_batch_size": 16}
    critic = Critic.fit(repo_id, tiny.prompts(40), tmp_path, **settings, **publishing)
    assert critic.report.end.correlation > 0.8 and critic.report.start.prefixes == 4
    assert [each.response for each in critic.rank("w7", ["w8", "w21"])] == ["w21", "w8"]
    repo = hub.repos[f"{repo_id}-critic"]
    assert repo.private and f"(https://huggingface.co/{repo_id})" in repo.files["README.md"].decode()
    assert tiny.distance(AutoModelForSequenceClassification.from_pretrained(f"{repo_id}-critic"), critic.model) == 0
    with pytest.raises(ValueError, match="would replace another model"):
        Critic.fit(repo_id, tiny.prompts(40), tmp_path, **settings, push_to_hub=True, hub_model_id=repo_id)


def test_scored_responses_need_no_reward_and_leave_a_half_precision_policy_alone(tmp_path):
    chats = [[{"role": "user", "content": tiny.text(ids)}] for ids in tiny.ragged(60, shortest=3, longest=3)]
    rows = [{"prompt": chat, "Response": text, "reward": x} for chat in chats for text, x in (("w8", -1), ("w9", 1.0))]
    policy = tiny.policy().bfloat16()
    settings = {"processing_class": tiny.tokenizer(), "disable_tqdm": True}
    critic = Critic.fit(policy, rows, tmp_path, max_epochs=10, **settings)
    assert all(weight.requires_grad and weight.dtype == torch.bfloat16 for weight in policy.parameters())
    assert [each.value for each in critic.rank(chats[0], ["w8", "w9"])] == pytest.approx([1, -1], abs=0.15)
    assert critic.report.start.prefixes == 6 and critic.report.end.correlation > 0.95
    policy.save_pretrained(tmp_path / "policy")
    for error, message, changes in (
        (ValueError, "holds a model that is no critic", {"output_dir": tmp_path / "policy"}),
        (ValueError, "nothing is sampled", {"temperature": 1.0}),
        (ValueError, "exploration_temperature needs a reward", {"exploration_temperature": 1.0}),
        (ValueError, "only with push_to_hub", {"hub_model_id": "a/b"}),
        (ValueError, "one column called completion or response", {"dataset": tiny.prompts(40)}),
        (TypeError, "no use for kl_coef", {"kl_coef": 0.1}),
    ):
        with pytest.raises(error, match=message):
            Critic.fit(**{"model": policy, "dataset": rows, "output_dir": tmp_path, **settings, **changes})


def test_a_fit_for_any_policy_builds_no_trainer(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.Trainer, "__init__", None)
    assert tiny.fit(tiny.store(tiny.policy(), tmp_path / "policy"), tmp_path / "critic").score("w7")


def test_the_stop_token_0_is_a_stop_token_and_an_unknown_eval_set_is_refused(tmp_path):
    critic = tiny.fit(tiny.store(tiny.policy(), tmp_path / "policy"), tmp_path / "critic", stop_token_id=0)
    assert critic.model.config.response_end["text_ids"] == [0]
    with pytest.raises(ValueError, match="no eval set 'typo'"):
        tiny.trainer(tmp_path, eval_dataset=tiny.prompts()).evaluate_critic("typo")


def test_each_fit_of_a_critic_samples_new_episodes(tmp_path):
    seen = []

    def reward(prompts, completion_ids):
        seen[-1] |= {(prompt, *ids) for prompt, ids in zip(prompts, completion_ids, strict=True)}
        return tiny.high_tokens(completion_ids)

    sampling = {"reward_funcs": reward, "response_length": 6, "temperature": 3.0, "stop_token": "none"}
    policy, trainer = tiny.store(tiny.policy(), tmp_path / "policy"), tiny.trainer(tmp_path, **sampling)
    for fit in (
        lambda: trainer.fit_critic(8, target="score"),
        lambda: trainer.fit_critic(8, target="score"),
        lambda: tiny.fit(policy, tmp_path / "first", **sampling),
        lambda: tiny.fit(policy, tmp_path / "second", value_model=tmp_path / "first", **sampling),
    ):
        seen.append(set())
        fit()
    assert all(seen) and not seen[0] & seen[1] and not seen[2] & seen[3]
