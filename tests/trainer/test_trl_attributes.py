"""The loaders, the optimizer and the scheduler, as scripts for TRL read and assign them."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests.support import tiny

ROWS = [{"input_ids": ids} for ids in tiny.ragged(12, seed=3)]
QUICK = {"num_ppo_epochs": 1, "response_length": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}


def recording(tmp_path, **settings):
    seen = []

    def reward(prompts, completion_ids, **columns):
        seen.append(prompts)
        return tiny.high_tokens(completion_ids)

    return tiny.trainer(tmp_path, reward_funcs=reward, **QUICK | settings), seen


def test_an_assigned_loader_trains_like_a_dataset_of_its_rows(tmp_path):
    settings = QUICK | {"max_steps": 4, "train_sampling_strategy": "sequential", "num_generations": 2}
    trainer = tiny.trainer(tmp_path, train_dataset=None, **settings)
    trainer.dataloader = DataLoader(ROWS[:6], batch_size=4, collate_fn=trainer.data_collator)  # padded, and ragged
    trainer.train()
    assert tiny.distance(trainer, tiny.trained(tmp_path, train_dataset=ROWS[:6], **settings)) == 0


def test_a_shuffled_loader_resumes_where_it_was(tmp_path):
    def run(checkpoint=None, **settings):
        trainer, seen = recording(tmp_path, max_steps=3, **settings)
        trainer.dataloader = DataLoader([{"prompt": f"w{n}"} for n in range(6, 14)], batch_size=4, shuffle=True)
        torch.rand(5 if checkpoint else 1)
        trainer.train(checkpoint)
        return seen

    whole = run(save_steps=1)
    assert sorted(whole[0] + whole[1]) == sorted(f"w{n}" for n in range(6, 14)) and whole[2] != whole[0]
    assert run(str(tmp_path / "checkpoint-1")) == whole[1:]


@pytest.mark.parametrize(("loader", "message"), [([], "yields no rows"), ([torch.ones(2, 2)], "must yield a list")])
def test_a_bad_loader_is_named_when_training_starts(loader, message, tmp_path):
    trainer = tiny.trainer(tmp_path)
    trainer.dataloader = loader
    with pytest.raises(ValueError, match=message):
        trainer.train()


def test_the_loaders_give_padded_batches_of_the_prompts_that_the_trainer_uses(tmp_path):
    trainer, seen = recording(tmp_path, eval_dataset=tiny.prompts(3, seed=1), per_device_eval_batch_size=2)

    def texts(loader):
        return [trainer.processing_class.batch_decode(each["input_ids"], skip_special_tokens=True) for each in loader]

    assert (len(trainer.dataloader), trainer.dataloader.batch_size) == (4, 4)
    expected = texts(trainer.dataloader)[:2] + texts(trainer.eval_dataloader)
    trainer.train()
    trainer.evaluate()
    assert seen == expected


def test_an_assigned_eval_loader_is_evaluated_and_shown(tmp_path):
    trainer, seen = recording(tmp_path, eval_dataset={"other": tiny.prompts(2)})
    trainer.eval_dataloader = DataLoader(ROWS[:3], batch_size=2, collate_fn=trainer.data_collator)
    texts = [tiny.text(row["input_ids"]) for row in ROWS[:3]]
    assert "eval_score" in trainer.evaluate() and seen == [texts[:2], texts[2:]]
    assert [record["query"] for record in trainer.generate_completions()] == texts


@pytest.mark.filterwarnings("ignore:A new run starts beside an earlier run's checkpoints")
def test_a_look_at_the_optimizer_changes_no_run(tmp_path):
    settings = QUICK | {"max_steps": 3, "warmup_steps": 1, "value_learning_rate": 0.03}
    plain = tiny.trainer(tmp_path, "gpt2", save_steps=2, **settings)
    seen, resumed = (tiny.trainer(tmp_path, "gpt2", **settings) for _ in range(2))
    optimizer, scheduler = seen.optimizer, seen.lr_scheduler
    assert {*resumed.lr_scheduler.base_lrs} == {0.01, 0.03}
    plain.train()
    resumed.train(str(tmp_path / "checkpoint-2"))
    seen.train()
    assert (seen.optimizer, seen.lr_scheduler, scheduler.last_epoch) == (optimizer, scheduler, 3)
    assert tiny.distance(plain, seen) == tiny.distance(plain, resumed) == 0 and tiny.logs(plain) == tiny.logs(seen)


def test_an_assigned_scheduler_is_kept(tmp_path):
    trainer = tiny.trainer(tmp_path, **QUICK)
    trainer.lr_scheduler = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer, 0.1)
    trainer.train()
    assert tiny.column(trainer, "lr") == pytest.approx([0.01, 0.001])


def test_an_assigned_stop_token_id_ends_responses(tmp_path):
    assigned, configured = tiny.trainer(tmp_path), tiny.trainer(tmp_path, stop_token=None, stop_token_id=[9, 10, 11])
    assigned.stop_token_id = [9, 10, 11]
    first, second = ([ids.tolist() for ids in each.generate(tiny.ragged(16))] for each in (assigned, configured))
    assert first == second and any(len(ids) < 6 and ids[-1] != tiny.EOS for ids in first)
