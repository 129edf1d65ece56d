# Qwen2.5-7B with LoRA on one 80 GB GPU: 64 episodes of 512 + 1,024 tokens.
#   hf-ppo train --config examples/recipes/lora_7b.yaml \
#       --reward_funcs my_rewards.exact_match --dataset_name PROMPTS --output_dir FOLDER
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
dtype: bfloat16
use_peft: true
lora_r: 16
lora_target_modules: [all-linear]
per_device_train_batch_size: 8
gradient_accumulation_steps: 8
max_prompt_length: 512
response_length: 1024
bf16: true
gradient_checkpointing: true
max_tokens_per_micro_batch: 12288
num_ppo_epochs: 2
max_grad_norm: 1.0
learning_rate: 1.0e-5
save_value_model: true
