# The package's recipe of this name. Any further setting here wins over it.
#   hf-ppo train --config examples/recipes/verifiable.yaml \
#       --model_name_or_path MODEL --reward_funcs my_rewards.exact_match --dataset_name PROMPTS --output_dir FOLDER
recipe: verifiable
