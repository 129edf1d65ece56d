"""The real chat templates that trl ships, on a tokenizer of single bytes."""

import re
from pathlib import Path

import trl
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support import tiny, tools

FOLDER = Path(trl.__file__).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
SPECIAL = re.compile(r"""<[|｜][^\s<>{}'+~]+>|<[a-z_]+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</assistant>""")
MARKUP = re.compile(r"</?(?:think|tool_call|tool_response)>")
# The tokens at which each family's generation config stops
STOPS = ["<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|return|>", "<|call|>", "<turn|>", "<|tool_response>"]
STOPS += ["<|user|>", "<|observation|>", "<｜end▁of▁sentence｜>", "</assistant>", "<eos>"]


def tokenizer(name):
    template = (FOLDER / f"{name}.jinja").read_text("utf-8")
    vocabulary = {letter: index for index, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(sorted({*SPECIAL.findall(template), *STOPS, "<bos>", "<pad>", "<|constrain|>"}))
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in sorted({*MARKUP.findall(template)})])
    names = {"eos_token": "<eos>", "bos_token": "<bos>", "pad_token": "<pad>", "name_or_path": name}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **names)


def model(tokenizer, build=tiny.policy):
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 8192, "num_hidden_layers": 1}
    stops = tokenizer.convert_tokens_to_ids(STOPS)
    return build(**sizes, hidden_size=16, eos_token_id=stops, pad_token_id=tokenizer.pad_token_id)


def note(text: str) -> str:
    """Write a text down.

    Args:
        text: The text.
    """
    return text


def trainer(folder, name, turns=None, **overrides):
    """A trainer of one episode, whose policy says the texts in `turns`. It has no tools unless it is given some."""
    own = tokenizer(name)
    settings = {"processing_class": own, "model": model(own), "tools": None, "per_device_train_batch_size": 1}
    settings |= {"response_length": 1500, "num_ppo_epochs": 1, "kl_coef": 0.0}
    return tools.trainer(folder, turns and [own.encode(turn) for turn in turns], **settings | overrides)


def sampled(trainer, rows=None):
    """The episodes and scores of a rollout, with no update."""
    rollouts = trainer._run.rollouts
    rollout = rollouts.source.collect(rollouts.training_request(list(enumerate(rows or trainer.train_dataset))))
    return rollout.episodes, rollouts.score(rollout, trainer.state)
