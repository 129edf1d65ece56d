"""A setting acts, or is refused, whatever else the process does."""

import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import TrainingArguments

from hf_ppo_ext import Critic, PPOTrainer
from tests.classic import parts
from tests.support import tiny

NEIGHBOURS = {
    "classic trainer": lambda folder: parts.trainer(),
    "fit": lambda folder: tiny.fit(tiny.policy(), folder, processing_class=tiny.tokenizer()),
    "config": tiny.settings,
    "stock config": lambda folder: TrainingArguments(folder, use_cpu=True),
    "bf16 trainer": lambda folder: tiny.trainer(folder, bf16=True),
}


@pytest.mark.parametrize("neighbour", NEIGHBOURS)
def test_a_neighbour_in_the_process_changes_no_trainer(neighbour, tmp_path):
    def classic_step(disturb):
        disturb()
        optimizer = torch.optim.SGD((model := parts.model()).parameters(), 0.1)
        given = {"optimizer": optimizer, "lr_scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1)}
        sizes = {"mini_batch_size": 1, "gradient_accumulation_steps": 4, "ppo_epochs": 2}
        trainer = parts.trainer(model=model, dataset=parts.dataset(4), **given, **sizes)
        steps = []
        optimizer.register_step_post_hook(lambda *_: steps.append(1))
        disturb()
        list(parts.loop(trainer))
        return len(steps), trainer.accelerator.mixed_precision

    assert classic_step(lambda: NEIGHBOURS[neighbour](tmp_path)) == (2, "no")
    expected = tiny.trained(tmp_path)
    trainer = tiny.trainer(tmp_path, callbacks=[tiny.on_step_end(lambda _: NEIGHBOURS[neighbour](tmp_path))])
    NEIGHBOURS[neighbour](tmp_path)
    trainer.train()
    assert tiny.distance(trainer, expected) == 0


def test_an_accelerator_between_a_bf16_config_and_its_trainer(tmp_path):
    config, accelerator = tiny.settings(tmp_path, bf16=True), Accelerator(cpu=True)
    trainer = PPOTrainer(
        config, tiny.tokenizer(), tiny.policy(), reward_funcs=tiny.high_tokens, train_dataset=tiny.prompts()
    )
    trainer.train()
    assert (trainer.accelerator.mixed_precision, accelerator.mixed_precision) == ("bf16", "no")


def test_step_after_train_starts_the_schedule_again(tmp_path):
    trainer = tiny.trained(tmp_path)
    with pytest.warns(UserWarning, match="starts again"):
        rates = [trainer.step([[7], [8]], [[9], [10]], [0.0, 1.0])["lr"] for _ in range(3)]
    assert rates == pytest.approx([0.01, 0.005, 0.01])


def test_a_users_schedule_that_has_run_out_is_refused(tmp_path):
    trainer = tiny.trainer(tmp_path)
    trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, lambda step: max(0, 1 - step / 2))
    trainer.train()
    with pytest.raises(ValueError, match="Your scheduler ended after 2"):
        trainer.step([[7], [8]], [[9], [10]], [0.0, 1.0])


def test_the_final_fit_and_its_report_read_assigned_loaders(tmp_path):
    seen = set()

    def reward(prompts, completion_ids):
        seen.update(prompts)
        return tiny.high_tokens(completion_ids)

    trainer = tiny.trainer(tmp_path, reward_funcs=reward, final_value_episodes=8, eval_dataset=tiny.prompts(4))
    trainer.dataloader = DataLoader([{"prompt": "w7"}] * 4, 2)
    trainer.eval_dataloader = DataLoader([{"prompt": "w8"}] * 2, 2)
    trainer.train()
    assert seen == {"w7", "w8"}


def test_classics_push_takes_the_shard_size(tmp_path, hub, repo_id):
    parts.trainer().save_pretrained(tmp_path, "20KB", push_to_hub=True, repo_id=repo_id)
    parts.model().push_to_hub(f"{repo_id}-2", max_shard_size="20KB")
    assert all("model.safetensors.index.json" in hub.repos[name].files for name in (repo_id, f"{repo_id}-2"))


@pytest.mark.parametrize("stop", [{"stop_token": None, "stop_token_id": 20}, {"stop_strings": ["w20"]}], ids=str)
def test_guided_generation_stops_where_training_did(stop, tmp_path):
    trainer = tiny.trainer(tmp_path, save_value_model=True, **stop)
    trainer.save_model()
    responses = Critic.from_pretrained(tmp_path).generate(trainer.policy_model, ["w7"] * 12, seed=0, temperature=3.0)
    assert any(text.endswith("w20") for text in responses) and not any("w20 " in text for text in responses)


def test_each_pair_has_the_context_window_to_itself():
    critic, long = Critic(tiny.classifier(), tiny.tokenizer()), tiny.text([8] * 90)
    expected = [tiny.plain_values(critic.model, ids)[-1].item() for ids in ([8] * 90 + [7], [7] + [8] * 90)]
    assert critic.score([long, "w7"], ["w7", long]) == pytest.approx(expected, abs=1e-5)
    with pytest.raises(ValueError, match="Text 1 needs 180"):
        critic.score(["w7", long], [long, long])


def test_a_run_of_padding_is_no_text_even_if_it_is_eos(tmp_path):
    seen = []

    def rollout(prompts, trainer):
        seen.extend(prompts)
        return {"prompt_ids": prompts, "completion_ids": [[9]] * len(prompts), "logprobs": None}

    rows = [{"input_ids": ids} for ids in ([1, 1, 1, 7], [7, 1, 1], [1, 7], [7, 1, 8, 1])]
    tokenizer = tiny.tokenizer(pad_token="<eos>")
    tiny.trained(tmp_path, processing_class=tokenizer, train_dataset=rows, rollout_func=rollout, max_steps=1)
    assert sorted(seen) == [[1, 7], [7], [7], [7, 1, 8, 1]]
