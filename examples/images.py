"""Teach SmolVLM-256M-Instruct to count drawn shapes, in under ten minutes on two CPU cores.

    python examples/images.py
    hf-ppo view outputs/images   # the episodes, with their images

The script draws its own pictures, so it downloads only the model. It needs the `vision` extra. It prints answers to
held-out pictures before and after training, and saves those pictures with their answers to `answers.png`.
"""

import argparse
import random
import re
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from PIL import Image, ImageDraw
from transformers import AutoProcessor

from hf_ppo_ext import PPOConfig, PPOTrainer

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "How many shapes are in the image? Answer with a number."
SIZE, CELL, MOST_SHAPES, SHOWN = 256, 64, 5, 10
COLOURS = ["red", "green", "blue", "orange", "purple", "black"]


def draw_shapes(count, rng):
    """Draw circles and squares in different cells of a grid, so that no two overlap."""
    picture = Image.new("RGB", (SIZE, SIZE), "white")
    pen, corners = ImageDraw.Draw(picture), range(0, SIZE, CELL)
    for left, top in rng.sample([(x, y) for x in corners for y in corners], count):
        width = rng.randint(34, 48)
        left, top = (start + rng.randint(4, CELL - width - 4) for start in (left, top))
        rng.choice([pen.ellipse, pen.rectangle])((left, top, left + width, top + width), fill=rng.choice(COLOURS))
    return picture


def make_dataset(size, rng):
    """Every row has the same question, so only its image tells the answer. All counts are equally common."""
    counts = [1 + row % MOST_SHAPES for row in range(size)]
    prompts = [[{"role": "user", "content": QUESTION}]] * size
    return Dataset.from_dict({"prompt": prompts, "image": [draw_shapes(n, rng) for n in counts], "count": counts})


def right_count(completions, count, **kwargs):
    """1 if the response has the right count as its only number, and otherwise 0."""
    numbers = (re.findall(r"\d+", message["content"]) for [message] in completions)
    return [float(found == [str(expected)]) for found, expected in zip(numbers, count, strict=True)]


def small_processor():
    """By default the processor cuts a picture into 17 tiles of 512 pixels. One tile of 256 pixels is enough here."""
    processor = AutoProcessor.from_pretrained(MODEL)
    processor.image_processor.do_image_splitting = False
    processor.image_processor.size.longest_edge = SIZE
    processor.image_processor.max_image_size = {"longest_edge": SIZE}
    processor.image_seq_len = 16
    return processor


def answer(trainer):
    """Return the likeliest answer to each held-out picture, and the share of right answers."""
    rows = trainer.generate_completions()
    answers = [row["model response"].removesuffix(trainer.processing_class.tokenizer.eos_token) for row in rows]
    return [text.strip() for text in answers], sum(row["score"] for row in rows) / len(rows)


def show(held_out, before, after, path):
    sheet = Image.new("RGB", (MOST_SHAPES * SIZE, SHOWN // MOST_SHAPES * (SIZE + 30)), "white")
    pen = ImageDraw.Draw(sheet)
    print("\nshapes  before  after")
    for place, (row, old, new) in enumerate(zip(held_out.take(SHOWN), before, after, strict=False)):
        print(f"{row['count']:6}  {old:7} {new}")
        left, top = place % MOST_SHAPES * SIZE, place // MOST_SHAPES * (SIZE + 30)
        sheet.paste(row["image"], (left, top))
        pen.rectangle((left, top, left + SIZE, top + SIZE + 30), outline="grey")
        pen.text((left + 10, top + SIZE + 2), f"before: {old}    after: {new}", fill="black", font_size=20)
    sheet.save(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output_dir", default="outputs/images")
    parser.add_argument("--updates", type=int, default=30)
    parser.add_argument("--learning_rate", type=float, default=3e-4)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    training, held_out = make_dataset(80, rng), make_dataset(50, rng)
    args = PPOConfig(
        options.output_dir,
        max_steps=options.updates,
        per_device_train_batch_size=16,
        per_device_eval_batch_size=25,
        response_length=3,
        stop_token="eos",
        num_ppo_epochs=1,
        learning_rate=options.learning_rate,
        kl_coef=0.0,
        num_sample_generations=0,
        num_completions_to_print=0,
        save_strategy="no",
        save_value_model=True,
        seed=options.seed,
    )
    trainer = PPOTrainer(
        args,
        small_processor(),
        MODEL,
        reward_funcs=right_count,
        train_dataset=training,
        eval_dataset=held_out,
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    before, accuracy_before = answer(trainer)
    trainer.train()
    after, accuracy_after = answer(trainer)
    trainer.save_model()
    show(held_out, before, after, Path(options.output_dir, "answers.png"))
    print(f"Right on {len(held_out)} held-out pictures: {accuracy_before:.0%} before, {accuracy_after:.0%} after")


if __name__ == "__main__":
    main()
