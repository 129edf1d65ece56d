"""Training against a real `vllm serve` on a CPU: `torchrun -m tests.support.server_job FOLDER URL`.

trl sends weights over NCCL, which needs CUDA. So here they go through a folder, and all else is as on a GPU.
"""

import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import save_file

from hf_ppo_ext.sampling import vllm as engines
from tests.support import engine_job, processes, tiny, tools

MAX_PROMPTS = 32
STOPS = tiny.WORDS[9:15]  # more than a server takes


@contextmanager
def serving(model):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model), "--host", "127.0.0.1"]
    command += ["--port", str(port), "--dtype", "float32", "--enforce-eager", "--gpu-memory-utilization", "0.1"]
    command += ["--logprobs-mode", "processed_logprobs", "--weight-transfer-config", '{"backend": "nccl"}']
    variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
    variables["VLLM_MAX_COMPLETION_PROMPTS"] = str(MAX_PROMPTS)
    with subprocess.Popen(command, env=processes.environment(**engine_job.VLLM_ON_A_CPU, **variables)) as server:
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def send_weights_through(folder):
    from trl.generation.vllm_client import VLLMClient

    def update(client, metadata, weights):
        time.sleep(1)  # a process that does not wait for the weights has sampled by then
        folder.mkdir(exist_ok=True)
        save_file({name: weight.clone() for name, weight in weights}, folder / "model.safetensors")
        request = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        client._post(f"{client.base_url}/collective_rpc", json=request)

    VLLMClient.init_communicator, VLLMClient.update_named_params = lambda *_, **__: None, update


def observe(folder, url):
    from trl.generation.vllm_client import VLLMClient

    served = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": url}
    trainer = tiny.trainer(folder, model=engine_job.policy(), stop_strings=STOPS, max_steps=3, **served)
    seen = {"responses": [ids.tolist() for ids in trainer.generate(tiny.ragged(MAX_PROMPTS + 3))]}
    trainer.train()
    seen["gaps"] = tiny.column(trainer, "sampling/logprob_gap_max")

    # One step ahead, with a tool that outlasts its timeout
    threads = []

    @tools.named_add
    def slow(a, b):
        time.sleep(60 if a == 3 else 0)
        return a + b

    def reward(completions):
        threads.append(threading.current_thread().name)
        return [len(messages) for messages in completions]

    model = engine_job.policy()
    model.lm_head.weight.data[len(tools.WORDS) :] = 0
    words = [*tools.WORDS, *tiny.WORDS[len(tools.WORDS) :]]
    tokenizer = tiny.tokenizer(words, chat_template=tools.CHAT_TEMPLATE, response_template=tools.RESPONSE_TEMPLATE)
    parts = {"model": model, "processing_class": tokenizer, "tools": [slow], "reward_funcs": reward}
    settings = {"max_staleness": 1, "max_steps": 3, "tool_timeout": 0.2, "per_device_train_batch_size": 12}
    ahead = tools.trainer(folder, temperature=2.0, response_length=40, **parts, **settings, **served)
    ahead.train()
    seen["ahead"] = {name: tiny.column(ahead, name) for name in ("sampling/logprob_gap_max", "tools/call_frequency")}
    seen["threads"], seen["sampled_here"] = threads, len(ahead.rollouts)

    seen["other config"] = engine_job.gaps(folder, model=engine_job.policy(**engine_job.OTHER_ROPE), **served)

    info = VLLMClient.get_server_info
    VLLMClient.get_server_info = lambda client: {
        "model_config": info(client)["model_config"] | {"logprobs_mode": "raw_logprobs"}
    }
    try:
        tiny.trainer(folder, model=engine_job.policy(), **served)
    except ValueError as error:
        seen["refusal"] = str(error)
    return seen


if __name__ == "__main__":
    folder, engines.MAX_PROMPTS = Path(sys.argv[1]), MAX_PROMPTS
    send_weights_through(folder / "weights")
    torch.save(observe(folder / "run", sys.argv[2]), folder / f"seen-{os.environ['RANK']}.pt")
