"""The GPU's tests and benchmark, on a simulated device. It lasts for a process, so each gets its own."""

import re

import pytest

from tests.support import processes

pytestmark = pytest.mark.slow


def test_the_gpu_report_has_passing_tests_and_three_trainers_in_one_precision(trl_1_12, tmp_path):
    options = ["tiny", "--updates", 2, "--trl_path", trl_1_12, "--preload", "tests.support.second_device"]
    done = processes.python(
        processes.ROOT / "examples/gpu_report.py", "--output", tmp_path / "report.md", *options, check=False
    )
    report = (tmp_path / "report.md").read_text()
    assert done.returncode == 0, report
    assert int(re.search(r"(\d+) passed", report)[1]) > 15 and "| transformers | 5." in report
    assert all(words in report for words in ("as fast as TRL 1.12", "as fast as GRPO", "bfloat16"))
