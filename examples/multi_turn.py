"""A loop of your own with `generate` and `step`: guess a number from 1 to 7 in three turns, with hints between.

    python examples/multi_turn.py

Guessing without the hints wins at most 3 games in 7. The hints come from the environment, so they are masked.
"""

import argparse
import random
from statistics import fmean

from word_models import word_model

from hf_ppo_ext import PPOConfig, PPOTrainer

NUMBERS = [str(number) for number in range(1, 8)]
TURNS, GAMES = 3, 128


def play(trainer, secrets):
    tokenizer = trainer.processing_class
    query = tokenizer.encode("guess")
    responses, masks, wins = [[] for _ in secrets], [[] for _ in secrets], [0.0 for _ in secrets]
    for _ in range(TURNS):
        playing = [game for game, won in enumerate(wins) if not won]
        guesses = trainer.generate([query + responses[game] for game in playing], max_new_tokens=1)
        for game, guess in zip(playing, guesses, strict=True):
            word, secret = tokenizer.decode(guess), secrets[game]
            wins[game] = float(word == secret)
            hint = (
                "right" if word == secret else "what" if word not in NUMBERS else "higher" if word < secret else "lower"
            )
            responses[game] += guess.tolist() + tokenizer.encode(hint)
            masks[game] += [1, 0]
    return [query] * len(secrets), responses, wins, masks


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output_dir", default="outputs/multi_turn")
    parser.add_argument("--updates", type=int, default=60)
    options = parser.parse_args()

    model, tokenizer = word_model([*NUMBERS, "guess", "higher", "lower", "right", "what"])
    args = PPOConfig(
        options.output_dir,
        max_steps=options.updates,
        per_device_train_batch_size=GAMES,
        response_length=2 * TURNS,
        temperature=1.0,
        learning_rate=1e-3,
        entropy_coef=0.05,
        kl_coef=0.0,
        logging_strategy="no",
        save_strategy="no",
    )
    trainer = PPOTrainer(args, tokenizer, model)
    rng, win_rates = random.Random(0), []
    for _ in range(options.updates):
        queries, responses, wins, masks = play(trainer, rng.choices(NUMBERS, k=GAMES))
        win_rates.append(trainer.step(queries, responses, wins, response_masks=masks)["objective/scores"])
    for response in responses[:5]:
        print(tokenizer.decode(response))
    print(f"Games won: {fmean(win_rates[:3]):.0%} in the first three updates, {fmean(win_rates[-3:]):.0%} in the last")


if __name__ == "__main__":
    main()
