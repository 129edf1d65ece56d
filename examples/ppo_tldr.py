"""PPO for summaries, on the prompts that are at most 512 tokens long. Takes the flags of TRL's ppo_tldr.py.

    python examples/ppo_tldr.py --dataset_name trl-lib/tldr --dataset_test_split validation \\
        --model_name_or_path EleutherAI/pythia-1b-deduped \\
        --sft_model_path cleanrl/EleutherAI_pythia-1b-deduped__sft__tldr \\
        --reward_model_path cleanrl/EleutherAI_pythia-1b-deduped__reward__tldr \\
        --stop_token eos --missing_eos_penalty 1.0 --eval_strategy steps --eval_steps 100 --output_dir outputs/tldr
"""

import rlhf_job
from datasets import load_dataset

MAX_PROMPT_TOKENS = 512


def main():
    script, args, model, tokenizer = rlhf_job.parse()

    def fit(prompts):
        return [len(ids) <= MAX_PROMPT_TOKENS for ids in tokenizer(prompts)["input_ids"]]

    def short_prompts(split):
        dataset = load_dataset(script.dataset_name, script.dataset_config, split=split)
        return dataset.filter(fit, input_columns="prompt", batched=True, num_proc=args.dataset_num_proc)

    with args.main_process_first():
        train_dataset = short_prompts(script.dataset_train_split)
        eval_dataset = None if args.eval_strategy == "no" else short_prompts(script.dataset_test_split)
    rlhf_job.train(script, args, model, tokenizer, train_dataset, eval_dataset)


if __name__ == "__main__":
    main()
