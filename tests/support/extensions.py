"""The trainers of docs/extending.md, and what their maths says that one step does."""

import random
import re

import torch

from tests.support import processes, tiny

PAGE = (processes.ROOT / "docs/extending.md").read_text("utf-8").split("## Your own loop")[0]
SNIPPETS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
QUERIES, RESPONSES = tiny.ragged(6), tiny.ragged(6, seed=2, longest=5)
SCORES, RATE, CLIP = [0.0, 3.0, 1.0, -2.0, 0.5, 2.0], 0.05, 0.05
SETTINGS = {
    "GSPOTrainer": {"num_ppo_epochs": 2, "loss_aggregation": "sequence-mean", "lam": 1.0},
    "BaselineTrainer": {"num_ppo_epochs": 1},
    "PretrainingMixTrainer": {"num_ppo_epochs": 1, "loss_aggregation": "sequence-mean", "lam": 1.0},
}
TEXTS = tiny.ragged(3, seed=5, shortest=3)
KEYWORDS = {"PretrainingMixTrainer": {"texts": [tiny.text(ids) for ids in TEXTS], "lm_coef": 0.5}}


def stepped(name, folder, share=slice(None)):
    """The policy's weights and the metrics after one update on `share` of the episodes, in micro-batches of two."""
    classes = {}
    for snippet in SNIPPETS:
        exec(snippet, classes)
    settings = {**tiny.SGD, **SETTINGS[name], "kl_coef": 0.0, "cliprange": CLIP, "per_device_train_batch_size": 2}
    parts = {"value_model": tiny.classifier(), **KEYWORDS.get(name, {})}
    trainer = classes[name](tiny.settings(folder, **settings), tiny.tokenizer(), tiny.policy(), **parts)
    metrics = trainer.step(QUERIES[share], RESPONSES[share], SCORES[share])
    return tiny.weights(trainer.policy_model), metrics


def by_hand(name):
    """The same from unbatched passes through the models' own `forward`."""
    policy, critic, pairs = tiny.policy(), tiny.classifier(), list(zip(QUERIES, RESPONSES, strict=True))
    values = [tiny.plain_values(critic, q + r)[len(q) - 1 : -1].detach() for q, r in pairs]
    if name == "BaselineTrainer":
        values = [row[:1].expand_as(row) for row in values]
    raw = torch.cat([score - row for score, row in zip(SCORES, values, strict=True)])
    advantages = ((raw - raw.mean()) / raw.std()).split([len(response) for response in RESPONSES])
    old = [tiny.plain_logprobs(policy, *pair, 0.7).detach() for pair in pairs]
    optimizer = torch.optim.SGD(policy.parameters(), RATE)
    for _ in range(SETTINGS[name]["num_ppo_epochs"]):
        new = [tiny.plain_logprobs(policy, *pair, 0.7) for pair in pairs]
        if name == "BaselineTrainer":
            loss = -(torch.cat(advantages) * torch.cat(new)).mean()
        elif name == "PretrainingMixTrainer":
            texts = [random.Random(f"0 {query} {response}").choice(TEXTS) for query, response in pairs]
            lm_loss = -torch.stack([tiny.plain_logprobs(policy, ids[:1], ids[1:]).mean() for ids in texts]).mean()
            loss = (
                0.5 * lm_loss - torch.stack([(a * now).mean() for a, now in zip(advantages, new, strict=True)]).mean()
            )
        else:
            ratios = torch.stack([(now - then).mean().exp() for now, then in zip(new, old, strict=True)])
            means = torch.stack([row.mean() for row in advantages])
            loss = -torch.minimum(ratios * means, ratios.clamp(1 - CLIP, 1 + CLIP) * means).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return tiny.weights(policy)
