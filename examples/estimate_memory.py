"""Estimate the peak GPU memory of the two recipes for 80 GB, without a GPU or a download.

    python examples/estimate_memory.py

Weights, gradients, Adam's state and the sampling cache are counted. Each pass runs on fake tensors, which have shapes
and no data, and the bytes alive at once are tracked. CUDA's context, workspaces and fragmentation are not in it.
"""

import weakref
from pathlib import Path

import torch
import yaml
from peft import LoraConfig, get_peft_model
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, Qwen2Config

from hf_ppo_ext import PolicyAndValueWrapper
from hf_ppo_ext.forward import vocabulary_head
from hf_ppo_ext.forward.logits import fp32_logits
from hf_ppo_ext.forward.modes import ppo_mode
from hf_ppo_ext.forward.passes import forward_policy
from hf_ppo_ext.modeling.critics import Probe
from hf_ppo_ext.sampling.states import PackedCacheState
from hf_ppo_ext.types import TokenSequence

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
SHAPES = {"full_1.5b": (151_936, 1536, 8960, 12, 2), "lora_7b": (152_064, 3584, 18_944, 28, 4)}
GB = 1e9


class Peak(TorchDispatchMode):
    """Tracks the bytes of the storages that operators make."""

    def __init__(self, known):
        super().__init__()
        self.seen, self.live, self.most = {tensor.untyped_storage()._cdata for tensor in known}, 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if storage._cdata not in self.seen:
                self.seen.add(storage._cdata)
                self.live += storage.nbytes()
                weakref.finalize(storage, self.free, storage._cdata, storage.nbytes())
        self.most = max(self.most, self.live)
        return result

    def free(self, address, size):
        self.seen.discard(address)
        self.live -= size


def size(tensors):
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def estimate(name):
    recipe = yaml.safe_load((Path(__file__).parent / "recipes" / f"{name}.yaml").read_text())
    lora, sizes = recipe.get("use_peft", False), dict(zip(SIZES, SHAPES[name], strict=True))
    config = Qwen2Config(**sizes, num_hidden_layers=28, tie_word_embeddings=name == "full_1.5b")
    dtype = getattr(torch, recipe.get("dtype", "float32"))
    with torch.device("meta"):
        policy = AutoModelForCausalLM.from_config(config, dtype=dtype)
        if lora:
            adapter = LoraConfig(r=recipe["lora_r"], target_modules="all-linear", task_type="CAUSAL_LM")
            policy = get_peft_model(policy, adapter)
        networks = PolicyAndValueWrapper(policy, Probe(config.hidden_size))
    trained = [weight for weight in networks.parameters() if weight.requires_grad]
    reference = size(weight for weight in policy.parameters() if weight.requires_grad)
    weights = size({*policy.parameters(), *trained}) + reference
    resting = weights + 2 * size(trained)  # with Adam's two moments

    mode = FakeTensorMode(allow_non_fake_inputs=True)
    fakes = {}
    for module in networks.modules():
        for tensors in (module._parameters, module._buffers):
            for key, tensor in tensors.items():
                if tensor is not None:
                    with mode:
                        fake = torch.empty(tensor.shape, dtype=tensor.dtype, requires_grad=tensor.requires_grad)
                    tensors[key] = fakes.setdefault(tensor, fake)
    if recipe["gradient_checkpointing"]:
        networks.activation_checkpointing_enable()

    def peak(work, trains=False):
        for weight in networks.parameters():  # as in every micro-batch but the first
            weight.grad = torch.zeros_like(weight) if trains and weight.requires_grad else None
        with Peak(fakes.values()) as tracked, torch.set_grad_enabled(trains), ppo_mode(networks):
            with torch.autocast("cpu", torch.bfloat16):
                result = work()
            if trains:
                result.sum().backward()
        return resting + tracked.most + trains * size(trained)

    prompt, response = recipe["max_prompt_length"], recipe["response_length"]
    episodes = recipe["per_device_train_batch_size"] * recipe["gradient_accumulation_steps"]
    positions = range(prompt - 1, prompt + response - 1)
    sequences = [TokenSequence([1] * (prompt + response), positions, positions)] * episodes
    batch = sequences[: recipe["max_tokens_per_micro_batch"] // (prompt + response)]

    def sample():
        with fp32_logits(policy):
            return PackedCacheState(policy, [TokenSequence.after([row] * prompt) for row in range(episodes)], response)

    phases = {
        "sampling, with its whole cache": peak(sample),
        "scoring": peak(lambda: forward_policy(policy, batch, 1.0)),
        "the policy's pass": peak(lambda: forward_policy(policy, batch, 1.0).logprobs, trains=True),
        "a fused optimizer step": resting + size(trained),
    }
    print(
        f"{name}: weights {weights / GB:.1f} GB, gradients {size(trained) / GB:.1f}, Adam {2 * size(trained) / GB:.1f}"
    )
    for phase, total in phases.items():
        print(f"  {total / GB:5.1f} GB in all during {phase}")
    return max(phases.values()) / GB


if __name__ == "__main__":
    vocabulary_head.CPU_TILE = vocabulary_head.ACCELERATOR_TILE
    for name in SHAPES:
        print(f"  peak: {estimate(name):.1f} GB")
