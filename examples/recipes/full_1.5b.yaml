# Qwen2.5-1.5B in full, with the default critic, on one 80 GB GPU: 64 episodes of 512 + 1,024 tokens.
#   hf-ppo train --config examples/recipes/full_1.5b.yaml \
#       --reward_funcs my_rewards.exact_match --dataset_name PROMPTS --output_dir FOLDER
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
per_device_train_batch_size: 8
gradient_accumulation_steps: 8
max_prompt_length: 512
response_length: 1024
bf16: true
gradient_checkpointing: true
max_tokens_per_micro_batch: 12288
num_ppo_epochs: 2
max_grad_norm: 1.0
learning_rate: 1.0e-6
save_value_model: true
# vLLM gives its memory back while the policy trains.
use_vllm: true
vllm_enable_sleep_mode: true
vllm_max_model_length: 1536
