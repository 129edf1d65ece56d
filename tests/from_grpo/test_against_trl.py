"""The same small scripts under trl's `GRPOTrainer` and under ours."""

import re
from types import SimpleNamespace

import pandas
import pytest
import torch
import trl
from datasets import Dataset
from transformers import Trainer, TrainerCallback

from hf_ppo_ext import from_grpo
from hf_ppo_ext.update.minibatches import MinibatchGradients
from tests.support import tiny, tools
from tests.support.processes import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:You are using `rollout_func`", "ignore:Every reward source with a")

PAGE = (ROOT / "docs/from-grpo.md").read_text("utf-8")
LENGTH, GROUP = 9, 2
SMALL = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "disable_tqdm": True, "logging_steps": 1}
SMALL |= {"max_completion_length": LENGTH, "num_generations": GROUP, "per_device_train_batch_size": 4}
SMALL |= {"save_strategy": "no", "optim": "sgd", "learning_rate": 0.05}
EVENTS = "train_begin epoch_begin step_begin substep_end optimizer_step step_end log evaluate save epoch_end train_end"


class GroupAdvantages(from_grpo.GRPOTrainer):
    """Our trainer with GRPO's advantages."""

    def compute_advantages(self, rollout, rewards, old):
        totals = torch.where(rollout.scored, rewards.sum(dim=1, keepdim=True), torch.nan).view(-1, GROUP)
        advantages = totals - totals.nanmean(dim=1, keepdim=True)
        if self.scale_rewards != "none":
            advantages = advantages / (totals.std(dim=1, keepdim=True) + 1e-4)
        return advantages.nan_to_num().view(-1, 1) * rollout.policy_mask, rollout.zeros()


OURS = SimpleNamespace(GRPOConfig=from_grpo.GRPOConfig, GRPOTrainer=GroupAdvantages)


def fixed_episodes(prompts, trainer):
    """Responses that depend only on the step and the row. No two have one length, and the second is cut off."""
    lengths = [3, LENGTH, 5, 2, 8, 4, 7, 6]
    words = tiny.ragged(len(prompts), trainer.state.global_step, LENGTH, LENGTH)
    responses = [ids if n == LENGTH else [*ids[: n - 1], tiny.EOS] for ids, n in zip(words, lengths, strict=False)]
    return {"prompt_ids": trainer.processing_class(prompts)["input_ids"], "completion_ids": responses, "logprobs": None}


def sometimes_none(completion_ids, **kwargs):
    return [None if len(ids) == 5 else sum(ids) / 100 for ids in completion_ids]


def run(library, folder, parts=None, **settings):
    """Run a script, and return its trainer, and what its reward function and its callback saw."""
    seen = SimpleNamespace(rewards=[], events=[], folder=folder)

    def watched(prompts, completion_ids, trainer_state, log_extra, **kwargs):
        seen.rewards.append((trainer_state.global_step, trainer_state.max_steps, prompts))
        log_extra("first", [ids[0] for ids in completion_ids])
        return sometimes_none(completion_ids)

    def watch(event):
        return lambda self, args, state, control, **kwargs: seen.events.append((event, state.global_step, state.epoch))

    callback = type("Watch", (TrainerCallback,), {f"on_{event}": watch(event) for event in EVENTS.split()})
    defaults = {"reward_funcs": [watched], "train_dataset": tiny.prompts(9), "rollout_func": fixed_episodes}
    seen.trainer = library.GRPOTrainer(
        tiny.store(tiny.policy(), folder.parent / "base"),
        args=library.GRPOConfig(str(folder), **SMALL | settings),
        callbacks=[callback],
        **defaults | (parts or {}),
    )
    seen.trainer.train()
    return seen


def run_both(folder, *arguments, **settings):
    return run(trl, folder / "trl", *arguments, **settings), run(OURS, folder / "ours", *arguments, **settings)


def assert_same_logs(theirs, ours, absent=()):
    """Each of trl's log lines is also ours, with the same numbers apart from timings."""
    for their_line, our_line in zip(theirs.trainer.state.log_history, ours.trainer.state.log_history, strict=True):
        assert their_line.keys() - our_line.keys() <= set(absent)
        numbers = {
            key: x for key, x in their_line.items() if not re.search("time|second|flos", key) and key in our_line
        }
        assert {key: our_line[key] for key in numbers} == pytest.approx(numbers, abs=1e-4)


def documented(heading):
    """The names in code font on the line of docs/from-grpo.md that starts with `heading`."""
    return set(re.findall(r"`([^`]+)`", re.search(rf"^\| {heading} \|.*", PAGE, re.MULTILINE)[0]))


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


@pytest.fixture
def unshuffled_minibatches(monkeypatch):
    """Each library draws its minibatches from random numbers of its own, so take them in order in both."""

    def in_order(self, epochs, key):
        return torch.arange(len(self.rollout)).tensor_split(self.args.num_mini_batches) * epochs

    monkeypatch.setattr("trl.trainer.grpo_trainer.shuffle_sequence_dict", lambda batch: batch)
    monkeypatch.setattr(MinibatchGradients, "minibatches", in_order)


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": "dapo"},
        {"loss_type": "cispo", "epsilon_high": 1.05},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.01},
        *slow(
            *({"loss_type": name} for name in ("grpo", "bnpo", "dr_grpo", "cispo")),
            {"loss_type": "cispo", "importance_sampling_level": "sequence", "epsilon_high": 1.01},
            {"importance_sampling_level": "sequence", "epsilon": 0.01},
            {"loss_type": "dr_grpo", "scale_rewards": False},
            {"use_bias_correction_kl": False},
            {"beta": 0.0, "num_iterations": 1},
            {"epsilon_high": 0.1, "delta": 1.15, "temperature": 0.7},
            {"loss_type": "grpo", "entropy_coef": 0.1},
            {"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-4, "weight_decay": 0.1},
            {"max_grad_norm": 0.5},
            *({"loss_type": name, "mask_truncated_completions": True} for name in ("dapo", "grpo", "bnpo", "dr_grpo")),
            *({"loss_type": name, "gradient_accumulation_steps": 1} for name in ("dapo", "grpo", "bnpo", "dr_grpo")),
        ),
    ],
    ids=str,
)
def test_with_grpos_advantages_three_updates_give_trls_weights_and_logs(settings, tmp_path, unshuffled_minibatches):
    shared = {"beta": 0.5, "num_iterations": 2, "steps_per_generation": 2, "gradient_accumulation_steps": 2}
    shared |= {"epsilon": 0.05, "max_grad_norm": 100.0, "warmup_steps": 1} | settings
    steps = 3 * shared["num_iterations"] * 2 // shared["gradient_accumulation_steps"]
    theirs, ours = run_both(tmp_path, **shared, max_steps=steps)
    assert len(ours.rewards) == 3
    assert tiny.distance(theirs.trainer.model, ours.trainer.policy_model) < 1e-5
    assert tiny.distance(theirs.trainer.model, tiny.policy()) > 1e-3
    assert_same_logs(theirs, ours)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_iterations": 2, "num_train_epochs": 1.3, "warmup_steps": 3, "logging_steps": 3},
        {"num_iterations": 3, "max_steps": 5, "gradient_accumulation_steps": 2, "shuffle_dataset": False},
        *slow(
            {"generation_batch_size": 8, "num_train_epochs": 2, "lr_scheduler_type": "cosine", "seed": 7},
            {"num_iterations": 2, "num_train_epochs": 2, "logging_strategy": "epoch", "warmup_steps": 0.2},
        ),
    ],
    ids=str,
)
def test_a_script_sees_trls_steps_rates_prompts_and_events(settings, tmp_path, unshuffled_minibatches):
    theirs, ours = run_both(tmp_path, **settings)
    assert ours.rewards == theirs.rewards
    assert ours.events == theirs.events
    assert_same_logs(theirs, ours)


@pytest.mark.parametrize("shuffles", [True, *slow(False)])
def test_a_stream_comes_in_trls_order(shuffles, tmp_path):
    stream = {"train_dataset": tiny.prompts(12).to_iterable_dataset()}
    theirs, ours = run_both(tmp_path, stream, max_steps=4, num_iterations=2, shuffle_dataset=shuffles)
    assert ours.rewards == theirs.rewards
    assert (ours.rewards[0][2][::GROUP] != tiny.prompts(12)["prompt"][:2]) == shuffles


@pytest.fixture(scope="module")
def full_runs(tmp_path_factory):
    """A script that evaluates, keeps the best checkpoint, and logs its completions."""
    settings = {"num_iterations": 2, "max_steps": 4, "beta": 0.1, "log_completions": True, "logging_steps": 2}
    settings |= {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 3}
    settings |= {"metric_for_best_model": "eval_reward", "load_best_model_at_end": True, "reward_weights": [2.0]}
    held_out = {"eval_dataset": Dataset.from_dict({"prompt": ["w7 w8"] * 2})}
    both = run_both(tmp_path_factory.mktemp("full"), held_out, **settings, per_device_eval_batch_size=4)
    for each in both:
        each.trainer.save_model()
    return both


def test_evaluation_logs_trls_metrics_and_finds_the_same_best_step(full_runs):
    theirs, ours = full_runs
    assert_same_logs(theirs, ours, absent=documented("Metrics that are missing"))
    assert ours.events == theirs.events
    assert ours.trainer.state.best_global_step == theirs.trainer.state.best_global_step


def test_the_trainer_has_trls_attributes_but_for_those_in_the_docs(full_runs):
    theirs, ours = (each.trainer for each in full_runs)
    stock = vars(Trainer(tiny.policy(), theirs.args, eval_dataset=[]))
    names = {name for name in vars(theirs).keys() - stock.keys() if not name.startswith("_")}
    assert {name for name in names if not hasattr(ours, name)} <= documented("Attributes that are missing")
    plain = {name: x for name in names if isinstance(x := getattr(theirs, name), int | float | str | dict | None)}
    assert len(plain) > 30 and {name: getattr(ours, name, x) for name, x in plain.items()} == plain
    assert (ours.reward_weights, ours.reward_func_names) == (theirs.reward_weights, theirs.reward_func_names)
    for name in ("steps_per_generation", "generation_batch_size", "max_steps", "gradient_accumulation_steps"):
        assert getattr(ours.args, name) == getattr(theirs.args, name)


def test_it_writes_trls_files_but_for_those_in_the_docs(full_runs):
    theirs, ours = ({path.relative_to(each.folder) for path in each.folder.rglob("*")} for each in full_runs)
    assert {"checkpoint-3", "checkpoint-4", "model.safetensors"} <= {str(path) for path in theirs & ours}
    missing = {path.parts[0] + "/" if "completions" in path.parts else path.name for path in theirs - ours}
    assert missing <= documented("Files that are missing")
    assert {path.parts[0] for path in ours - theirs if path.name.startswith("checkpoint-")} == set()


def test_log_completions_writes_trls_table_of_the_training_episodes(tmp_path):
    theirs, ours = run_both(tmp_path, max_steps=3, num_iterations=2, log_completions=True, num_completions_to_print=1)
    assert ours.rewards == theirs.rewards  # nothing else is sampled or scored
    their_files = sorted((theirs.folder / "completions").iterdir())
    our_files = sorted((ours.folder / "_completions").iterdir())
    assert [path.name for path in our_files] == [path.name for path in their_files] and len(our_files) == 3
    for files in zip(their_files, our_files, strict=True):
        pandas.testing.assert_frame_equal(*map(pandas.read_parquet, files), atol=1e-5)


def test_a_run_with_tools_logs_trls_keys(tmp_path):
    tokenizer = tiny.tokenizer(
        tools.WORDS, chat_template=tools.CHAT_TEMPLATE, response_template=tools.RESPONSE_TEMPLATE
    )
    keys = []
    for library in (trl, from_grpo):
        args = library.GRPOConfig(str(tmp_path), **SMALL | {"max_steps": 1, "max_completion_length": 1})
        chats = Dataset.from_list([{"prompt": tools.CHAT}] * 2)
        trainer = library.GRPOTrainer(tools.policy(), tiny.high_tokens, args, chats, None, tokenizer, tools=[tools.add])
        trainer.train()
        keys.append(trainer.state.log_history[0].keys())
    assert "tools/failure_frequency" in keys[0] and keys[0] <= keys[1]
