"""Plain-torch versions of the native ops that vLLM's CPU platform needs for a dense decoder. For tests only.

vLLM's own wheel has CUDA kernels only. Copy this file to site-packages/vllm/_C.py and _C_AVX2.py and _C_AVX512.py
(vLLM imports one of them, by CPU). Scheduler, paged cache, models, weight loaders, sampler and server stay vLLM's.
"""

from importlib.metadata import version

import torch

_library = torch.library.Library("_C", "FRAGMENT")


def _op(schema):
    def register(function):
        _library.define(function.__name__ + schema)
        _library.impl(function.__name__, function, "CompositeExplicitAutograd")

    return register


@_op("(int[] node_ids) -> ()")
def init_cpu_memory_env(node_ids):
    pass


@_op("(Tensor starts, Tensor positions, Tensor table, Tensor(a!) slots, int block_size) -> ()")
def compute_slot_mapping_kernel_impl(starts, positions, table, slots, block_size):
    request = torch.repeat_interleave(starts.diff().long())
    positions = positions[: len(request)]
    slots[: len(request)] = table[request, positions // block_size] * block_size + positions % block_size


@_op(
    "(int requests, int q_heads, int kv_heads, int head_dim, Tensor lengths, ScalarType dtype, Tensor starts,"
    " bool causal, int window, str isa, bool split, Tensor? dynamic_causal, str cache_dtype='auto') -> Tensor"
)
def get_scheduler_metadata(*args):
    return torch.empty(0)


@_op(
    "(Tensor key, Tensor value, Tensor(a!) keys, Tensor(b!) values, Tensor slots, str isa, float k_scale=1.0,"
    " float v_scale=1.0, str cache_dtype='auto') -> ()"
)
def cpu_attn_reshape_and_cache(key, value, keys, values, slots, *rest):
    rows = (slots[: len(key)] >= 0).nonzero()[:, 0]
    block, offset = slots[rows] // keys.size(2), slots[rows] % keys.size(2)
    keys[block, :, offset], values[block, :, offset] = key[rows], value[rows]


@_op(
    "(Tensor query, Tensor keys, Tensor values, Tensor(a!) out, Tensor starts, Tensor lengths, float scale,"
    " bool causal, Tensor? alibi, int window, Tensor table, float softcap, Tensor metadata, Tensor? sinks,"
    " Tensor? dynamic_causal, float k_scale=1.0, float v_scale=1.0, str cache_dtype='auto') -> ()"
)
def cpu_attention_with_kv_cache(
    query, keys, values, out, starts, lengths, scale, causal, alibi, window, table, softcap, metadata, sinks, *rest
):
    assert causal and alibi is None and sinks is None and not softcap and window == -1, "plain causal attention only"
    starts = starts.tolist()
    for i, length in enumerate(lengths.tolist()):
        rows, blocks = slice(starts[i], starts[i + 1]), table[i, : -(-length // keys.size(2))].long()
        q = query[rows].transpose(0, 1).float()
        k, v = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].float() for cache in (keys, values))
        mask = torch.ones(q.size(1), length, dtype=torch.bool).tril(length - q.size(1))
        attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        out[rows] = attended.transpose(0, 1)


@_op("(Tensor logits, Tensor seeds) -> Tensor")
def fused_gumbel_argmax(logits, seeds):
    generators = (torch.Generator().manual_seed(seed) for seed in seeds.tolist())
    return torch.cat(
        [torch.multinomial(p, 1, generator=g) for p, g in zip(logits.softmax(-1), generators, strict=True)]
    )


@_op("(Tensor logits) -> Tensor")
def greedy_argmax(logits):
    return logits.argmax(-1)


@_op(
    "(Tensor positions, Tensor(a!) query, Tensor(b!)? key, int head_size, Tensor cos_sin, bool neox,"
    " int offset=0, bool inverse=False) -> ()"
)
def rotary_embedding(positions, query, key, head_size, cos_sin, neox, offset=0, inverse=False):
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    assert not offset and not inverse
    q, k = RotaryEmbedding.forward_static(positions, query, key, head_size, cos_sin.size(-1), cos_sin, neox)
    query.copy_(q)
    if key is not None:
        key.copy_(k)


# Looked up when a layer is built, but never called on x86, where vLLM uses its own torch versions.
for _name in ["silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu_new", "gelu_fast", "gelu_quick"]:
    _library.define(f"{_name}(Tensor(a!) out, Tensor input) -> ()")

if version("vllm") == "0.32.0":  # its no-Triton fallback expects a block_size argument that the caller no longer passes
    from vllm.utils import cpu_triton_utils

    def _slot_mapping(tokens, max_tokens, starts, positions, table, stride, slots, block_size, *rest):
        torch.ops._C.compute_slot_mapping_kernel_impl(starts, positions, table, slots, block_size)

    cpu_triton_utils._compute_slot_mapping_kernel_impl.__code__ = _slot_mapping.__code__  # already registered by now
