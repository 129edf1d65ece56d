# A rule as the reward. A rule cannot be flattered, so there is no KL term and no reference to hold in memory.
per_device_train_batch_size: 8
gradient_accumulation_steps: 8
learning_rate: 1.0e-6
max_grad_norm: 1.0
response_length: 256
temperature: 1.0
kl_coef: 0.0
save_value_model: true
