"""Tiny models, prompts and trainers."""

import copy

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
    TrainerCallback,
)

from hf_ppo_ext import Critic, PPOConfig, PPOTrainer

PAD, EOS, UNK = 0, 1, 2
WORDS = ["<pad>", "<eos>", "<unk>", "user", "assistant", "[/INST]", *(f"w{index}" for index in range(6, 32))]
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m['role'] }} {{ m['content'] }} <eos> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
DECODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 96,
}
SMALL_HEADS = {**DECODER, "head_dim": 8}
FAMILIES = {
    "cohere": {**DECODER, "logit_scale": 0.5},
    "gemma": SMALL_HEADS,
    "gemma2": {**SMALL_HEADS, "sliding_window": 6, "final_logit_softcapping": 2.0, "attn_logit_softcapping": None},
    "gemma3_text": {**SMALL_HEADS, "sliding_window": 14, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 96},
    "gpt_neox": {key: value for key, value in DECODER.items() if key != "num_key_value_heads"},
    "granite": {**DECODER, "logits_scaling": 2.0},
    "llama": DECODER,
    "mistral": {**DECODER, "sliding_window": 5},
    "mixtral": {**DECODER, "num_local_experts": 3},
    "olmo2": DECODER,
    "phi": DECODER,
    "phi3": {**DECODER, "original_max_position_embeddings": 96},
    "qwen2": {**DECODER, "tie_word_embeddings": True},
    "qwen3": SMALL_HEADS,
    "qwen3_moe": {**DECODER, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "smollm3": DECODER,
    "stablelm": DECODER,
    "starcoder2": DECODER,
    # These take the plain paths.
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "falcon": {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "attention_dropout": 0.2},
    "gptj": {"n_embd": 32, "n_layer": 2, "n_head": 4, "rotary_dim": 4, "n_positions": 96},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "opt": {"hidden_size": 32, "ffn_dim": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "init_std": 0.15}
    | {"word_embed_proj_dim": 16, "max_position_embeddings": 96},
}


def tokenizer(words=WORDS, **settings):
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    defaults = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>", "padding_side": "left"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **{**defaults, "chat_template": CHAT_TEMPLATE, **settings})


SPECIALS = ["<pad>", "<eos>", "<unk>", "<bos>", "<end>"]
PIECES = [*SPECIALS, "▁", "▁user", "▁assistant", "▁it", "▁was", "▁good", *(f"▁w{index}" for index in range(11, 32))]
BOS, END = 3, 4


def piece_tokenizer(frame="<bos> $A", shuffled=False, **settings):
    """As in SentencePiece, a token carries the space before it. `frame` is what the tokenizer adds to a text."""
    pieces = SPECIALS + PIECES[: len(SPECIALS) - 1 : -1] if shuffled else PIECES
    backend = Tokenizer(models.WordLevel({piece: index for index, piece in enumerate(pieces)}, unk_token="<unk>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing(frame, special_tokens=[("<bos>", BOS), ("<eos>", EOS)])
    backend.add_special_tokens(SPECIALS)
    names = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>", "bos_token": "<bos>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **names | settings)


def config(family, **settings):
    tokens = {"vocab_size": len(WORDS), "pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": None}
    return AutoConfig.for_model(family, **{**tokens, "initializer_range": 0.15, **FAMILIES[family], **settings})


def policy(family="llama", seed=0, attention=None, **settings):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config(family, **settings), attn_implementation=attention).eval()


def classifier(family="llama", seed=1, num_labels=1, **settings):
    torch.manual_seed(seed)
    return AutoModelForSequenceClassification.from_config(config(family, num_labels=num_labels, **settings)).eval()


def lora(**settings):
    return LoraConfig(**{"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM", **settings})


def ragged(count, seed=0, shortest=1, longest=11):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(shortest, longest + 1, (count,), generator=generator).tolist()
    return [torch.randint(6, len(WORDS), (length,), generator=generator).tolist() for length in lengths]


def text(ids):
    return " ".join(WORDS[index] for index in ids)


def prompts(count=16, seed=0):
    return Dataset.from_dict({"prompt": [text(ids) for ids in ragged(count, seed)]})


def high_tokens(completion_ids, **kwargs):
    return [sum(token >= 20 for token in ids) / len(ids) for ids in completion_ids]


def settings(folder, **overrides):
    defaults = {
        "use_cpu": True,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "max_steps": 2,
        "response_length": 6,
        "stop_token": "eos",
        "num_ppo_epochs": 2,
        "learning_rate": 1e-2,
        "num_sample_generations": 0,
        "save_strategy": "steps" if "save_steps" in overrides else "no",
        "disable_tqdm": True,
    }
    return PPOConfig(str(folder), **{**defaults, **overrides})


def trainer(folder, family="llama", **overrides):
    """Keywords go to PPOConfig if it has such a field, else to the trainer."""
    fields = {name: overrides.pop(name) for name in list(overrides) if name in PPOConfig.__dataclass_fields__}
    parts = {"processing_class": tokenizer(), "train_dataset": prompts(), **overrides}
    if "reward_model" not in parts:
        parts.setdefault("reward_funcs", high_tokens)
    if "model" not in parts:
        parts["model"] = policy(family)
    return PPOTrainer(settings(folder, **fields), **parts)


def trained(folder, family="llama", **overrides):
    result = trainer(folder, family, **overrides)
    result.train()
    return result


# A setting that only a trained critic can honour, so that a run gets a second network. It changes nothing else.
NETWORK = {"cliprange_value": 0.2 + 1e-12}
SGD = {"optim": "sgd", "learning_rate": 0.05, "lr_scheduler_type": "constant"}


def weights(model):
    return copy.deepcopy(getattr(model, "model_wrapped", model).state_dict())


def distance(first, second):
    """The largest difference between the weights of two trainers, models or state dicts."""
    first, second = (state if isinstance(state, dict) else weights(state) for state in (first, second))
    assert first.keys() == second.keys()
    return max((first[name].float() - second[name].float()).abs().max().item() for name in first)


def exported_critic(trainer):
    """The trainer's critic as a whole classifier."""
    return trainer.model.critic.export(keep=True)


def distance_to_saved(trainer, saved):
    """The largest difference between a trainer's networks and those of a loaded `PolicyAndValueWrapper`."""
    return max(distance(trainer.policy_model, saved.policy), distance(exported_critic(trainer), saved.value_model))


def logs(trainer):
    """Each update's line, without its timings."""
    lines = [line for line in trainer.state.log_history if "loss" in line]
    return [{key: value for key, value in line.items() if not key.startswith(("time/", "eps"))} for line in lines]


def column(trainer, name):
    return [line[name] for line in trainer.state.log_history if name in line]


def plain_logprobs(model, prompt, response, temperature=1.0):
    """One unbatched, unpadded pass through the model's own forward."""
    logits = model(input_ids=torch.tensor([[*prompt, *response]])).logits[0, len(prompt) - 1 : -1]
    return (logits.float() / temperature).log_softmax(-1)[range(len(response)), response]


def greedy(model, prompt, length):
    """The likeliest tokens up to EOS, by the model's own forward."""
    response = []
    while len(response) < length and EOS not in response:
        response.append(model(input_ids=torch.tensor([prompt + response])).logits[0, -1].argmax().item())
    return response


def plain_values(critic, ids):
    backbone = getattr(critic, critic.base_model_prefix)
    return critic.score(backbone(input_ids=torch.tensor([ids]), output_hidden_states=True).hidden_states[-1])[0, :, 0]


def on_step_end(action):
    class Callback(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            action(state)

    return Callback()


def replay(responses, **extra):
    """A rollout_func that answers the prompts with fixed responses."""

    def rollout(contents, trainer):
        ids = trainer.processing_class(contents)["input_ids"]
        return {"prompt_ids": ids, "completion_ids": responses[: len(ids)], "logprobs": None, **extra}

    return rollout


def format_1_trainer(folder, kind, base, **more):
    """The run that wrote tests/fixtures. Those of formats 3 and 4 had `max_staleness=1`."""
    names = {"full": [], "probe": ["peft_config"], "lora": ["peft_config", "value_peft_config"]}[kind]
    adapters = {name: lora(r=1) for name in names}
    settings = {"save_steps": 1, "save_value_model": True, "normalize_scores": True, "kl_target": 0.1, "kl_horizon": 8}
    return trainer(folder, model=str(base), **settings, **adapters, **more)


def publish(model, name, private=False):
    """Put a model and the tokenizer on the loopback Hub."""
    model.push_to_hub(name, private=private)
    tokenizer().push_to_hub(name)
    return name


def store(model, folder):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def fit(policy, folder, **overrides):
    """A quick `Critic.fit`, with no report."""
    defaults = {"dataset": prompts(), "reward_funcs": high_tokens, "episodes": 8, "response_length": 2}
    defaults |= {"disable_tqdm": True, "use_cpu": True}
    return Critic.fit(policy, output_dir=folder, **defaults | overrides)


def sampler(trainer):
    """The seam at which a test may put in an engine of its own."""
    return trainer._run.rollouts.source.sampler


def zero_critic(family="llama", **settings):
    """A script's own critic whose values start at 0. Only the optimizer trains it."""
    critic = classifier(family, **settings)
    critic.score.weight.data.zero_()
    return critic
