"""The GPU's tests and benchmark, on a simulated device. It lasts for a process, so each gets its own."""

import re

import pytest

from tests.support import processes

pytestmark = pytest.mark.slow


def test_the_gpu_tests_pass():
    options = ["-p", "tests.support.second_device", "-p", "no:cacheprovider", "-n0", "-m", "gpu", "tests/device"]
    output = processes.python("-m", "pytest", *options, cwd=processes.ROOT).stdout
    assert int(re.search(r"(\d+) passed", output)[1]) > 15


def test_the_gpu_benchmark_runs_both_trainers_in_one_precision(trl_1_12):
    options = ["--gpu", "tiny", "--updates", 2, "--trl_path", trl_1_12, "--preload", "tests.support.second_device"]
    output = processes.python(processes.ROOT / "examples/benchmark.py", *options).stdout
    assert "as fast as TRL 1.12" in output and "bfloat16" in output
