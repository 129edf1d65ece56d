"""Subclasses that were written against TRL 0.11."""

from collections import Counter

import pytest
import torch
import transformers
from trl.models.utils import unwrap_model_for_generation

from hf_ppo_ext.classic import PPOTrainer, logprobs_from_logits
from hf_ppo_ext.classic.core import masked_mean
from tests.classic import parts
from tests.support import tiny

# For one step of two minibatches
CALLS = dict.fromkeys(("prepare_dataloader", "_generate_batched", "_step_safety_checker", "prepare_model_inputs"), 1)
CALLS |= dict.fromkeys(("compute_rewards", "compute_advantages", "_early_stop", "record_step_stats"), 1)
CALLS |= {"batched_forward_pass": 4, "_kl_penalty": 4, "train_minibatch": 2, "loss": 2}


def test_every_override_is_called():
    calls = Counter()

    def counting(name):
        def method(self, *args, **kwargs):
            calls[name] += 1
            return getattr(PPOTrainer, name)(self, *args, **kwargs)

        return method

    kind = type("Counting", (PPOTrainer,), {name: counting(name) for name in CALLS})
    list(parts.loop(parts.trainer(kind, dataset=parts.dataset(4), early_stopping=True)))
    assert calls == CALLS


def test_a_loss_of_ones_own_is_what_trains_and_what_is_reported():
    class CriticOnly(PPOTrainer):
        def loss(self, old_logprobs, values, logits, vpreds, logprobs, mask, advantages, returns):
            value = masked_mean(vpreds, mask)
            return 0 * logprobs.sum(), value, {"loss/mine": value.detach()}

    model = parts.model()
    bias = model.v_head.summary.bias.item()
    stats = parts.with_sgd(model, kind=CriticOnly, mini_batch_size=4).step(*parts.episodes())
    assert model.v_head.summary.bias.item() == pytest.approx(bias - 1)  # the mean value's gradient is 1
    assert "ppo/loss/mine" in stats and "ppo/loss/total" not in stats


class TwoParents(PPOTrainer, transformers.Trainer):
    """In LLaMA-Factory's manner: it builds only the first parent, and runs the model itself."""

    def __init__(self, config, args, **given):
        config.accelerator_kwargs["step_scheduler_with_optimizer"] = False
        self.args, self.optimizer, self.model = args, None, given["model"]
        PPOTrainer.__init__(self, config=config, **given)
        self.state, self.control = transformers.TrainerState(), transformers.TrainerControl()
        self.callback_handler = transformers.trainer_callback.CallbackHandler(
            [], self.accelerator.unwrap_model(self.model), self.tokenizer, self.optimizer, self.lr_scheduler
        )

    def batched_forward_pass(self, model, queries, responses, model_inputs, return_logits=False, response_masks=None):
        with self.accelerator.autocast():
            logits, _, values = model(**model_inputs, return_dict=True, use_cache=False)
        mask = torch.zeros_like(model_inputs["input_ids"][:, 1:])
        for row, query, response in zip(mask, queries, responses, strict=True):
            row[len(query) - 1 :][: len(response)] = 1
        logprobs = logprobs_from_logits(logits[:, :-1], model_inputs["input_ids"][:, 1:])
        return logprobs, logits[:, :-1] if return_logits else None, values[:, :-1], mask


def test_a_subclass_of_both_trainers_trains_as_the_plain_one_does(tmp_path):
    results = []
    for extra in ({}, {"kind": TwoParents, "args": transformers.TrainingArguments(tmp_path, use_cpu=True)}):
        trainer = parts.with_sgd(parts.model(lora=True), gradient_checkpointing=True, **extra)
        with unwrap_model_for_generation(trainer.model, trainer.accelerator) as unwrapped:
            assert unwrapped.generate(torch.tensor([[7]]), max_new_tokens=2).shape == (1, 3)
        trainer.tokenizer.padding_side = "right"
        trainer.model.train()
        results.append(trainer.step(*parts.episodes())["ppo/loss/total"])
        results.append(trainer.model)
    assert results[0] == pytest.approx(results[2], abs=1e-5) and tiny.distance(results[1], results[3]) < 1e-5
    trainer.add_callback(tiny.on_step_end(lambda state: state.log_history.append("called")))  # the second parent's
    trainer.callback_handler.on_step_end(trainer.args, trainer.state, trainer.control)
    trainer.save_pretrained(tmp_path)
    assert trainer.state.log_history == ["called"] and (tmp_path / "adapter_model.safetensors").exists()
