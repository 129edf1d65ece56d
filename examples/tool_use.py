"""Learn to call a tool: say what is in a box, which only a look inside can tell.

    python examples/tool_use.py

The boxes are filled anew for each episode, so a guess is right 1 time in 8. A supervised warm-up shows a small random
model the form of a call, but its teacher mostly guesses, and opens a wrong box half of the time. PPO does the rest.
"""

import argparse
import itertools
import random

import torch
from word_models import word_model

from hf_ppo_ext import PPOConfig, PPOTrainer

NAMES = ["Ada", "Ben", "Cleo", "Dan", "Eva", "Finn", "Gus", "Hana", "Ivo", "Jo"]
BOXES = ["red", "green", "blue", "black", "white", "grey"]
THINGS = ["key", "coin", "map", "ring", "pen", "cup", "hat", "egg"]
VERBS = ["wants", "needs", "holds", "found"]
MARKUP = ["<unk>", "user", "assistant", "tool", "<call>", '{"name":"look","arguments":{', '"box":', "}}</call>"]

# A chat model comes with both templates: one writes messages, and the other reads the assistant's.
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} {% for call in m.tool_calls or [] %}"
    '<call> {"name":"{{ call.function.name }}","arguments":{ '
    '{% for key, value in call.function.arguments.items() %}"{{ key }}": {{ value | tojson }} {% endfor %}}}</call> '
    "{% endfor %}<eos> {% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
)
CALL = {"type": "function", "function": "{content}"}
RESPONSE_TEMPLATE = {
    "start_anchor": "assistant",
    "fields": {
        "tool_calls": {"open": "<call>", "close": "</call>", "repeats": True, "content": "json", "transform": CALL},
        "content": {"close": "<eos>", "content": "text"},
    },
}


class Shelf:
    def reset(self, **row):
        self.contents = dict(zip(BOXES, random.sample(THINGS, len(BOXES)), strict=True))

    def look(self, box: str) -> str:
        """Open a box, and say what is in it.

        Args:
            box: Its colour.
        """
        return self.contents[box]


def correct(completions, environments, box):
    answers = (messages[-1]["content"].strip() for messages in completions)
    return [float(said == shelf.contents[own]) for said, shelf, own in zip(answers, environments, box, strict=True)]


def demonstration(row):
    thing, box = random.choice(THINGS), row["box"] if random.random() < 0.4 else random.choice(BOXES)
    call = {"function": {"name": "look", "arguments": {"box": box}}}
    looking = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": thing}]
    return [*row["prompt"], *random.choice([[], [], looking]), {"role": "assistant", "content": thing}]


def warm_up(model, tokenizer, rows, steps=300):
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    for _ in range(steps):
        chats = [demonstration(row) for row in random.sample(rows, 32)]
        batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
        model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output_dir", default="outputs/tool_use")
    parser.add_argument("--updates", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    words = [*MARKUP, *NAMES, *VERBS, *BOXES, *THINGS, *(f'"{box}"' for box in BOXES)]
    model, tokenizer = word_model(words, options.seed)
    tokenizer.chat_template, tokenizer.response_template = CHAT_TEMPLATE, RESPONSE_TEMPLATE
    rows = [
        {"prompt": [{"role": "user", "content": f"{name} {verb} {box}"}], "box": box}
        for name, verb, box in itertools.product(NAMES, VERBS, BOXES)
    ]
    random.shuffle(rows)
    held_out, training = rows[:64], rows[64:]
    warm_up(model, tokenizer, training)

    args = PPOConfig(
        options.output_dir,
        max_steps=options.updates,
        per_device_train_batch_size=128,
        per_device_eval_batch_size=256,
        num_generations=4,
        max_tool_calling_iterations=1,
        response_length=16,
        temperature=1.0,
        learning_rate=1e-3,
        lam=1.0,
        num_ppo_epochs=2,
        max_grad_norm=1.0,
        kl_coef=0.0,
        generate_completions_steps=options.updates,
        save_strategy="no",
        disable_tqdm=True,
        seed=options.seed,
    )
    trainer = PPOTrainer(
        args,
        tokenizer,
        model,
        train_dataset=training,
        eval_dataset=held_out,
        reward_funcs=correct,
        environment_factory=Shelf,
    )
    before = trainer.evaluate()["eval_pass@1"]
    trainer.train()
    print(f"Right on held-out prompts: {before:.0%} before, {trainer.evaluate()['eval_pass@1']:.0%} after")


if __name__ == "__main__":
    main()
