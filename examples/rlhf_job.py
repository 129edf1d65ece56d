"""What ppo.py and ppo_tldr.py share: the flags of TRL's scripts, and a run against a reward model."""

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from trl import ModelConfig, ScriptArguments, TrlParser, get_peft_config, get_quantization_config

from hf_ppo_ext import PPOConfig, PPOTrainer


def parse():
    script, args, model = TrlParser((ScriptArguments, PPOConfig, ModelConfig)).parse_args_and_config()
    if script.dataset_streaming or script.ignore_bias_buffers:
        raise SystemExit("These scripts take neither --dataset_streaming nor --ignore_bias_buffers.")
    # As in TRL, --model_name_or_path names the tokenizer and --sft_model_path the policy. One of them is enough.
    if model.model_name_or_path and args.sft_model_path == PPOConfig.sft_model_path:
        args.sft_model_path = model.model_name_or_path
    tokenizer = AutoTokenizer.from_pretrained(model.model_name_or_path or args.sft_model_path)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})  # not EOS, so that a text's response ends only by --stop_token
    return script, args, model, tokenizer


def train(script, args, model, tokenizer, train_dataset, eval_dataset):
    loading = {
        "revision": model.model_revision,
        "attn_implementation": model.attn_implementation,
        "dtype": model.dtype if model.dtype in ("auto", None) else getattr(torch, model.dtype),
    }
    if quantization := get_quantization_config(model):
        loading |= {"quantization_config": quantization, "device_map": {"": args.device}}
    args.keep_model_dtype |= model.dtype != "float32" and not model.use_peft
    trainer = PPOTrainer(
        args,
        tokenizer,
        AutoModelForCausalLM.from_pretrained(args.sft_model_path, **loading),
        reward_model=AutoModelForSequenceClassification.from_pretrained(
            args.reward_model_path, num_labels=1, **loading
        ),
        train_dataset=train_dataset.select_columns("prompt"),
        eval_dataset=eval_dataset and eval_dataset.select_columns("prompt"),
        peft_config=get_peft_config(model),
    )
    trainer.create_model_card(dataset_name=script.dataset_name)
    trainer.train()
    trainer.save_model()
    trainer.generate_completions()
