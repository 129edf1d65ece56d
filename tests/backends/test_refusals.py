import pytest

from tests.support import tiny


def test_fsdp_that_would_not_shard(tmp_path):
    with pytest.raises(ValueError, match=r"(?i)fsdp"):
        tiny.trainer(tmp_path, fsdp=True)


def test_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_ppo_ext.PPOConfig.n_gpu", 2)
    with pytest.raises(ValueError, match="DataParallel is not supported"):
        tiny.trainer(tmp_path)


def test_tensor_parallel_models(tmp_path):
    model = tiny.policy()
    model._tp_size = 2
    with pytest.raises(ValueError, match="parallelism are not supported"):
        tiny.trainer(tmp_path, model=model)
