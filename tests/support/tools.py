"""A vocabulary in which one word is a whole tool call, so that a random model calls tools, and a scripted sampler."""

import json
import os

import torch

from hf_ppo_ext.distributed.tensors import whole_state, without_zero3
from hf_ppo_ext.sampling.engine import Completion
from tests.support import tiny


def call(name, **arguments):
    return f"<call>{json.dumps({'name': name, 'arguments': arguments}, separators=(',', ':'))}</call>"


ADD, ADD_AGAIN, UNKNOWN, WRONG = call("add", a=1, b=2), call("add", a=3, b=2), call("sub"), call("add", c=1)
MALFORMED = "<call>{oops</call>"
WORDS = ["<pad>", "<eos>", "<unk>", "user", "assistant", "tool", "add", "3", "5", "go", ADD, ADD_AGAIN]
WORDS += [UNKNOWN, WRONG, MALFORMED]
CHAT_TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }} {% endfor %}"
    "{% for m in messages %}{{ m.role }} {{ m.content }} "
    "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call> {% endfor %}<eos> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
CALLS = {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"}
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "assistant",
    "fields": {
        "tool_calls": CALLS | {"transform": {"type": "function", "function": "{content}"}},
        "content": {"close": "<eos>", "content": "text"},
    },
}
CHAT = [{"role": "user", "content": "go"}]


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def named_add(function):
    """Give `function` the name and the description of `add`."""
    function.__name__, function.__doc__, function.__annotations__ = "add", add.__doc__, add.__annotations__
    return function


def ids(text):
    return [WORDS.index(word) for word in text.split()]


def policy(family="llama", **settings):
    return tiny.policy(family, vocab_size=len(WORDS), **settings)


class Script:
    """A `RolloutEngine` that says `turns` one after another, with a uniform policy's log-probabilities."""

    is_exact, cached_rows = False, None

    def __init__(self, turns):
        self.turns, self.prompts = iter(turns), []

    def generate(self, prompts, params, seeds):
        self.prompts += [each.tokens for each in prompts]
        turn = next(self.turns)
        tokens = (ids(turn) if isinstance(turn, str) else turn)[: params.max_tokens]
        return [Completion(tokens, torch.full([len(tokens)], 1 / len(WORDS)).log()) for _ in prompts]

    def weights_changed(self):
        pass


def trainer(folder, turns=None, **overrides):
    """The trainer's `rollouts` are all that it has sampled."""
    tokenizer = tiny.tokenizer(WORDS, chat_template=CHAT_TEMPLATE, response_template=RESPONSE_TEMPLATE)
    defaults = {"processing_class": tokenizer, "model": policy(), "tools": [add], "train_dataset": [{"prompt": CHAT}]}
    defaults |= {"max_steps": 1, "response_length": 60, "reward_funcs": lambda completions: [*map(len, completions)]}
    result = tiny.trainer(folder, **defaults | overrides)
    if turns is not None:
        tiny.sampler(result).engine = Script(turns)
    source = result._run.rollouts.source
    collect, result.rollouts = source.collect, []
    source.collect = lambda *arguments: result.rollouts.append(collect(*arguments)) or result.rollouts[-1]
    return result


def played(folder, turns=None, **overrides):
    """The episodes and the metrics of one update."""
    result = trainer(folder, turns, **overrides)
    result.train()
    return result.rollouts[0].episodes, result.state.log_history[0]


def uneven_turns(folder, **backend):
    """The weights and metrics after an update on two groups, and the most messages in an episode of this process."""
    settings = {"per_device_train_batch_size": 4 // int(os.environ.get("WORLD_SIZE", 1)), "num_generations": 2}
    with without_zero3():  # under which it would start from other weights
        settings["model"] = policy()
    result = trainer(folder, eval_dataset=[{"prompt": CHAT}], temperature=3.0, **settings, **backend, **tiny.SGD)
    result.train()
    metrics = tiny.logs(result)[0] | result.evaluate()  # in which one process has no row
    names = ("frac_reward_zero_std", "tools/call_frequency", "eval_tools/call_frequency", "eval_pass@2", "loss")
    longest = max(len(episode.transcript.messages) for episode in result.rollouts[0].episodes)
    return (
        whole_state(result.model.state_dict(keep_vars=True), clone=True),
        {name: metrics[name] for name in names},
        longest,
    )
