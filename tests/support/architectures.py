"""A tiny random model of any architecture, from its default config with the sizes cut down.

`python -m tests.support.architectures [TYPE ...]` runs `check` on those, or on every language model of transformers.
"""

import contextlib
import copy
import re
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from torch.testing import assert_close
from transformers.models.auto import modeling_auto as auto

from hf_ppo_ext import Critic
from tests.support import tiny

WRAPPED = (
    "gemma3",
    "gemma3n",
    "gemma4",
    "llama4",
    "llava",
    "mistral3",
    "qwen2_5_vl",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl",
)
ENCODER_DECODERS = ("bart", "mt5", "t5", "t5gemma")
SIZES = {
    32: "hidden_size n_embd d_model embed_dim dim emb_dim embedding_size out_hidden_size word_embed_proj_dim "
    "lru_width attention_hidden_size embedding_dim input_embedding_size output_embedding_size vocab_size "
    "vocab_size_per_layer_input decoder_vocab_size vision_output_dim projector_input_dim projector_output_dim "
    "mamba_d_ssm cross_attention_hidden_size",
    16: "intermediate_size ffn_dim d_ff n_inner dff encoder_ffn_dim decoder_ffn_dim moe_intermediate_size "
    "ffn_hidden_size shared_expert_intermediate_size intermediate_size_mlp shared_intermediate_size "
    "expert_ffn_hidden_size dim_ff dense_intermediate_size moe_shared_expert_intermediate_size kv_lora_rank "
    "q_lora_rank o_lora_rank block_ff_dim head_dim global_head_dim d_kv kv_channels v_head_dim qk_head_dim "
    "dim_head linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim index_head_dim swa_head_dim "
    "swa_v_head_dim linear_head_dim image_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input patch_size chunk_size "
    "mamba_chunk_size state_size mamba_d_state ssm_state_size laurel_rank",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num mm_tokens_per_image",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers depth "
    "num_blocks num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_key_value_heads num_kv_heads kv_n_heads num_global_key_value_heads "
    "linear_num_key_heads linear_num_value_heads num_experts_per_tok top_k_experts moe_k moe_topk moe_top_k "
    "num_experts_per_token mamba_n_heads mamba_num_heads index_n_heads linear_num_heads o_groups",
    1: "n_group n_groups topk_group first_k_dense_replace mamba_n_groups num_dense_layers",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    96: "max_position_embeddings n_positions max_seq_len original_max_position_embeddings",
}
SETTINGS = {name: size for size, names in SIZES.items() for name in names.split()}
SETTINGS |= {"unpadded_vocab_size": 32, "n_shared_experts": 1, "index_num_heads": 1, "adapter_in_dim": 32}
SETTINGS |= {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2, "decoder_start_token_id": 0}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
SPECIAL = {
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 4},
    "codegen": {"n_head": 4},
    "gemma3n_text": {"activation_sparsity_pattern": [0.0, 0.0]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "zaya": {"num_experts_per_tok": 1},
    "zamba2": {"attention_hidden_size": 64, "layers_block_type": ["mamba", "hybrid"], "hybrid_layer_ids": [1]},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "mamba2": {"num_heads": 4},
    "qwen2_5_vl_text": MROPE,
    "qwen3_vl_text": MROPE,
    "t5": {"decoder_start_token_id": 0},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
}


def shrunk(config):
    default, settings = config.to_dict(), {}
    layers = getattr(config, "num_hidden_layers", None) if "num_hidden_layers" in default else None
    for name, value in default.items():
        if name in config.sub_configs and hasattr(getattr(config, name), "sub_configs"):
            settings[name] = shrunk(getattr(config, name))
        elif name in SETTINGS and (
            isinstance(value, int) or re.search("heads|^head_dim|expert|top_k|pad_|start_", name)
        ):
            settings[name] = SETTINGS[name]
        elif isinstance(value, list) and len(value) == layers:  # two layers of different kinds, if it has those
            other = next((kind for kind in value if kind != value[0]), value[0])
            settings[name] = [SETTINGS[name]] * 2 if name in SETTINGS else [value[0], other]
    if "qk_rope_head_dim" in default and "head_dim" in settings:
        settings["head_dim"] = SETTINGS["qk_rope_head_dim"]
    if "is_decoder" in default and not config.is_encoder_decoder:
        settings["is_decoder"] = True
    return type(config)(**copy.deepcopy(settings | SPECIAL.get(config.model_type, {})))


def build(model_type):
    """The model, in the class that its checkpoints are published in."""
    config = shrunk(transformers.AutoConfig.for_model(model_type))
    kind = "ImageTextToText" if model_type in WRAPPED else "Seq2SeqLM" if model_type in ENCODER_DECODERS else "CausalLM"
    auto_class = getattr(transformers, f"AutoModelFor{kind}")
    with torch.device("meta"):
        size = auto_class.from_config(copy.deepcopy(config)).num_parameters()
    assert size < 2e7, f"{size} parameters"
    torch.manual_seed(0)
    return auto_class.from_config(config, dtype=torch.float32).eval()


def inputs_of(model, prompt, response):
    if model.config.is_encoder_decoder:
        start = getattr(model.config, "decoder_start_token_id", 2)
        return {"input_ids": torch.tensor([prompt]), "decoder_input_ids": torch.tensor([[start, *response]])}
    return {"input_ids": torch.tensor([prompt + response])}


def check(model, folder):
    """The first ratio is 1, both networks move, and both exports load and give the trained numbers."""
    settings = {"max_steps": 1, "response_length": 3, "num_ppo_epochs": 2, "logging_steps": 1, "learning_rate": 1e-3}
    settings["cliprange_value"] = 100.0  # or the new head alone could use up the update's range
    settings["reward_funcs"] = lambda prompts: [float(row) for row in range(len(prompts))]
    trainer = tiny.trainer(folder, model=model, train_dataset=tiny.prompts(4), save_value_model=True, **settings)
    before = tiny.weights(trainer.policy_model), tiny.weights(trainer.model.critic.backbone)
    trainer.train()
    [line] = tiny.logs(trainer)
    assert line["val/ratio_deviation"] < 1e-3 and abs(line["objective/kl"]) < 1e-3, line["val/ratio_deviation"]
    assert tiny.distance(before[0], trainer.policy_model) > 0
    assert tiny.distance(before[1], trainer.model.critic.backbone) > 0
    trainer.save_model()
    inputs = inputs_of(model, [7, 8, 9], [10, 11])
    with torch.no_grad():
        output, values = trainer.model.eval()(**inputs, use_cache=False)
        loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
        assert not report["missing_keys"]
        assert_close(loaded(**inputs, use_cache=False).logits, output.logits, atol=1e-5, rtol=1e-4)
    assert values[0, -1].item() != 0
    critic = Critic.from_pretrained(folder)
    critic.tokenizer = tiny.tokenizer()  # some families load their own kind of tokenizer whatever the files say
    assert_close(critic.score("w7 w8 w9", "w10 w11"), values[0, -1].tolist(), atol=1e-6, rtol=1e-3)
    return trainer


def outcome(model_type):
    try:
        model = build(model_type)
        with torch.no_grad():
            model(**inputs_of(model, [7, 8, 9], [10]), use_cache=False)
    except Exception as error:
        return "unbuilt", error
    with tempfile.TemporaryDirectory() as folder:
        try:
            tiny.trainer(folder, model=copy.deepcopy(model), save_value_model=True)
        except ValueError as error:
            return "refused", error
        except Exception as error:
            return "failed", error
        try:
            trainer = check(model, Path(folder))
        except Exception as error:
            return "failed", error
    return "passed", "" if tiny.sampler(trainer).engine.uses_generate else "own loop"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in sys.argv[1:] or sorted({*auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *WRAPPED, *ENCODER_DECODERS}):
        with contextlib.redirect_stdout(None):
            result, detail = outcome(name)
        print(result, name, " ".join(repr(detail).split())[:240], flush=True)
