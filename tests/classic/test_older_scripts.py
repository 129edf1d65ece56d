"""Habits of scripts for TRL 0.4 to 0.11."""

import math

import pytest
import torch
from peft import get_peft_model
from torch.testing import assert_close

from hf_ppo_ext.classic import AutoModelForCausalLMWithValueHead, FixedKLController, PPOConfig, PPOTrainer, core
from tests.support import tiny

EPISODES = [[torch.tensor(ids) for ids in part] for part in ([[7], [8, 9]], [[10, 11], [12, 13]], [0.0, 1.0])]


def trainer_of(model, ref_model=None, **settings):
    return PPOTrainer(PPOConfig(batch_size=2, learning_rate=0.01, **settings), model, ref_model, tiny.tokenizer())


def test_is_peft_model_may_be_set_and_decides_the_reference():
    for flag in (True, False):
        model = AutoModelForCausalLMWithValueHead(get_peft_model(tiny.policy(), tiny.lora(init_lora_weights=False)))
        model.is_peft_model = flag
        assert (abs(trainer_of(model).step(*EPISODES)["objective/kl"]) > 1e-3) == flag
    model = AutoModelForCausalLMWithValueHead(tiny.policy())
    model.is_peft_model = True
    with pytest.raises(ValueError, match="no adapter to turn off"):
        trainer_of(model)


@pytest.mark.parametrize("labels", [1, 2])
@pytest.mark.filterwarnings("ignore:The KL is -")
def test_a_reward_adapter_scores_as_its_own_model_does_and_shares_the_base(labels, tmp_path):
    base = tiny.store(tiny.policy(), tmp_path / "base")
    classifier = type(tiny.classifier()).from_pretrained(base, num_labels=labels)
    judge = get_peft_model(classifier, tiny.lora(task_type="SEQ_CLS", init_lora_weights=False))
    judge.save_pretrained(tmp_path / "judge")
    model = AutoModelForCausalLMWithValueHead.from_pretrained(
        base, peft_config=tiny.lora(), reward_adapter=str(tmp_path / "judge")
    )
    trainer, before, ids = trainer_of(model), tiny.weights(model.pretrained_model), torch.tensor([[7, 8, 9]])
    for _ in range(2):
        scores = trainer.model.compute_reward_score(input_ids=ids, attention_mask=torch.ones_like(ids))
        assert scores.shape == (1, 3, labels)
        assert_close(scores[:, -1], judge(ids).logits)
        trainer.step(*EPISODES)
    assert tiny.distance(before, model.pretrained_model) > 0
    assert (
        model.reward_adapter.model.get_input_embeddings().weight is model.pretrained_model.get_input_embeddings().weight
    )
    trainer.save_model(tmp_path / "out")
    assert {path.name for path in (tmp_path / "out").glob("**/*.safetensors")} == {
        "adapter_model.safetensors",
        "value_head.safetensors",
    }
    with pytest.raises(ValueError, match="Pass a peft_config"):
        AutoModelForCausalLMWithValueHead.from_pretrained(base, reward_adapter=str(tmp_path / "judge"))
    with pytest.raises(ValueError, match="no reward adapter"):
        AutoModelForCausalLMWithValueHead(tiny.policy()).compute_reward_score(ids)


class PlainReference(torch.nn.Module):
    """Takes neither `position_ids` nor `use_cache`, and has no `generate`."""

    def __init__(self, model, returned):
        super().__init__()
        self.inner, self.returned = model, returned

    def forward(self, input_ids, attention_mask):
        return self.returned(self.inner(input_ids=input_ids, attention_mask=attention_mask).logits)


REFERENCES = {
    "triple": lambda model: PlainReference(model, lambda logits: (logits, None, logits[..., 0])),
    "logits": lambda model: PlainReference(model, lambda logits: logits),
    "language model": lambda model: model,
}


@pytest.mark.parametrize("is_assigned", [True, False], ids=["assigned", "passed"])
@pytest.mark.parametrize("kind", REFERENCES)
def test_the_reference_may_be_any_module(kind, is_assigned):
    policy, base = tiny.policy("gpt2"), tiny.policy("gpt2", seed=1)  # their learned positions show any left padding
    pairs = [(query.tolist(), response.tolist()) for query, response in zip(*EPISODES[:2], strict=True)]
    kls = [(tiny.plain_logprobs(policy, *pair) - tiny.plain_logprobs(base, *pair)).sum().item() for pair in pairs]
    greedy, reference = tiny.greedy(base, [7], 3), REFERENCES[kind](base).train()
    trainer = trainer_of(AutoModelForCausalLMWithValueHead(policy), None if is_assigned else reference)
    if is_assigned:
        trainer.ref_model = reference
    assert trainer.step(*EPISODES)["objective/kl_dist"].tolist() == pytest.approx(kls, abs=1e-5)

    sampling = {"generate_ref_response": True, "return_prompt": False, "do_sample": False, "max_new_tokens": 3}
    if kind == "language model":
        assert trainer.generate([torch.tensor([7])], **sampling)[1][0].tolist() == greedy
    else:
        with pytest.raises(ValueError, match="PlainReference has no `generate`"):
            trainer.generate([torch.tensor([7])], **sampling)


def test_a_batch_that_0_11s_minibatch_does_not_fit_gets_the_earlier_default():
    assert [PPOConfig(batch_size=size).mini_batch_size for size in (1, 16, 128, 256)] == [1, 1, 128, 128]


@pytest.mark.filterwarnings("ignore:A minibatch gives no gradient")
def test_a_logging_dir_for_the_accelerator_a_fixed_controller_and_a_card(tmp_path):
    pytest.importorskip("tensorboard")
    model = AutoModelForCausalLMWithValueHead(tiny.policy())
    trainer = trainer_of(model, log_with="tensorboard", accelerator_kwargs={"logging_dir": str(tmp_path / "logs")})
    trainer.kl_ctl = FixedKLController(0.3)
    assert [trainer.step(*EPISODES)["objective/kl_coef"] for _ in range(2)] == [0.3, 0.3]
    trainer.create_model_card(tmp_path / "card", "My model")
    assert list((tmp_path / "logs").rglob("events*")) and "# My model" in (tmp_path / "card/README.md").read_text()


def test_the_helpers_of_core():
    numbers = torch.tensor([1.0, 3.0, 5.0])
    assert_close(core.whiten(numbers), torch.tensor([-1.0, 0, 1]))
    assert core.clip_by_value(numbers, numbers * 0 + 2, numbers * 0 + 4).tolist() == [2, 3, 4]
    assert core.entropy_from_logits(torch.zeros(4)) == pytest.approx(math.log(4))
    assert core.top_k_top_p_filtering(numbers[None], top_k=2).tolist() == [[-math.inf, 3, 5]]
    assert core.pad_to_size(numbers[None], 4, padding=9).tolist() == [[1, 3, 5, 9]]
    assert core.flatten_dict({"a": {"b": {"c": 1}}, "d": 2}) == {"a/b/c": 1, "d": 2}
    assert core.add_suffix({"a": 1}, "_x") == {"a_x": 1} and len(core.listify_batch(numbers)) == 3
    assert core.stack_dicts([{"a": numbers}, {"a": numbers[0]}])["a"].tolist() == [[1, 3, 5], [1, -1, -1]]
    assert core.average_torch_dicts([{"a": numbers[0]}, {"a": numbers[1]}]) == {"a": 2}
    assert core.convert_to_scalar(core.stats_to_np({"a": numbers[:1], "b": 2})) == {"a": 1.0, "b": 2}
    ids, mask = core.build_bert_batch_from_txt(["w7 w8", "w9"], tiny.tokenizer(), "cpu")
    assert (ids.tolist(), mask.tolist()) == ([[7, 8], [9, 0]], [[1, 1], [1, 0]])
    doubled = core.PPODecorators.empty_device_cache()(lambda number: 2 * number)
    assert (doubled(1), doubled(2)) == (2, 4)


@pytest.mark.parametrize("inits", [("pissa", True), (True, "pissa")])
def test_a_reward_adapter_is_refused_if_either_adapter_changes_the_base(inits, tmp_path):
    get_peft_model(tiny.classifier(), tiny.lora(task_type="SEQ_CLS", init_lora_weights=inits[0])).save_pretrained(
        tmp_path
    )
    model = AutoModelForCausalLMWithValueHead(get_peft_model(tiny.policy(), tiny.lora(init_lora_weights=inits[1])))
    with pytest.raises(ValueError, match="leave their base as it is"):
        model.add_and_load_reward_modeling_adapter(tmp_path)
