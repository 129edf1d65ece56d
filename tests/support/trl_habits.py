"""What scripts for TRL 1.12 do to its trainer. Each runs on TRL in `trl_oracle`, and on ours in the tests."""

from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import DataCollatorWithPadding

from tests.support import tiny

PROMPT_WIDTH = 12


class SlicingReward(nn.Module):
    """Sums the ids of the response, which it finds by its column."""

    base_model_prefix = "body"

    def __init__(self):
        super().__init__()
        self.score, self.batches = nn.Identity(), []

    def body(self, input_ids, attention_mask, position_ids, **kwargs):
        self.batches.append((input_ids, attention_mask, position_ids))
        total = input_ids[:, PROMPT_WIDTH:].sum(1) / 100
        return SimpleNamespace(hidden_states=[total[:, None, None].expand(*input_ids.shape, 1).clone()])


def with_slicing_reward(parts):
    collator = DataCollatorWithPadding(parts["processing_class"], padding="max_length", max_length=PROMPT_WIDTH)
    return parts | {"reward_model": SlicingReward(), "data_collator": collator}


def with_frozen_critic(parts):
    return parts | {"value_model": parts["value_model"].requires_grad_(False)}


def ordered_loader(trainer, batch_size):
    rows = [{"input_ids": ids} for ids in tiny.ragged(16, seed=3)]
    return DataLoader(rows, batch_size, collate_fn=trainer.data_collator)


def seeded_train(trainer):
    """Train from fixed prompts and fixed global seeds, which TRL's loop draws from, and return the weights."""
    trainer.dataloader = ordered_loader(trainer, trainer.args.local_batch_size)
    torch.manual_seed(0)
    np.random.seed(0)
    trainer.train()
    return {name: tensor for name, tensor in trainer.model.state_dict().items() if "critic_backbone" not in name}
