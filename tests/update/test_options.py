"""Each training option against an update written out with plain forward passes."""

import pytest
import torch

from hf_ppo_ext import AutoModelForCausalLMWithValueHead
from tests.support import tiny

QUERIES = [[7, 8], [9], [10, 11, 12]]
RESPONSES = [[13, tiny.EOS], [14, 15, 16, 17, 18, 19], [20, 21, 22, tiny.EOS]]
SCORES = [1.0, -2.0, 0.5]
RATE = 0.1


def written_out(args):
    policy, reference, critic = tiny.policy(), tiny.policy(seed=3), tiny.classifier()
    pairs = list(zip(QUERIES, RESPONSES, strict=True))

    def read(model):
        logits = [model(torch.tensor([q + r])).logits[0, len(q) - 1 : -1] / args.temperature for q, r in pairs]
        choices = [torch.distributions.Categorical(logits=row) for row in logits]
        return [c.log_prob(torch.tensor(r)) for c, r in zip(choices, RESPONSES, strict=True)], [
            c.entropy() for c in choices
        ]

    def values():
        return [tiny.plain_values(critic, q + r)[len(q) - 1 :][: args.response_length] for q, r in pairs]

    def gae(rewards, values, lam):
        deltas = rewards + args.gamma * torch.cat([values[1:], torch.zeros(1)]) - values
        return torch.tensor(
            [sum((args.gamma * lam) ** k * d for k, d in enumerate(deltas[t:])) for t in range(len(deltas))]
        )

    def mean(rows):
        return (
            torch.cat(rows).mean() if args.loss_aggregation == "token-mean" else sum(r.mean() for r in rows) / len(rows)
        )

    with torch.no_grad():
        old, ref, old_values = read(policy)[0], read(reference)[0], values()
    scores = torch.tensor(SCORES)
    scores = (scores - scores.mean()) / scores.std() if args.normalize_scores else scores
    scores = scores.clamp(-args.score_clip, args.score_clip) if args.score_clip else scores
    advantages, returns = [], []
    for row, response in enumerate(RESPONSES):
        gap, rewards = ref[row] - old[row], torch.zeros(len(old_values[row]))
        rewards[: len(response)] = -args.kl_coef * (gap**2 / 2 if args.kl_estimator == "k2" else -gap)
        rewards[-1] += scores[row]
        lam = max(0, 1 - 1 / (args.lam_length_alpha * len(response))) if args.lam_length_alpha else args.lam
        baseline = old_values[row].clamp(*args.value_bounds or (None, torch.inf))
        advantages.append(gae(rewards, baseline, lam)[: len(response)])
        returns.append(gae(rewards, baseline, args.lam_value or args.lam) + baseline)
    for name, weight in critic.named_parameters():
        weight.requires_grad_(not (args.freeze_value_attention and "self_attn" in name))
    if args.whiten_advantages:
        advantages = [(row - torch.cat(advantages).mean()) / torch.cat(advantages).std() for row in advantages]

    optimizer = torch.optim.SGD(
        [{"params": policy.parameters()}, {"params": critic.parameters(), "lr": args.value_learning_rate or RATE}], RATE
    )
    for _ in range(args.num_ppo_epochs):
        (new, entropy), new_values, policy_losses, value_losses = read(policy), values(), [], []
        for row, advantage in enumerate(advantages):
            ratio, gap = (new[row] - old[row]).exp(), ref[row] - new[row]
            if args.importance_sampling_level == "sequence":
                ratio = ratio.detach().prod() ** (1 / len(ratio)) * new[row].exp() / new[row].exp().detach()
            gain = torch.min(
                ratio * advantage,
                ratio.clamp(1 - args.cliprange, 1 + (args.cliprange_high or args.cliprange)) * advantage,
            )
            gain = (
                torch.where(advantage < 0, torch.max(gain, args.dual_clip * advantage), gain)
                if args.dual_clip
                else gain
            )
            if args.policy_loss == "cispo":
                gain = ratio.detach().clamp(max=1 + args.cliprange) * advantage * new[row]
            elif args.policy_loss != "clip":
                change = new[row].exp() - old[row].exp()
                kept = {"sao": (ratio - 1).abs() < args.cliprange, "dppo": change * advantage.sign() <= args.cliprange}
                gain = kept[args.policy_loss] * ratio.detach() * advantage * new[row]
            policy_losses.append(-gain - args.entropy_coef * entropy[row] + args.kl_loss_coef * (gap.exp() - 1 - gap))
            near = old_values[row] + (new_values[row] - old_values[row]).clamp(
                -args.cliprange_value, args.cliprange_value
            )
            value_losses.append(torch.max((new_values[row] - returns[row]) ** 2, (near - returns[row]) ** 2) / 2)
        optimizer.zero_grad()
        ((0 if args.value_warmup_steps else mean(policy_losses)) + args.vf_coef * mean(value_losses)).backward()
        for network in (policy, critic):
            torch.nn.utils.clip_grad_norm_(network.parameters(), args.max_grad_norm or torch.inf)
        optimizer.step()
    return torch.nn.ModuleDict({"policy": policy, "value_model": critic})


def stepped(tmp_path, **options):
    parts = {"ref_model": tiny.policy(seed=3), "value_model": tiny.classifier(), "per_device_train_batch_size": 2}
    trainer = tiny.trainer(tmp_path, **{**parts, **tiny.SGD, "learning_rate": RATE, "num_ppo_epochs": 3, **options})
    trainer.step(QUERIES, RESPONSES, SCORES)
    return trainer


OPTIONS = [
    {"temperature": 1.3},
    {"kl_coef": 0.3},
    {"kl_estimator": "k2"},
    {"kl_loss_coef": 0.01},
    {"gamma": 0.9},
    {"lam": 0.5},
    {"lam_value": 0.5},
    {"lam_length_alpha": 0.4},
    {"cliprange": 0.6},
    {"cliprange_high": 1.5},
    {"cliprange_value": 0.01},
    {"dual_clip": 1.01},
    {"entropy_coef": 0.1},
    {"vf_coef": 0.02},
    {"loss_aggregation": "sequence-mean"},
    {"normalize_scores": True},
    {"score_clip": 0.7},
    {"max_grad_norm": 0.5},
    {"value_learning_rate": 0.02},
    {"value_warmup_steps": 1},
    {"whiten_advantages": False},
    {"policy_loss": "sao"},
    {"policy_loss": "dppo"},
    {"policy_loss": "cispo"},
    {"importance_sampling_level": "sequence"},
    {"value_bounds": [-0.2, 0.1]},
    {"freeze_value_attention": True},
]


@pytest.mark.parametrize("option", OPTIONS, ids=str)
@pytest.mark.filterwarnings("ignore:Returns reach from")
def test_option_has_its_written_out_effect(option, tmp_path):
    trainer = stepped(tmp_path, **option)
    assert tiny.distance(trainer, written_out(trainer.args)) < 2e-5
    assert tiny.distance(trainer, stepped(tmp_path)) > 2e-4


@pytest.mark.parametrize(
    "option", [*OPTIONS[3:], {"max_approx_kl": 1e-3}, {"kl_target": 0.1, "kl_horizon": 8}], ids=str
)
@pytest.mark.filterwarnings("ignore:Returns reach from")
@pytest.mark.slow
def test_option_resumes_exactly(option, tmp_path):
    settings = {**option, "max_steps": 3, "save_steps": 1, "num_ppo_epochs": 3}
    whole = tiny.trained(tmp_path, **settings)
    resumed = tiny.trained(tmp_path, resume_from_checkpoint=str(tmp_path / "checkpoint-1"), **settings)
    assert tiny.distance(whole, resumed) == 0
    assert tiny.logs(whole) == tiny.logs(resumed)


def test_an_early_stop_makes_the_step_that_measured_it_the_last(tmp_path):
    stopped = stepped(tmp_path, max_approx_kl=1e-6, num_ppo_epochs=5)
    assert tiny.column(stopped, "optimizer_steps") == [2]
    assert tiny.distance(stopped, stepped(tmp_path, num_ppo_epochs=2)) == 0


@pytest.mark.parametrize("shared", [False, True])
def test_warm_up_runs_no_policy_backward_pass(shared, tmp_path):
    policy, gradients = tiny.policy(), []
    policy.model.norm.weight.register_hook(gradients.append)
    model = AutoModelForCausalLMWithValueHead(policy) if shared else policy
    trainer = tiny.trainer(tmp_path, model=model, value_warmup_steps=2, max_steps=3, weight_decay=0.1)
    critic = tiny.weights(trainer.value_model)
    for _ in range(2):
        trainer.step(QUERIES, RESPONSES, SCORES)
    assert (gradients, tiny.distance(policy, tiny.policy())) == ([], 0)
    assert tiny.distance(trainer.value_model, critic) > 0
    trainer.step(QUERIES, RESPONSES, SCORES)
    assert gradients and tiny.distance(policy, tiny.policy()) > 0


def test_a_lora_critic_trains_its_adapter_and_head_alone(tmp_path):
    trainer = tiny.trainer(tmp_path, value_peft_config=tiny.lora())
    before = tiny.weights(trainer.value_model)
    trainer.train()
    moved = [name for name, weight in trainer.value_model.state_dict().items() if not weight.equal(before[name])]
    assert {"lora" if "lora_" in name else name.split(".")[2] for name in moved} == {"lora", "score"}
