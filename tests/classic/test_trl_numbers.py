"""The classic trainer against numbers that TRL itself gave. oracle.py says how to take them again."""

import json
import math

import pytest

from hf_ppo_ext import classic
from tests.classic import oracle

PINNED = json.loads(oracle.NUMBERS.read_text())


@pytest.mark.parametrize("case", oracle.CASES)
@pytest.mark.filterwarnings("ignore:A minibatch gives no gradient", "ignore:The KL is -")
def test_two_steps_give_trls_statistics(case):
    gaps = []
    for stats, numbers in zip(oracle.run(classic, **oracle.CASES[case]), PINNED[case], strict=True):
        assert stats.pop("keys") == PINNED["keys"]
        expected = dict(zip(PINNED["statistics"], numbers, strict=True))
        assert stats == pytest.approx(expected, abs=1e-4, rel=0, nan_ok=True)
        gaps += [abs(stats[name] - number) for name, number in expected.items() if not math.isnan(number)]
    print(f"{case}: the largest difference is {max(gaps):.1e}")


def test_the_defaults_are_trls():
    assert classic.PPOConfig(exp_name=None).to_dict() == PINNED["defaults"] | {"model_card_prompt": None}
