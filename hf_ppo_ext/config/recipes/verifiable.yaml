# A rule as the reward. A rule cannot be flattered, so there is no KL term and no reference to hold in memory.
per_device_train_batch_size: 8
gradient_accumulation_steps: 8
num_ppo_epochs: 4
learning_rate: 1.0e-6
max_grad_norm: 1.0
response_length: 256
temperature: 1.0
kl_coef: 0.0
cliprange_high: 0.28

# The critic starts first, learns faster, and learns the real returns.
value_warmup_steps: 3
value_learning_rate: 1.0e-5
lam_value: 1.0
lam_length_alpha: 0.5
save_value_model: true
