# The package's recipe of this name. Any further setting here wins over it.
#   hf-ppo train --config examples/recipes/rlhf.yaml \
#       --model_name_or_path MODEL --reward_model_path REWARD_MODEL --dataset_name PROMPTS --output_dir FOLDER
recipe: rlhf
