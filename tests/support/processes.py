"""Real child processes."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def environment(*first_on_path, **variables):
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (*first_on_path, ROOT))), **variables}


def python(*arguments, env=None, cwd=None, timeout=600, check=True):
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, env=env or environment(), cwd=cwd, stdout=-1, stderr=-1, text=True) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        finally:
            process.terminate()  # which a launcher passes on to its workers
    assert not check or process.returncode == 0, output[-2000:] + errors[-6000:]
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def torchrun(*arguments, processes=2, **options):
    launcher = ["-m", "torch.distributed.run", f"--nproc_per_node={processes}", "--local_addr=127.0.0.1"]
    return python(*launcher, "--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0", *arguments, **options)
