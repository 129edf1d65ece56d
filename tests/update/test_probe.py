"""The default critic: what its values mean, what it costs, and when a run gets a second network."""

import json
import logging
import random
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from hf_ppo_ext import Critic, PolicyAndValueWrapper, PPOTrainer
from hf_ppo_ext.update.head_solver import MAX_ROWS
from tests.support import gyms, tiny, tools

STILL = {"learning_rate": 1e-12, "kl_coef": 0.0, "num_ppo_epochs": 1, "max_steps": 1000}  # the policy stays as it is


def watched(trainer):
    """Record each update's rollout, the values that its advantages came from, and those advantages."""
    trainer.seen = []

    def compute_advantages(rollout, rewards, old):
        advantages, returns = PPOTrainer.compute_advantages(trainer, rollout, rewards, old)
        trainer.seen.append((rollout, old.values, advantages))
        return advantages, returns

    trainer.compute_advantages = compute_advantages
    return trainer


def stepping(folder, **settings):
    return watched(tiny.trainer(folder, **STILL | {"per_device_train_batch_size": 64} | settings))


def episodes(count, seed, length=4, prompts=8):
    draws = random.Random(seed)
    queries = [[6 + draws.randrange(prompts)] for _ in range(count)]
    return queries, [[draws.randrange(6, 32) for _ in range(length)] for _ in range(count)], draws


def has_network(trainer):
    return hasattr(trainer.value_model, "score")


@pytest.mark.parametrize("kind", [{}, tiny.NETWORK], ids=["probe", "network"])
def test_an_episodes_own_return_hardly_changes_its_values(kind, tmp_path):
    queries, responses, draws = episodes(32, 0)
    scores, values = [query[0] + draws.gauss(0, 1) for query in queries], []
    for change in (0, 3):
        trainer = stepping(tmp_path, **kind)
        trainer.step(queries, responses, [scores[0] + change, *scores[1:]])
        values.append(trainer.seen[0][1])
    same_prompt = [row for row in range(1, 32) if queries[row] == queries[0]]
    assert (values[1] - values[0])[0].abs().max() < 0.05 < 0.3 < (values[1] - values[0])[same_prompt].max()


def test_a_constant_for_each_prompt_is_removed_within_a_few_updates(tmp_path):
    trainer, biases = stepping(tmp_path), {6 + n: 5 * random.Random(n).gauss(0, 1) for n in range(16)}
    for update in range(4):
        queries, responses, draws = episodes(32, update, prompts=16)
        trainer.step(queries, responses, [biases[query[0]] + draws.gauss(0, 1) for query in queries])
    _, values, _ = trainer.seen[-1]
    left = values[:, :4] - torch.tensor([biases[query[0]] for query in queries])[:, None]
    assert left.square().mean().sqrt() < 0.2 * torch.tensor([*biases.values()]).std()


def test_the_token_that_earned_the_reward_gets_credit_in_a_response_of_200(tmp_path):
    trainer = stepping(tmp_path, model=tiny.policy(max_position_embeddings=256), response_length=200)
    queries, responses, _ = episodes(16, 0, length=200)
    scores = torch.tensor([float(response[0] % 2) for response in responses])
    trainer.step(queries, responses, scores)
    first = trainer.seen[0][2][:, 0]
    assert first[scores == 1].mean() - first[scores == 0].mean() > 1.5  # with λ = 0.95, 0.95²⁰⁰ = 0.00004 would arrive


@pytest.mark.filterwarnings("ignore:The policy has hardly moved")
def test_the_skill_stays_near_0_on_noise_with_a_moving_mean(tmp_path):
    trainer, skills = stepping(tmp_path), []
    for update in range(12):
        queries, responses, draws = episodes(32, update)
        mean = -100 if update == 0 else 5 * update
        skills.append(trainer.step(queries, responses, [draws.gauss(mean, 1) for _ in queries])["val/skill"])
    assert -0.15 < fmean(skills) < 0.05 and min(skills) > -0.4


@pytest.mark.filterwarnings("ignore:The policy has hardly moved")
def test_a_rollout_of_nearly_equal_returns_is_quieter_than_a_success(tmp_path):
    trainer, (queries, responses, draws) = stepping(tmp_path), episodes(16, 0)
    trainer.step(queries, responses, [1.0] + [0.0] * 15)
    for _ in range(8):
        trainer.step(*episodes(16, draws.random())[:2], [draws.gauss(0, 1e-3) for _ in queries])
    loud, quiet = (trainer.seen[update][2][:, :4].square().mean().sqrt() for update in (0, -1))
    assert loud == pytest.approx(1) and quiet < 0.1


@pytest.mark.filterwarnings("ignore:The policy has hardly moved")
def test_one_huge_reward_does_not_silence_later_rollouts(tmp_path):
    trainer = stepping(tmp_path)
    for update in range(30):
        queries, responses, draws = episodes(16, update, length=1)
        trainer.step(queries, responses, [draws.gauss(0, 1) + 1e4 * (update == 20 and not row) for row in range(16)])
    assert trainer.seen[-1][2][:, 0].square().mean().sqrt() > 0.3


def test_rollouts_of_one_token_in_one_episode_teach_the_policy(tmp_path):
    settings = {"per_device_train_batch_size": 1, "response_length": 1, "num_ppo_epochs": 1, "kl_coef": 0.0}
    trainer = tiny.trained(tmp_path, train_dataset=[{"prompt": "w7"}], max_steps=40, temperature=1.0, **settings)
    before, after = (
        model(input_ids=torch.tensor([[7]])).logits[0, -1].softmax(0)[20:].sum()
        for model in (tiny.policy(), trainer.policy_model)
    )
    assert before < 0.6 < 0.9 < after


def test_the_solver_holds_a_bounded_sample(tmp_path):
    trainer = stepping(tmp_path, per_device_train_batch_size=1500, local_rollout_forward_batch_size=1500)
    for update in range(3):
        queries, responses, _ = episodes(1500, update, length=1)
        metrics = trainer.step(queries, responses, [float(query[0]) for query in queries])
    assert len(trainer._run.solver.tensors()["states"]) == MAX_ROWS and metrics["val/skill"] > 0.95


def own_loop(prompts, trainer):
    ids = trainer.processing_class(prompts)["input_ids"]
    responses = [each.tolist() for each in trainer.generate(ids)]
    masks = [[int(place != 1) for place in range(len(each))] for each in responses]
    return {"prompt_ids": ids, "completion_ids": responses, "logprobs": None, "env_mask": masks}


SOURCES = {
    "plain": lambda folder: tiny.trainer(folder, stop_token=None, stop_token_id=[*range(24, 32)], kl_coef=0.0),
    "groups": lambda folder: tiny.trainer(folder, "gpt2", num_generations=2, peft_config=tiny.lora(), kl_coef=0.0),
    "gym": lambda folder: gyms.trainer(folder, kl_coef=0.0),
    "tools": lambda folder: tools.trainer(folder, temperature=3.0, max_steps=2, kl_coef=0.0),
    "generate": lambda folder: tiny.trainer(folder, rollout_func=own_loop, kl_coef=0.0),
    "outside": lambda folder: tiny.trainer(folder, rollout_func=tiny.replay(tiny.ragged(4, longest=6)), kl_coef=0.0),
    "stale": lambda folder: tiny.trainer(folder, max_staleness=1, kl_coef=0.0),
    "unlisted": lambda folder: tiny.trainer(folder, "opt", kl_coef=0.0),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.filterwarnings("ignore:Responses run on past an EOS token")
def test_its_states_are_those_of_a_plain_pass_and_cost_no_pass_of_their_own(source, tmp_path):
    trainer, passes, checked = SOURCES[source](tmp_path), [], []
    evaluate, backbone = trainer._run.evaluator.evaluate, trainer.model.critic.backbone

    def checked_evaluate(rollout, *arguments, **keywords):
        with backbone.register_forward_hook(lambda *_: passes.append(trainer.state.global_step)):
            old = evaluate(rollout, *arguments, **keywords)
        for sequence, states, values, mask in zip(
            rollout.sequences, old.states, old.values, rollout.value_mask, strict=True
        ):
            expected = backbone(input_ids=torch.tensor([sequence.tokens])).last_hidden_state[0, sequence.values_at]
            torch.testing.assert_close(states, expected, atol=1e-4, rtol=0)
            torch.testing.assert_close(values[mask], trainer.value_model(expected)[:, 0], atol=1e-3, rtol=0)
            checked.append(len(states))
        return old

    trainer._run.evaluator.evaluate = checked_evaluate
    trainer.train()
    # The one pass is that for the old log-probabilities, or for a family whose `generate` gives no states.
    assert len(checked) == 8 and passes.count(1) == (source in ("outside", "stale", "unlisted"))


def test_no_gradient_of_the_probe_reaches_the_policy(tmp_path):
    def without_advantages(rollout, rewards, old):
        return rollout.zeros(), rewards

    trainer = tiny.trainer(tmp_path)
    trainer.compute_advantages = without_advantages
    trainer.train()
    assert tiny.distance(trainer.policy_model, tiny.policy()) == 0 and trainer.value_model.summary.weight.any()


@pytest.mark.parametrize(
    ("settings", "reason", "lam"),
    [
        ({}, "a probe on the policy's hidden states", 1),
        ({"lam": 0.95, "lam_value": 1.0}, "a probe", 0.95),
        (
            {"value_learning_rate": 0.01},
            "a second network, copied from the policy, since value_learning_rate is set",
            1,
        ),
        ({"value_peft_config": tiny.lora()}, "since value_peft_config is given", 1),
        ({"value_warmup_steps": 1}, "since value_warmup_steps is set", 1),
        ({"train_dataset": [{"prompt": "w7", "critic_context": "w8"}]}, "since the rows have a critic_context", 1),
        ({"value_model": tiny.classifier()}, "the given value_model", 0.95),
        ({"reward_model": tiny.classifier()}, "a copy of the reward model", 0.95),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_line_says_which_critic_a_run_has(settings, reason, lam, tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        trainer = tiny.trained(tmp_path, **settings)
    [line] = [each for each in caplog.messages if each.startswith("The critic is")]
    assert reason in line and has_network(trainer) == ("probe" not in reason) and trainer.args.lam == lam


def test_a_config_that_is_used_again_does_not_keep_the_probes_lambda(tmp_path):
    config, parts = tiny.settings(tmp_path), {"processing_class": tiny.tokenizer(), "model": tiny.policy()}
    assert [PPOTrainer(config, **parts, value_model=each).args.lam for each in (None, tiny.classifier())] == [1, 0.95]


def test_a_late_need_for_a_network_is_met_until_the_optimizer_exists(tmp_path):
    trainer = tiny.trainer(tmp_path)
    trainer.args.value_warmup_steps = 1
    trainer.train()
    assert tiny.distance(trainer, tiny.trained(tmp_path, value_warmup_steps=1)) == 0
    trainer = tiny.trained(tmp_path)
    trainer.args.vf_coef = 0.5
    with pytest.raises(ValueError, match="has to be a second network, since vf_coef is set"):
        trainer.train()


def test_a_context_that_turns_up_in_a_rollout_reaches_the_probe(tmp_path):
    contexts = ["w8", "w9"] * 8
    rollout = tiny.replay([[10, 11]] * 16, critic_context=contexts)
    settings = {"rollout_func": rollout, "train_dataset": [{"prompt": "w7"}], "per_device_train_batch_size": 16}
    trainer = tiny.trained(tmp_path, reward_funcs=lambda prompts: [0.0, 1.0] * 8, save_value_model=True, **settings)
    trainer.save_model()
    assert min(tiny.column(trainer, "val/skill")) > 0.9
    assert Critic.from_pretrained(tmp_path).score(["w7"] * 2, context=contexts[:2]) == pytest.approx([0, 1], abs=0.2)


def test_a_lora_runs_checkpoint_holds_no_backbone_and_still_gives_its_critic(tmp_path):
    base = tiny.store(tiny.policy(), tmp_path / "base")
    trainer = tiny.trained(tmp_path, model=base, peft_config=tiny.lora(), save_value_model=True, save_steps=2)
    trainer.save_model()
    folder, ids = tmp_path / "checkpoint-2", torch.tensor([[7, 8]])
    assert sum(path.stat().st_size for path in (folder / "_value_model").glob("*.safetensors")) < 1000
    export = AutoModelForSequenceClassification.from_pretrained(tmp_path / "_value_model")
    expected = pytest.approx(trainer.model(input_ids=ids)[1][0, -1].item(), abs=1e-4)
    assert export(ids).logits.item() + export.config.value_offset == expected
    assert Critic.from_pretrained(folder).score("w7 w8")[0] == expected
    assert PolicyAndValueWrapper.from_pretrained(folder)(input_ids=ids)[1][0, -1].item() == expected


def test_a_fit_after_training_publishes_a_whole_network_and_leaves_the_run_alone(tmp_path):
    def run(folder, fits):
        trainer = tiny.trainer(folder, max_steps=3, save_steps=1)
        fit = tiny.on_step_end(lambda state: state.global_step == 2 and trainer.fit_critic(16))
        trainer.callback_handler.callbacks += [fit] if fits else []
        trainer.train()
        return trainer

    plain, fitted = run(tmp_path / "plain", False), run(tmp_path / "fitted", True)
    resumed = tiny.trainer(tmp_path / "resumed", max_steps=3)
    resumed.train(tmp_path / "fitted/checkpoint-2")
    assert tiny.distance(plain, fitted) == 0 == tiny.distance(plain, resumed)
    fitted.fit_critic(64, learning_rate=1e-3)
    fitted.save_model()
    export = Critic.from_pretrained(tmp_path / "fitted").model
    assert tiny.distance(export.model, fitted.policy_model.model) > 0 == tiny.distance(export, fitted.value_model)


def test_a_restarted_script_does_not_repeat_its_pretraining(tmp_path):
    def script(folder, stop_at=None):
        trainer = tiny.trainer(folder, max_steps=3, save_steps=1, resume_from_checkpoint="auto")
        trainer.add_callback(tiny.on_step_end(lambda state: state.global_step == stop_at and 1 / 0))
        fit = trainer.fit_critic(16)
        trainer.train()
        return trainer, fit

    whole, fit = script(tmp_path / "whole")
    with pytest.raises(ZeroDivisionError):
        script(tmp_path / "restarted", stop_at=2)
    restarted, again = script(tmp_path / "restarted")
    assert has_network(whole) and fit.target == "returns" and again == fit and tiny.distance(whole, restarted) == 0


@pytest.mark.parametrize("critic", [{"value_peft_config": tiny.lora(r=2)}, {"value_learning_rate": 0.003}], ids=str)
def test_a_checkpoint_with_a_second_network_resumes_with_it(critic, tmp_path):
    """Earlier releases gave such a critic to scripts that now get the probe."""
    whole = tiny.trained(tmp_path, max_steps=3, save_steps=2, **critic)
    resumed = tiny.trainer(tmp_path / "resumed", max_steps=3)
    resumed.train(tmp_path / "checkpoint-2")
    assert tiny.distance(whole, resumed) == 0


def test_returns_outside_value_bounds_are_reported(tmp_path):
    with pytest.warns(UserWarning, match=r"Returns reach from 0 to 3, which is outside value_bounds=\[0.0, 1.0\]"):
        stepping(tmp_path, value_bounds=[0.0, 1.0]).step([[7], [8]], [[9], [9]], [0.0, 3.0])


class SayW20:
    """Two turns, each of which earns 1 if it begins with w20."""

    def reset(self, seed, options):
        self.left = 2
        return "w6", {}

    def step(self, action):
        self.left -= 1
        return "w7", float(action.startswith("w20")), not self.left, False, {}


def test_a_gyms_critic_is_read_where_it_was_trained(tmp_path):
    trainer = gyms.trainer(tmp_path, gym_factory=SayW20, max_turn_length=3, save_value_model=True)
    trainer.train()
    trainer.save_model()
    critic, chat = Critic.from_pretrained(tmp_path), [{"role": "user", "content": "w6"}]
    before_the_stop = critic.score([chat] * 2, ["w20", "w21 w22"])
    ranked = sorted(critic.rank(chat, ["w20", "w21 w22 w23"]), key=lambda each: each.position)
    assert [each.value for each in ranked] == pytest.approx(before_the_stop, abs=1e-5)
    assert critic.score([chat], ["w20"], finished=True) == pytest.approx(before_the_stop[:1], abs=1e-5)
    turns = critic.generate(trainer.policy_model, [chat] * 8, seed=0, temperature=3.0)
    assert max(len(each.split()) for each in turns) == 3
    trainer.fit_critic(16)
    trainer.save_model()
    critic = Critic.from_pretrained(tmp_path)
    assert critic.rank(chat, ["w20"])[0].value == pytest.approx(critic.score([chat], ["w20 <eos>"])[0], abs=1e-5)
    assert json.loads((tmp_path / "_value_model/config.json").read_text())["response_end"]["is_turn"]


def test_a_critic_that_never_saw_a_whole_response_refuses_to_rank(tmp_path):
    tiny.trained(tmp_path, response_length=1, save_value_model=True).save_model()
    with pytest.raises(ValueError, match="cannot tell them apart"):
        Critic.from_pretrained(tmp_path).rank("w7", ["w8", "w9"])


@pytest.mark.parametrize(("shifts", "offset"), [([0, 0], 0), ([-10, 0], 0), ([0, 50], 50)])
def test_only_returns_that_are_far_from_0_need_an_offset_beside_the_stock_classifier(shifts, offset, tmp_path):
    def shifted(completion_ids, trainer_state):
        return [shifts[min(1, trainer_state.global_step)] + score for score in tiny.high_tokens(completion_ids)]

    trainer = tiny.trained(
        tmp_path, reward_funcs=shifted, per_device_train_batch_size=16, kl_coef=0.0, save_value_model=True
    )
    trainer.save_model()
    stored = Critic.from_pretrained(tmp_path).model.config.value_offset
    assert stored == (pytest.approx(offset, abs=1) if offset else 0)
    assert trainer.evaluate(tiny.prompts())["eval_value_mean_value"] == pytest.approx(shifts[-1] + 0.4, abs=0.25)


def test_the_probe_alone_is_refused_as_a_critic_with_the_way_to_a_whole_one(tmp_path):
    probe = tiny.trainer(tmp_path).value_model
    for use in (lambda: Critic(probe, tiny.tokenizer()), lambda: tiny.trainer(tmp_path, value_model=probe)):
        with pytest.raises(ValueError, match=r"only a head.*save_value_model=True"):
            use()
