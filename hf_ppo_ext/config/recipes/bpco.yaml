# BPCO (arXiv 2608.23566): one response to each prompt. docs/recipes.md says where this departs from the paper.
per_device_train_batch_size: 8
gradient_accumulation_steps: 8
num_mini_batches: 4
num_ppo_epochs: 1
learning_rate: 1.0e-6
max_grad_norm: 1.0
response_length: 256
temperature: 1.0
kl_coef: 0.0
save_value_model: true

policy_loss: dppo
cliprange: 0.2
whiten_advantages: false
lam_length_alpha: 0.4

# For rewards from 0 to 1
value_bounds: [0.0, 1.0]
lam_value: 1.0
value_learning_rate: 5.0e-6
value_warmup_steps: 15
