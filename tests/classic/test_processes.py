"""The classic loop on two real processes, with W&B offline."""

import json

import numpy as np
import pytest
import torch

from tests.classic import job, parts
from tests.support import processes, tiny


@pytest.mark.slow
def test_two_processes_train_one_model_and_log_one_run(tmp_path):
    environment = processes.environment(WANDB_CACHE_DIR=str(tmp_path), WANDB_DATA_DIR=str(tmp_path))
    processes.torchrun("-m", job.__name__, tmp_path, env=environment, timeout=200)
    first, second = (torch.load(tmp_path / f"{rank}.pt", weights_only=False) for rank in range(2))

    # One step of SGD on both ends at the mean of where each would end alone.
    weights, losses = [], []
    for rank in range(2):
        alone = parts.with_sgd(**job.ONE_STEP)
        losses.append(alone.step(*parts.episodes(rank))["ppo/loss/total"])
        weights.append(tiny.weights(alone.model))
    mean = {name: (weights[0][name] + weights[1][name]) / 2 for name in weights[0]}
    for seen in (first, second):
        assert tiny.distance(seen["one step"][0], mean) < 1e-5 < tiny.distance(*weights)
        assert seen["one step"][1]["ppo/loss/total"] == pytest.approx(np.mean(losses), abs=1e-5)
        assert "scores[3] must be one finite number" in seen["error"]

    assert tiny.distance(first["end"], second["end"]) == 0 < tiny.distance(first["end"], first["start"])
    rows, rewards, coefs = (np.array(column) for column in zip(*first["steps"], *second["steps"], strict=True))
    assert rows.size == len(np.unique(rows)) == 24 and (coefs[:3] == coefs[3:]).all()
    assert first["running"] == second["running"] == pytest.approx((24, rewards.mean(), 24 * rewards.var()))
    assert (tmp_path / "out/_value_model/model.safetensors").exists()

    config, last_reward = first["wandb"]
    assert config["trl_ppo_trainer_config"]["global_batch_size"] == 8
    assert last_reward == pytest.approx(rewards[[2, 5]].mean())
    tables = [json.loads(path.read_text()) for path in tmp_path.glob("wandb/offline-*/files/media/table/*.json")]
    assert [(table["columns"], len(table["data"])) for table in tables] == [(["query", "response", "reward"], 8)] * 3
