# Classic RLHF: a learned reward model, and a KL penalty that adapts to keep the policy near its start.
per_device_train_batch_size: 8
gradient_accumulation_steps: 8
num_mini_batches: 2
learning_rate: 3.0e-6
max_grad_norm: 1.0
response_length: 128
missing_eos_penalty: 1.0
kl_coef: 0.05
kl_target: 6.0
max_approx_kl: 0.05
# Also for a critic that is a copy of the reward model, so that early tokens get their credit
lam: 1.0
save_value_model: true
