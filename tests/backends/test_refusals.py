import pytest

from hf_ppo_ext import PPOTrainer
from tests.support import tiny


def test_fsdp_that_would_not_shard(tmp_path):
    with pytest.raises(ValueError, match=r"(?i)fsdp"):
        tiny.trainer(tmp_path, fsdp=True)


def test_one_process_uses_one_of_several_gpus(tmp_path, caplog):
    args = tiny.settings(tmp_path)
    args._n_gpu = 2  # what TrainingArguments finds on such a machine
    trainer = PPOTrainer(
        args, tiny.tokenizer(), tiny.policy(), train_dataset=tiny.prompts(), reward_funcs=tiny.high_tokens
    )
    trainer.train()
    assert tiny.distance(trainer, tiny.trained(tmp_path)) == 0 and "accelerate launch" in caplog.text


def test_a_trained_model_spread_over_devices(tmp_path):
    model = tiny.policy()
    model.hf_device_map = {"model": 0, "lm_head": 1}
    with pytest.raises(ValueError, match="device_map"):
        tiny.trainer(tmp_path, model=model)


def test_tensor_parallel_models(tmp_path):
    model = tiny.policy()
    model._tp_size = 2
    with pytest.raises(ValueError, match="parallelism are not supported"):
        tiny.trainer(tmp_path, model=model)
