"""Judge a critic of the sentiment task: does following it beat plain sampling on the true reward?

python examples/sentiment.py
python examples/fit_critic.py
python examples/guided_generation.py
"""

import argparse
import statistics
import time

from sentiment import RESPONSE_LENGTH, REWARD, prompt_sets
from transformers import AutoModelForCausalLM, pipeline

from hf_ppo_ext import Critic


def interval(samples):
    """The mean and its 95% confidence interval, by the normal approximation."""
    mean, margin = statistics.fmean(samples), 1.96 * statistics.stdev(samples) / len(samples) ** 0.5
    return f"{mean:.3f} ({mean - margin:.3f} to {mean + margin:.3f})"


def print_times(critic, policy, prompts):
    critic.tokenizer.eos_token = policy.generation_config.eos_token_id = None  # so that no response ends early
    for length in (RESPONSE_LENGTH, 5 * RESPONSE_LENGTH, 10 * RESPONSE_LENGTH):
        times = []
        for seed in range(3):
            start = time.perf_counter()
            critic.generate(policy, prompts, max_new_tokens=length, seed=seed)
            times.append(time.perf_counter() - start)
        print(f"{length} tokens: {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", default="outputs/sentiment")
    parser.add_argument("--policy", help="its id or folder, if it is not in --folder")
    parser.add_argument("--samples_per_prompt", type=int, default=2)
    parser.add_argument("--num_candidates", type=int, default=4)
    parser.add_argument("--time", action="store_true", help="also time responses of 1, 5 and 10 times the length")
    options = parser.parse_args()

    policy = AutoModelForCausalLM.from_pretrained(options.policy or options.folder)
    critic = Critic.from_pretrained(options.folder, batch_size=100)
    held_out = prompt_sets()[1]
    prompts = list(held_out["prompt"])
    classifier = pipeline("text-classification", model=REWARD, top_k=None, batch_size=50)

    def rewards(num_candidates):
        """The mean true reward of each prompt. With one candidate there is no choice, so that is plain sampling."""
        repeated = prompts * options.samples_per_prompt
        responses = critic.generate(
            policy, repeated, max_new_tokens=RESPONSE_LENGTH, num_candidates=num_candidates, seed=0
        )
        results = classifier([prompt + response for prompt, response in zip(repeated, responses, strict=True)])
        positive = [next(item["score"] for item in result if item["label"] == "POSITIVE") for result in results]
        return [statistics.fmean(positive[index :: len(prompts)]) for index in range(len(prompts))]

    plain, guided = rewards(1), rewards(options.num_candidates)
    print(f"Mean positive probability on {len(prompts)} held-out prompts, with 95% intervals")
    print(f"  plain sampling  {interval(plain)}")
    print(f"  guided          {interval(guided)}")
    print(f"  difference      {interval([after - before for before, after in zip(plain, guided, strict=True)])}")
    if options.time:
        print_times(critic, policy, prompts[:4])


if __name__ == "__main__":
    main()
