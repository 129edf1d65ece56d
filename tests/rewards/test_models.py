"""A reward model's score, against its own forward pass."""

import pytest
import torch
import transformers
from torch import nn

from hf_ppo_ext import Critic
from tests.rewards.test_sources import TEXTS, permuted_tokenizer, replaying, scores_of
from tests.run.test_models import PlainModule
from tests.support import tiny, trl_habits


class MeanPooled(transformers.LlamaForSequenceClassification):
    def forward(self, input_ids, attention_mask=None):
        hidden = self.model(input_ids, attention_mask).last_hidden_state
        return transformers.modeling_outputs.SequenceClassifierOutput(logits=3 * self.score(hidden.mean(1)) + 1)


def test_a_subclass_is_scored_by_its_forward(tmp_path):
    model, tokenizer = MeanPooled(tiny.config("llama", num_labels=1)).eval(), permuted_tokenizer()
    expected = [model(torch.tensor([tokenizer.encode(text)])).logits.item() for text in TEXTS]
    scores = scores_of(tmp_path, reward_funcs=model, reward_processing_classes=tokenizer)
    assert scores == pytest.approx(expected, abs=1e-5)
    with pytest.warns(UserWarning, match="`forward` of MeanPooled is not called"):
        replaying(tmp_path, reward_model=model)


def test_a_classifier_that_pads_with_eos_pools_before_it(tmp_path):
    model = tiny.classifier(pad_token_id=tiny.EOS)
    expected = [model(torch.tensor([tiny.tokenizer().encode(text)])).logits.item() for text in TEXTS]
    assert scores_of(tmp_path, reward_funcs=model) == pytest.approx(expected, abs=1e-5)


def test_a_heads_bias_is_not_dropped_in_silence(tmp_path):
    model = tiny.classifier()
    model.score = nn.Linear(32, 1)
    model.save_pretrained(tmp_path / "judge")
    for load in (lambda name: replaying(tmp_path, reward_funcs=name), Critic.from_pretrained):
        with pytest.raises(ValueError, match=r"score\.bias"):
            load(tmp_path / "judge")


def test_roberta_reads_as_much_as_it_has_positions_for(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.RobertaConfig(
        vocab_size=32, max_position_embeddings=8, num_labels=1, initializer_range=0.5, **sizes
    )
    model = transformers.RobertaForSequenceClassification(config).eval()
    tokenizer = tiny.piece_tokenizer("<bos> $A <eos>", truncation_side="left")
    rows, ids = (
        [{"prompt": "w11 w12 w13 w14 w15 w16"}],
        {"prompt_ids": [[11]], "completion_ids": [[17]], "logprobs": None},
    )
    expected = model(**tokenizer(rows[0]["prompt"] + " w17", truncation=True, max_length=6, return_tensors="pt")).logits
    parts = {"reward_funcs": model, "reward_processing_classes": tokenizer, "rollout_func": lambda *_: ids}
    with pytest.warns(UserWarning, match="last 6 tokens"):
        assert scores_of(tmp_path, train_dataset=rows, **parts) == pytest.approx([expected.item()], abs=1e-5)


def test_a_plain_module_gets_trls_layout_by_default(tmp_path):
    rows = [{"prompt": "w7"}, {"prompt": tiny.text([8] * trl_habits.PROMPT_WIDTH)}] * 2
    parts = {"train_dataset": rows, "rollout_func": tiny.replay([[10, 11]] * 4), "max_steps": 1}
    trainer = tiny.trained(tmp_path, reward_model=trl_habits.SlicingReward(), **parts)
    assert tiny.column(trainer, "objective/scores") == pytest.approx([0.21])
    with pytest.raises(ValueError, match="reward_padding_side acts only"):
        tiny.trainer(tmp_path, reward_padding_side="left")


def test_a_stock_model_scores_alike_with_either_padding(tmp_path):
    left, right = (
        scores_of(tmp_path, reward_model=tiny.classifier(), reward_padding_side=side) for side in ("left", "right")
    )
    assert left == pytest.approx(right, abs=1e-5)


def test_a_rule_without_weights_gets_the_default_critic(tmp_path):
    rule = PlainModule()
    rule.body.embed, rule.score = nn.Unflatten(1, (-1, 1)), nn.Identity()  # the sum of the ids
    trainer = replaying(tmp_path, reward_model=rule)
    assert tiny.distance(tiny.exported_critic(trainer).model, tiny.policy().model) == 0
    trainer.train()
    assert tiny.column(trainer, "objective/scores") == [(24 + 56 + 19 + 127) / 4]
