"""Run the GPU tests and the benchmark, and write what happened to a Markdown file. Nothing is downloaded.

    pip install -e . pytest pytest-xdist && python examples/gpu_report.py

Each part has a time limit, and together those are under ten minutes. Other arguments go to benchmark.py. With
--trl_path that also times TRL 1.12.
"""

import argparse
import importlib.metadata
import os
import platform
import signal
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
PACKAGES = ["hf_ppo_ext", "torch", "transformers", "trl", "accelerate", "peft", "vllm", "flash_attn", "liger_kernel"]
TEST_SECONDS, BENCHMARK_SECONDS = 270, 300


def run(arguments, seconds):
    """The output of a Python command, and how it ended."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-u", *arguments], cwd=ROOT, **options) as process:
        try:
            return process.communicate(timeout=seconds)[0], "failed" if process.returncode else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # with the benchmark's workers
            return process.communicate()[0], f"stopped after {seconds} seconds"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default="outputs/gpu_report.md")
    parser.add_argument("--preload", help="a module for each process to import first, such as a device's plug-in")
    options, rest = parser.parse_known_args()
    if not (torch.cuda.is_available() or options.preload):
        parser.error("This needs CUDA.")
    plugin, preload = (["-p", options.preload], ["--preload", options.preload]) if options.preload else ([], [])
    engines = [] if "--engines" in rest else ["--engines", "builtin"]
    no_download = [] if any(word.startswith("--trl_path") for word in rest) else ["--no_trl"]
    parts = {
        "Tests": run(["-m", "pytest", *plugin, "-m", "gpu", "-n0", "--tb=short", "-rs", "tests/device"], TEST_SECONDS),
        "Benchmark": run(
            ["examples/benchmark.py", "--gpu", *rest, *preload, *no_download, *engines], BENCHMARK_SECONDS
        ),
    }
    installed = {each.name.lower().replace("-", "_"): each.version for each in importlib.metadata.distributions()}
    device = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}" if torch.cuda.is_available() else "no GPU"
    lines = [f"# {device}", "", "| package | version |", "|---|---|", f"| Python | {platform.python_version()} |"]
    lines += [f"| {name} | {installed[name]} |" for name in PACKAGES if name in installed]
    for title, (output, ending) in parts.items():
        lines += ["", f"## {title}: {ending}", "", "````text", output.strip(), "````"]
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(f"Wrote {options.output}:", ", ".join(f"{title.lower()} {ending}" for title, (_, ending) in parts.items()))
    sys.exit(any(ending != "passed" for _, ending in parts.values()))


if __name__ == "__main__":
    main()
