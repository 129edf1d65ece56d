"""A critic's card advises only the uses that its figures support."""

import re
from dataclasses import replace

import pytest
import torch

from hf_ppo_ext import Critic
from hf_ppo_ext.critic.fitting.agreement import Prefix, measure_ranking
from hf_ppo_ext.reports import Ranking
from tests.support import gyms, tiny


def advised(folder):
    """The methods of `Critic` that the card lists as supported."""
    text = (folder / "_value_model/README.md").read_text("utf-8")
    supported = re.search(r"prompts support these uses:\n\n((?:- .*\n)+)", text)
    return re.findall(r"with `(\w+)`", supported[1]) if supported else []


def reader_of_the_last_token():
    """A critic whose value is the id of the last token that it has read."""
    critic = tiny.classifier(num_hidden_layers=0)
    critic.model.embed_tokens.weight.data = torch.eye(32)
    critic.model.norm.weight.data.fill_(32**-0.5)
    critic.score.weight.data = torch.arange(32.0)[None]
    return critic


def test_the_ranking_by_hand():
    first = [Prefix(1.0, [0.0], "p", "a"), Prefix(3.0, [1.0], "p", "b"), Prefix(2.0, [2.0], "p", "c")]  # 2 of 3 pairs
    tied = [Prefix(5.0, [0.0], "q", "a"), Prefix(5.0, [1.0], "q", "b")]
    same_text = [Prefix(1.0, [0.0], "r", "a"), Prefix(1.0, [1.0], "r", "a")]
    same_outcome = [Prefix(1.0, [1.0], "s", "a"), Prefix(2.0, [1.0], "s", "b")]
    found = measure_ranking(first + tied + same_text + same_outcome)
    assert (found.accuracy, found.prompts) == (pytest.approx((2 / 3 + 1 / 2) / 2), 2)
    assert measure_ranking(same_text + same_outcome) is None
    eight_of_ten = [Prefix(x if n < 8 else -x, [x], n, x) for n in range(10) for x in (0.0, 1.0)]
    assert measure_ranking(eight_of_ten).interval == pytest.approx((0.490, 0.943), abs=1e-3)  # Wilson's, from a table


def test_a_critic_that_only_knows_which_prompts_are_easy_is_not_advised_for_ranking(tmp_path):
    rows = [
        {"prompt": f"w{n}", "completion": f"w{m} w{m}", "score": n - (m - n) / 2}
        for n in range(7, 31)
        for m in (n - 1, n + 1)
    ]
    parts = {"value_model": reader_of_the_last_token(), "reward_funcs": None, "stop_token": "none"}
    trainer = tiny.trainer(tmp_path, save_value_model=True, **parts)
    report = trainer.evaluate_critic(rows)
    assert report.end.correlation > 0.95 and report.warning is None and report.end.ranking.accuracy == 0
    trainer.save_model()
    assert advised(tmp_path) == ["score"]

    report = trainer.evaluate_critic([row | {"score": float(row["completion"].split("w")[-1])} for row in rows])
    assert report.end.ranking.accuracy == 1 and "in 100% of pairs" in str(report)
    trainer.save_model()
    assert advised(tmp_path) == ["score", "rank", "generate"]

    for change, uses in (
        ({"middle": None}, ["score", "rank"]),
        ({"end": replace(report.end, beats_constant=False)}, ["score", "generate"]),
        ({"end": replace(report.end, ranking=Ranking(0.7, (0.45, 0.9), 12))}, ["score", "generate"]),
        ({"start": replace(report.start, interval=(-0.1, 0.9))}, ["rank", "generate"]),
    ):
        trainer._storage.facts.critic_report = replace(report, **change)
        trainer.save_model()
        assert advised(tmp_path) == uses


def test_the_reported_ranking_is_that_of_rank_on_the_sampled_responses(tmp_path):
    seen = {}

    def reward(prompts, completion_ids):
        scores = tiny.high_tokens(completion_ids)
        for prompt, ids, score in zip(prompts, completion_ids, scores, strict=True):
            seen.setdefault(prompt, []).append((tuple(ids), score))
        return scores

    trainer = tiny.trainer(tmp_path, reward_funcs=reward, value_model=tiny.classifier(), save_value_model=True)
    rows = [{"prompt": f"w{n}"} for n in range(7, 12)]
    report = trainer.evaluate_critic(rows, prefixes=5, continuations=4, target="score")
    trainer.save_model()
    critic, shares = Critic.from_pretrained(tmp_path), []
    for prompt, sampled in seen.items():
        scores = dict(sampled[:4])  # the later ones continue from the middle
        ordered = [scores[tuple(each.response)] for each in critic.rank(prompt, [*map(list, scores)])]
        pairs = [a > b for place, a in enumerate(ordered) for b in ordered[place + 1 :] if a != b]
        shares += [sum(pairs) / len(pairs)] if pairs else []
    assert report.end.ranking.accuracy == pytest.approx(sum(shares) / len(shares))
    assert report.end.ranking.prompts == len(shares) and report.start.ranking is None and report.middle.ranking


def test_an_unmeasured_critic_is_advised_for_nothing(tmp_path):
    tiny.trained(tmp_path, save_value_model=True).save_model()
    text = (tmp_path / "_value_model/README.md").read_text("utf-8")
    assert "has not been measured" in text and not re.search(r"\b([Rr]ank|[Gg]uid)", text)
    assert "several turns" not in text + (tmp_path / "README.md").read_text("utf-8")


def test_a_gyms_cards_tell_of_its_turns_and_advise_no_ranking(tmp_path):
    trainer = gyms.trainer(tmp_path, save_value_model=True, eval_dataset=[{}])
    assert trainer.evaluate_critic(prefixes=2, continuations=2).end.ranking is None
    trainer.save_model()
    for name in ("README.md", "_value_model/README.md"):
        text = (tmp_path / name).read_text("utf-8")
        assert "several turns" in text and "`Counter` with weight 1: Lasts for 2 to 5 turns," in text
        assert "`rank`" not in text and "`generate`" not in text
