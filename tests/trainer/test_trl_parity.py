"""TRL 1.12 as the oracle."""

import dataclasses
import inspect

import pytest
import torch

from hf_ppo_ext import AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead, PPOConfig, PPOTrainer
from tests.support import architectures, processes, tiny, trl_habits, trl_oracle

UNAFFECTED_BY_PADDING = (
    *("objective/kl", "objective/entropy", "objective/scores", "objective/non_score_reward", "objective/rlhf_reward"),
    *("loss/policy_avg", "loss/value_avg", "policy/clipfrac_avg", "lr", "episode"),
)


@pytest.fixture(scope="module")
def oracle(trl_1_12, tmp_path_factory):
    folder = tmp_path_factory.mktemp("oracle")
    processes.python("-m", "tests.support.trl_oracle", folder, env=processes.environment(trl_1_12))
    return torch.load(folder / "record.pt", weights_only=False) | {"folder": folder}


def replaying(run, tmp_path, case, parts):
    def replay(prompts, trainer):
        rollout = run["rollouts"][trainer.state.global_step]
        return {"prompt_ids": rollout["queries"], "completion_ids": rollout["responses"], "logprobs": None}

    return PPOTrainer(PPOConfig(str(tmp_path), **trl_oracle.SETTINGS | case), **parts, rollout_func=replay)


@pytest.mark.parametrize("case", trl_oracle.CASES, ids=lambda case: "-".join(map(str, case.values())))
def test_same_episodes_give_trls_weights_and_metrics(oracle, case, tmp_path):
    run = oracle["runs"][trl_oracle.CASES.index(case)]
    trainer = replaying(run, tmp_path, case, trl_oracle.parts())
    start = tiny.weights(trainer)
    trainer.train()

    lengths = {len(response) for rollout in run["rollouts"] for response in rollout["responses"]}
    assert (len(lengths) > 1) == (case["stop_token"] is not None)
    assert tiny.distance(start, run["weights"]) > 1e-2
    assert tiny.distance(trainer, run["weights"]) < 2e-5
    ours = [line for line in trainer.state.log_history if "loss" in line]
    for our_line, their_line in zip(ours, run["logs"], strict=True):
        assert their_line.keys() <= our_line.keys()
        names = UNAFFECTED_BY_PADDING
        if case["stop_token"] is None:
            names += ("policy/approxkl_avg", "policy/entropy_avg", "val/ratio", "val/ratio_var", "val/num_eos_tokens")
        for name in names:
            assert our_line[name] == pytest.approx(their_line[name], rel=1e-3, abs=1e-4), name


ONE_UPDATE = {"stop_token": "eos", "total_episodes": 8}


@pytest.mark.filterwarnings("error:The reward model")
def test_left_padding_gives_a_reward_module_trls_very_batch(oracle, tmp_path):
    run, parts = oracle["habits"]["sliced"], trl_habits.with_slicing_reward(trl_oracle.parts())
    trainer = replaying(run, tmp_path, ONE_UPDATE | {"reward_padding_side": "left"}, parts)
    trainer.train()
    torch.testing.assert_close(parts["reward_model"].batches, run["batches"])
    assert tiny.distance(trainer, run["weights"]) < 2e-5


def test_a_frozen_critic_leaves_the_policy_to_train_as_in_trl(oracle, tmp_path):
    run, parts = oracle["habits"]["frozen"], trl_habits.with_frozen_critic(trl_oracle.parts())
    with pytest.warns(UserWarning, match="only the policy is trained"):
        trainer = replaying(run, tmp_path, ONE_UPDATE, parts)
    start = tiny.weights(trainer)
    trainer.train()
    assert tiny.distance(trainer, run["weights"]) < 2e-5 < 1e-3 < tiny.distance(trainer, start)
    with pytest.raises(ValueError, match="value_warmup_steps has nothing to act on"):
        replaying(run, tmp_path, {"value_warmup_steps": 1}, parts)


def test_trls_own_train_runs_on_a_subclass_of_ours_as_on_trl(oracle):
    for theirs, ours in oracle["habits"]["own_train"]:
        assert tiny.distance(theirs, ours) < 1e-6
    assert (oracle["folder"] / "Ours/checkpoint-2/optimizer.pt").exists()


def test_constructor_takes_trls_parameters_in_order(oracle):
    parameters = inspect.signature(PPOTrainer).parameters.values()
    assert [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD] == oracle["parameters"]


def test_config_has_trls_fields_and_defaults(oracle):
    ours = {field.name: field.default for field in dataclasses.fields(PPOConfig)}
    differing = {name for name, default in oracle["defaults"].items() if ours[name] != default}
    assert differing == {"logging_steps", "max_grad_norm", "gradient_checkpointing"}  # TRL ignored these


@pytest.mark.parametrize("kind", ["full", "sharded", "lora"])
def test_trls_value_head_folders_load(oracle, kind):
    model = AutoModelForCausalLMWithValueHead.from_pretrained(oracle["folder"] / kind).eval()
    logits, loss, values = model(torch.tensor([[7, 8, 9]]))
    torch.testing.assert_close((logits, values), oracle["value_heads"][kind])
    assert loss is None


def test_trls_seq2seq_value_head_folder_loads(oracle):
    model = AutoModelForSeq2SeqLMWithValueHead.from_pretrained(oracle["folder"] / "t5").eval()
    logits, _, values = model(**architectures.inputs_of(model, [7, 8], [9]))
    torch.testing.assert_close((logits, values), oracle["value_heads"]["t5"])
