"""A critic that knows more than the policy."""

import numpy as np
import pytest
from transformers import pipeline

from hf_ppo_ext import AutoModelForCausalLMWithValueHead, Critic
from tests.support import gyms, templates, tiny

ROWS = [{"prompt": "w7 w8", "critic_context": f"w{9 + row % 2}"} for row in range(8)]


def secret(critic_context, **_):
    return [float(each == "w10") for each in critic_context]


def informed(folder, **overrides):
    settings = {"train_dataset": ROWS, "reward_funcs": secret, "value_model": tiny.classifier(), "kl_coef": 0.0}
    return tiny.trainer(folder, save_value_model=True, **settings | overrides)


def test_only_the_critic_reads_the_context(tmp_path):
    seen, trainer = [], informed(tmp_path, max_steps=1, num_ppo_epochs=1)
    own = trainer.compute_value_loss
    trainer.compute_value_loss = lambda batch: seen.append(batch) or own(batch)
    episodes, _ = templates.sampled(trainer)
    plain, _ = templates.sampled(informed(tmp_path, reward_funcs=tiny.high_tokens), [{"prompt": "w7 w8"}] * 8)
    assert [(each.prompt.ids, each.response) for each in episodes] == [([7, 8], each.response) for each in plain]
    trainer.train()
    [batch] = seen
    for row, episode in enumerate(batch.episodes):
        ids = [tiny.WORDS.index(episode.prompt.columns["critic_context"]), 7, 8, *episode.response]
        expected = tiny.plain_values(tiny.classifier(), ids)[2:][:6].tolist()
        for values in (batch.values, batch.old_values):
            assert values[row, batch.mask[row]].tolist() == pytest.approx(expected, abs=1e-5)


def test_it_learns_what_the_policy_cannot_know_and_is_published_as_needing_it(tmp_path):
    trainer = informed(
        tmp_path, max_steps=12, per_device_train_batch_size=8, lam=1.0, cliprange_value=9.0, save_steps=12
    )
    trainer.train()
    assert tiny.column(trainer, "val/skill")[-1] > 0.5
    resumed = informed(tmp_path, max_steps=12, per_device_train_batch_size=8)
    resumed.resume()
    resumed.save_model()
    critic, folder = Critic.from_pretrained(tmp_path), tmp_path / "_value_model"
    expected = [tiny.plain_values(trainer.value_model, [word, 7, 8])[-1].item() for word in (9, 10)]
    assert (
        critic.score(["w7 w8"] * 2, context=["w9", "w10"])
        == critic.score(ROWS[:2])
        == pytest.approx(expected, abs=1e-5)
    )
    assert pipeline("text-classification", str(folder), device="cpu")("w10\n\nw7 w8")[0]["score"] == pytest.approx(
        expected[1], abs=1e-5
    )
    assert critic.token_values("w7 w8", context="w10")[0].values[-1] == pytest.approx(expected[1], abs=1e-5)
    assert critic.rank("w7", [[8]], context="w10")[0].value == pytest.approx(expected[1], abs=1e-5)
    samples = [
        critic.generate(tiny.policy(), "w7", num_candidates=1, max_new_tokens=6, seed=0, context=each)
        for each in ("w9", "w10")
    ]
    assert samples[0] == samples[1] and "needs a context" in (folder / "README.md").read_text("utf-8")
    for call in (
        critic.score,
        critic.token_values,
        lambda text: critic.rank(text, ["w8"]),
        lambda text: critic.generate(tiny.policy(), text),
    ):
        with pytest.raises(ValueError, match="trained with one"):
            call("w7")


@pytest.mark.parametrize("use_context", [True, False])
def test_a_fit_can_do_without(use_context, tmp_path):
    trainer = informed(tmp_path, response_length=2)
    trainer.train()
    fit = trainer.fit_critic(256, use_context=use_context, held_out_share=0.2, learning_rate=1e-2)
    report = trainer.evaluate_critic(ROWS, prefixes=8, continuations=2)
    trainer.save_model()
    assert (fit.error < 0.3 * fit.constant_error) == (report.start.mean_absolute_error < 0.3) == use_context
    assert ("needs a context" in (tmp_path / "_value_model/README.md").read_text("utf-8")) == use_context
    with pytest.raises(ValueError, match="trained with one" if use_context else "trained without"):
        Critic.from_pretrained(tmp_path).score("w7", context=None if use_context else "w9")


def test_an_environment_or_a_rollout_func_may_give_the_context(tmp_path):
    class Hidden(gyms.Counter):
        def reset(self, seed, options):
            return super().reset(seed, options)[0], {"critic_context": f"w{10 + self.left}"}

    episodes, _ = templates.sampled(gyms.trainer(tmp_path, gym_factory=Hidden))
    assert all(each.prompt.critic_ids == [10 + each.transcript.turns, *each.prompt.ids] for each in episodes)
    for contexts in (["w9", None], ("w9", float("nan")), np.array(["w9", ""])):
        trainer = tiny.trainer(tmp_path, rollout_func=tiny.replay([[8]] * 2, critic_context=contexts))
        episodes, _ = templates.sampled(trainer, [{"prompt": "w7"}] * 2)
        assert [each.prompt.critic_ids for each in episodes] == [[9, 7], None]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"model": AutoModelForCausalLMWithValueHead(tiny.policy()), "value_model": None},
            "a critic on the policy's backbone",
        ),
        ({"train_dataset": [{"prompt": "w7", "Critic Context": "w9 " * 95}]}, "Shorten the context"),
        ({"train_dataset": [{"prompt": "w7", "critic_context": ["w9"]}]}, "Give a text"),
    ],
)
def test_refusals(overrides, message, tmp_path):
    with pytest.raises(ValueError, match=f"row 0 of train_dataset.*{message}"):
        informed(tmp_path, **overrides)
