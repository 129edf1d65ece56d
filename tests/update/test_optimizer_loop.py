"""Which passes an update makes, and that no arrangement of them changes its result."""

import pytest
import torch

from hf_ppo_ext.forward import cpu
from tests.support import tiny


def watched_step(tmp_path, prompt_lengths, family="llama", **settings):
    """Each pass of a step, as its network, whether it has gradients, and its sequences and tokens."""
    settings = {"value_model": tiny.classifier(family), "kl_coef": 0, "per_device_train_batch_size": 2, **settings}
    trainer, passes = tiny.trainer(tmp_path, family, **tiny.SGD, **settings), []
    for name, model in (("policy", trainer.policy_model), ("critic", trainer.value_model)):

        def record(_module, _arguments, inputs, name=name):
            ids, positions = inputs["input_ids"], inputs["position_ids"]
            sequences = len(ids) if positions is None else int((positions == 0).sum())
            passes.append((name, torch.is_grad_enabled(), sequences, ids.numel()))

        backbone = model.base_model
        getattr(backbone, "decoder", backbone).register_forward_pre_hook(record, with_kwargs=True)
    queries = [[7 + row] * length for row, length in enumerate(prompt_lengths)]
    responses = tiny.ragged(len(queries), shortest=6, longest=6)
    trainer.step(queries, responses, [float(row % 3) for row in range(len(queries))])
    return trainer, passes


def sizes(passes):
    """Those of the policy's training passes, in no particular order."""
    return {(sequences, tokens) for name, trains, sequences, tokens in passes if name == "policy" and trains}


def test_separate_and_joint_passes_give_one_result(tmp_path):
    settings = {"num_mini_batches": 2, "gradient_accumulation_steps": 2, "whiten_rewards": True}
    apart, _ = watched_step(tmp_path, [3] * 4, **settings)
    joint, _ = watched_step(tmp_path, [3] * 4, **settings, ddp_find_unused_parameters=False)
    assert tiny.distance(apart, joint) < 1e-6
    assert tiny.logs(apart)[0] == pytest.approx(tiny.logs(joint)[0], abs=1e-5, rel=1e-5)


def test_a_critic_that_gives_nan_is_named_and_leaves_no_gradient(tmp_path):
    trainer = tiny.trainer(tmp_path, value_model=tiny.classifier())
    trainer.value_model.model.embed_tokens.weight.data[9] = torch.nan
    with pytest.raises(FloatingPointError, match="The critic gave a non-finite number for the prompt 'w9'"):
        trainer.step([[7], [9]], [[10], [11]], [0.0, 1.0])
    assert all(weight.grad is None for weight in trainer.model.parameters())


# A pass sees a prompt and all but the last of its 6 response tokens: 25, 7, 7, 7, 6 and 6. Two padded rows hold 50.
RAGGED = [20, 2, 2, 2, 1, 1]


def test_a_micro_batch_is_filled_up_to_its_size_with_padding(tmp_path, monkeypatch):
    filled, passes = watched_step(tmp_path, RAGGED)
    assert sizes(passes) == {(4, 46), (2, 12)}
    monkeypatch.setattr(cpu, "MAX_FILLED_TOKENS", 20)
    capped, passes = watched_step(tmp_path, RAGGED)
    assert sizes(passes) == {(2, 32), (3, 20), (1, 6)}
    assert tiny.distance(filled, capped) < 1e-6


def test_a_family_that_pads_is_not_filled(tmp_path):
    _, passes = watched_step(tmp_path, RAGGED, "opt")
    assert {tokens for _, tokens in sizes(passes)} == {50, 14, 12}
