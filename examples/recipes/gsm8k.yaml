# Grade-school maths, checked by trl's accuracy_reward. It needs the `math` extra.
#   hf-ppo train --config examples/recipes/gsm8k.yaml \
#       --model_name_or_path MODEL --dataset_name train.jsonl --eval_dataset_name test.jsonl --output_dir FOLDER
# A row has a `prompt`, and an `answer` that is the bare number.
rename_columns:
  answer: solution
system_prompt: Solve the problem step by step, and put the final number in \boxed{}.
reward_funcs:
  - accuracy_reward
do_eval: true
eval_temperature: 0.0

per_device_train_batch_size: 8
gradient_accumulation_steps: 8
num_generations: 4
num_ppo_epochs: 2
learning_rate: 1.0e-6
max_grad_norm: 1.0
response_length: 512
temperature: 1.0
kl_coef: 0.0
cliprange_high: 0.28
