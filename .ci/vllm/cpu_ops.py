"""Plain-torch versions of the native ops that vLLM's CPU platform needs for a decoder. For tests only.

vLLM's own wheel has CUDA kernels only. Copy this file to site-packages/vllm/_C.py and _C_AVX2.py and _C_AVX512.py
(vLLM imports one of them, by CPU). Scheduler, paged cache, models, weight loaders, sampler and server stay vLLM's.
"""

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


# The model runner's bookkeeping. `requests` maps each row of the batch to the row that holds that request's state, and
# `starts` says where each row's tokens begin in the flat batch.


def _spans(requests, starts):
    """Yield each request's row in the state, and the slice of its tokens in the batch."""
    starts = starts.tolist()
    for row, request in enumerate(requests.tolist()):
        yield request, slice(starts[row], starts[row + 1])


@_op("(Tensor table, Tensor(a!) out, Tensor requests, Tensor num_blocks, int rows) -> ()")
def gather_block_table_cpu(table, out, requests, num_blocks, rows):
    for row, request in enumerate(requests.tolist()):
        out[row, : num_blocks[request]] = table[request, : num_blocks[request]]


@_op(
    "(Tensor table, Tensor(a!) slots, Tensor requests, Tensor starts, Tensor positions, int block_size, bool enabled,"
    " int padding) -> ()"
)
def compute_slot_mapping_cpu(table, slots, requests, starts, positions, block_size, enabled, padding):
    slots.fill_(padding)
    for request, span in _spans(requests, starts) if enabled else ():
        slots[span] = table[request, positions[span] // block_size] * block_size + positions[span] % block_size


@_op(
    "(Tensor(a!) ids, Tensor next_ids, Tensor requests, Tensor starts, Tensor all_ids, Tensor prompt_lengths,"
    " Tensor computed) -> ()"
)
def prepare_prefill_inputs_cpu(ids, next_ids, requests, starts, all_ids, prompt_lengths, computed):
    for request, span in _spans(requests, starts):
        if computed[request] < prompt_lengths[request]:
            ids[span] = all_ids[request, computed[request] :][: span.stop - span.start]


@_op("(Tensor requests, Tensor starts, Tensor computed, Tensor(a!) positions, Tensor(b!) lengths) -> ()")
def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for row, (request, span) in enumerate(_spans(requests, starts)):
        positions[span] = computed[request] + torch.arange(span.stop - span.start)
        lengths[row] = computed[request] + span.stop - span.start


@_op(
    "(Tensor(a!) positions, Tensor in_prompts, Tensor shifts, Tensor requests, Tensor starts, Tensor prompt_lengths,"
    " Tensor computed) -> ()"
)
def prepare_mrope_positions_cpu(positions, in_prompts, shifts, requests, starts, prompt_lengths, computed):
    for request, span in _spans(requests, starts):
        places = computed[request] + torch.arange(span.stop - span.start)
        own = in_prompts.unflatten(0, (-1, len(positions)))[request][:, places]
        positions[:, span] = torch.where(places < prompt_lengths[request], own, places + shifts[request])


@_op(
    "(Tensor(a!) ids, Tensor requests, Tensor last_ids, Tensor starts, Tensor lengths, Tensor prompt_lengths,"
    " Tensor? drafts, Tensor logit_starts, int num_logits, int new_tokens) -> Tensor"
)
def combine_sampled_and_draft_tokens_cpu(
    ids, requests, last_ids, starts, lengths, prompt_lengths, drafts, logit_starts, num_logits, new_tokens
):
    assert num_logits == len(requests), "no speculative decoding"
    ends, is_decoding = starts[1 : len(requests) + 1].long() - 1, lengths[: len(requests)] > prompt_lengths[requests]
    ids[ends[is_decoding]] = last_ids.flatten()[requests[is_decoding]].to(ids.dtype)
    return ends


@_op(
    "(Tensor requests, Tensor(a!) computed, Tensor(b!) last_ids, Tensor? counts, Tensor sampled, Tensor num_sampled,"
    " Tensor num_rejected, Tensor? starts, Tensor(c!) all_ids, Tensor(d!) lengths) -> ()"
)
def post_update_cpu(requests, computed, last_ids, counts, sampled, num_sampled, num_rejected, starts, all_ids, lengths):
    for row, (request, span) in enumerate(_spans(requests, starts)):  # `counts` serves penalties, which no test uses
        computed[request] += span.stop - span.start
        if num_sampled[row]:
            last_ids[request] = all_ids[request, lengths[request]] = sampled[row, 0]
            lengths[request] += 1


@_op(
    "(Tensor logits, Tensor requests, Tensor temperatures, Tensor seeds, Tensor positions, bool applies_temperature,"
    " bool is_drafting, bool in_fp64) -> Tensor"
)
def gumbel_sample_cpu(logits, requests, temperatures, seeds, positions, applies_temperature, is_drafting, in_fp64):
    tokens = logits.argmax(dim=-1)
    for row, request in enumerate(requests.tolist()):
        if temperature := temperatures[request].item():
            generator = torch.Generator().manual_seed(hash((seeds[request].item(), positions[row].item())))
            probabilities = (logits[row].float() / (temperature if applies_temperature else 1)).softmax(dim=-1)
            tokens[row] = probabilities.multinomial(1, generator=generator)[0]
    return tokens


@_op(
    "(Tensor(a!) logits, Tensor requests, Tensor positions, Tensor num_allowed, Tensor allowed, Tensor num_biased,"
    " Tensor biased, Tensor biases, Tensor min_lengths, Tensor num_stops, Tensor restores, Tensor stops,"
    " bool checks) -> ()"
)
def apply_logit_bias_cpu(logits, requests, positions, num_allowed, allowed, num_biased, biased, biases, *rest):
    for row, request in enumerate(requests.tolist()):
        logits[row, biased[request, : num_biased[request]].long()] += biases[request, : num_biased[request]]


# The model's layers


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


@_op("(Tensor weight, Tensor(a!) out, str isa) -> ()")
def prepack_moe_weight(weight, out, isa):
    out.copy_(weight)


@_op(
    "(Tensor(a!) out, Tensor hidden, Tensor w13, Tensor w2, Tensor? w13_bias, Tensor? w2_bias, Tensor shares,"
    " Tensor experts, bool is_weighted, str activation, str isa) -> ()"
)
def cpu_fused_moe(out, hidden, w13, w2, w13_bias, w2_bias, shares, experts, is_weighted, activation, isa):
    assert activation == "silu" and w13_bias is None and w2_bias is None and not is_weighted, "plain experts only"
    gate, up = torch.einsum("th,teih->tei", hidden, w13[experts.long()]).chunk(2, dim=-1)
    outputs = torch.einsum("tei,tehi->teh", torch.nn.functional.silu(gate) * up, w2[experts.long()])
    out.copy_((outputs * shares[..., None]).sum(dim=1))


# Looked up when a layer is built, but never called on x86, where vLLM uses its own torch versions.
for _name in ["silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu_new", "gelu_fast", "gelu_quick"]:
    _library.define(f"{_name}(Tensor(a!) out, Tensor input) -> ()")
