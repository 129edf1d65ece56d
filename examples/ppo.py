"""PPO against a reward model, on a dataset with a `prompt` column. Takes the flags of TRL's ppo.py.

    python examples/ppo.py --dataset_name trl-internal-testing/descriptiveness-sentiment-trl-style \\
        --dataset_train_split descriptiveness --model_name_or_path EleutherAI/pythia-160m \\
        --reward_model_path YOUR_REWARD_MODEL --total_episodes 10000 --output_dir outputs/ppo
"""

import rlhf_job
from datasets import load_dataset

HELD_OUT = 100


def main():
    script, args, model, tokenizer = rlhf_job.parse()
    prompts = load_dataset(
        script.dataset_name, script.dataset_config, split=script.dataset_train_split, num_proc=args.dataset_num_proc
    )
    cut = len(prompts) - min(HELD_OUT, len(prompts) // 2)
    rlhf_job.train(script, args, model, tokenizer, prompts.take(cut), prompts.skip(cut))


if __name__ == "__main__":
    main()
