# SAO (arXiv 2607.07508): one response to each prompt. docs/recipes.md says where this departs from the paper.
per_device_train_batch_size: 8
gradient_accumulation_steps: 8
num_mini_batches: 2
num_ppo_epochs: 1
learning_rate: 1.0e-6
max_grad_norm: 1.0
response_length: 256
temperature: 1.0
kl_coef: 0.0
save_value_model: true

# A token counts while its ratio is between 0.7 and 6.
policy_loss: sao
cliprange: 0.3
cliprange_high: 5.0
lam_length_alpha: 1.5
max_staleness: 1
importance_weight_cap: 6.0

lam_value: 1.0
value_learning_rate: 5.0e-6
value_warmup_steps: 10
num_value_epochs: 2
freeze_value_attention: true
