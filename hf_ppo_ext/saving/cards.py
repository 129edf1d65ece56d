"""The model cards of the policy and the critic."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

import transformers
from huggingface_hub import ModelCard, ModelCardData

from ..modeling.critics import HEAD_FILE
from ..modeling.loading import is_hub_id
from .provenance import GitState
from .text import as_code, for_markdown, markdown_table

CRITIC_KEY = "value_model"  # the metadata field of the policy's card that names the critic's repo
MARKER = "<!-- Written by hf_ppo_ext. Remove this line, and your edits will be kept. -->"
LIBRARIES = ("hf_ppo_ext", "transformers", "trl", "peft", "accelerate", "datasets", "torch")


@dataclass
class CardFacts:
    policy_repo: str | None = None
    critic_repo: str | None = None
    revision: str | None = None
    model_name: str | None = None
    datasets: list[str] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)
    language: str | None = None
    license: str | None = None
    finetuned_from: str | None = None
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    git: GitState | None = None
    dataset_args: list[str] = field(default_factory=list)

    def update(self, keywords: Mapping[str, Any]) -> None:
        """Take the keywords of Trainer's `create_model_card`, and TRL's `dataset_name`."""
        for name, value in keywords.items():
            if value is None:
                continue
            values = [value] if isinstance(value, str) else list(value)
            if name in ("dataset_name", "dataset", "dataset_tags"):
                self.datasets = list(dict.fromkeys(self.datasets + values))
            elif name == "dataset_args":
                self.dataset_args = values
            elif name in ("tags", "tasks"):
                self.tags = list(dict.fromkeys(self.tags + values))
            elif name in ("model_name", "language", "license", "finetuned_from"):
                setattr(self, name, value)
            else:
                raise TypeError(f"A model card has no {name!r}. It takes dataset_name, tags, license and language.")


def _link(repo: str, revision: str | None = None) -> str:
    return f"[{repo}](https://huggingface.co/{repo}{f'/tree/{revision}' if revision else ''})"


def _source(repo: str | None, revision: str | None) -> str:
    return f"{repo or 'path/to/this/folder'!r}" + (f", revision={revision!r}" if repo and revision else "")


def _card(facts: CardFacts, base: str, title: str, introduction: str, usage: str, **metadata: Any) -> str:
    data = ModelCardData(
        base_model=base if is_hub_id(base) else None,
        datasets=[name for name in facts.datasets if is_hub_id(name)] or None,
        language=facts.language,
        license=facts.license,
        tags=list(dict.fromkeys(["generated_from_trainer", "hf_ppo_ext", "ppo", *metadata.pop("tags"), *facts.tags])),
        **metadata,
    )
    sections = [MARKER, f"# {for_markdown(title)}", introduction, "## Usage", f"```python\n{usage}\n```"]
    metrics = {name: f"{value:.5g}" for name, value in facts.metrics.items()}
    versions = {name: version(name) for name in LIBRARIES}
    tables = {"Final metrics": metrics, "Hyperparameters": facts.hyperparameters, "Library versions": versions}
    for heading, rows in tables.items():
        if rows:
            cells = [[as_code(name), as_code(value)] for name, value in rows.items()]
            sections += [f"## {heading}", markdown_table(["name", "value"], cells)]
    if facts.git is not None:
        tree = "dirty: it had uncommitted changes" if facts.git.dirty else "clean"
        sections += ["## Code", f"Trained from git commit `{facts.git.commit}`. The tree was {tree}."]
    return str(ModelCard(f"---\n{data.to_yaml()}\n---\n\n" + "\n\n".join(sections) + "\n"))


def _title(facts: CardFacts) -> str:
    return facts.model_name or (facts.policy_repo or "PPO policy").split("/")[-1]


@dataclass(frozen=True)
class AdapterBase:
    """How the base of an adapter was loaded for training."""

    dtype: str
    vocabulary_size: int
    bitsandbytes: dict[str, Any] | None


def _adapter_usage(source: str, base: AdapterBase, auto_class: str) -> str:
    """Load through PEFT. transformers' own loader looks for the base on the adapter's branch, and knows fewer kinds."""
    names, keywords = f"{auto_class}, AutoTokenizer", f"revision=config.revision, dtype={base.dtype!r}"
    if base.bitsandbytes:
        settings = ", ".join(f"{name}={value!r}" for name, value in base.bitsandbytes.items())
        names += ", BitsAndBytesConfig"
        keywords += f",\n    quantization_config=BitsAndBytesConfig({settings})"
    return (
        "from peft import PeftConfig, PeftModel\n"
        f"from transformers import {names}, pipeline\n\n"
        f"config = PeftConfig.from_pretrained({source})\n"
        f"base = {auto_class}.from_pretrained(\n    config.base_model_name_or_path, {keywords}\n)\n"
        f"base.resize_token_embeddings({base.vocabulary_size})  # as in training\n"
        f"model = PeftModel.from_pretrained(base, {source})\n"
    )


def _policy_usage(source: str, adapter_base: AdapterBase | None, auto_class: str) -> str:
    tokenizer = f"tokenizer = AutoTokenizer.from_pretrained({source})\n"
    loading = adapter_base and _adapter_usage(source, adapter_base, auto_class)
    if auto_class != "AutoModelForCausalLM":  # which has no pipeline from text to text
        whole = (
            f"from transformers import {auto_class}, AutoTokenizer\n\nmodel = {auto_class}.from_pretrained({source})\n"
        )
        return (
            f"{(loading or whole).replace(', pipeline', '')}{tokenizer}"
            'inputs = tokenizer("The movie was", return_tensors="pt", return_token_type_ids=False)\n'
            "print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0]))"
        )
    return (
        (loading or "from transformers import AutoTokenizer, pipeline\n\n")
        + tokenizer
        + f'generator = pipeline("text-generation", model={"model" if loading else source}, tokenizer=tokenizer)\n'
        'print(generator("The movie was", max_new_tokens=20)[0]["generated_text"])'
    )


def _backbone_critic_usage(facts: CardFacts, backbone: Any) -> str:
    kind, source = backbone.__name__, _source(facts.critic_repo, facts.revision)
    module = "transformers" if hasattr(transformers, kind) else backbone.__module__
    name, *revision = source.split(", ")
    return (
        "import torch\nfrom safetensors.torch import load_file\nfrom transformers import AutoTokenizer\n"
        f"from {module} import {kind}\nfrom transformers.utils import cached_file\n\n"
        f"backbone = {kind}.from_pretrained({source})\n"
        f'head = load_file(cached_file({", ".join([name, repr(HEAD_FILE), *revision])}))["score.weight"]\n'
        f"tokenizer = AutoTokenizer.from_pretrained({source})\n"
        'inputs = tokenizer("The movie was", return_tensors="pt", return_token_type_ids=False)\n'
        "if backbone.config.is_encoder_decoder:  # add the ids of a response after this start token\n"
        '    inputs["decoder_input_ids"] = torch.tensor([[backbone.config.decoder_start_token_id]])\n'
        "value = backbone(**inputs).last_hidden_state[0, -1].to(head.dtype) @ head[0]\n"
        "print(value.item())"
    )


def policy_card(facts: CardFacts, base: str, adapter_base: AdapterBase | None, tags: list[str], auto_class: str) -> str:
    base, is_adapter = facts.finetuned_from or base, adapter_base is not None
    start = _link(base) if is_hub_id(base) else "a local model"  # a path should stay private
    introduction = f"{'An adapter for' if is_adapter else 'A version of'} {start}, trained with PPO"
    datasets = [name if is_hub_id(name) else os.path.basename(name.rstrip("/")) for name in facts.datasets]
    introduction += f" on prompts from {', '.join(map(as_code, datasets))}." if datasets else "."
    if facts.dataset_args:
        introduction += f" Dataset configuration: {', '.join(map(as_code, facts.dataset_args))}."
    if facts.critic_repo:
        introduction += f" Its critic is {_link(facts.critic_repo, facts.revision)}."
    usage = _policy_usage(_source(facts.policy_repo, facts.revision), adapter_base, auto_class)
    return _card(
        facts,
        base,
        _title(facts),
        introduction,
        usage,
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-generation",
        tags=tags,
        **{CRITIC_KEY: facts.critic_repo},
    )


def critic_card(
    facts: CardFacts, base: str, *, offset: float, pads_with_eos: bool, tags: list[str], backbone: type | None
) -> str:
    policy = _link(facts.policy_repo, facts.revision) if facts.policy_repo else "the policy that it was saved with"
    introduction = (
        f"The critic (value model) of {policy}, trained with PPO.\n\n"
        "Its number is the expected return: given a prompt, or a prompt and the start of a response, the reward "
        "that the policy goes on to collect on average, less the KL penalty still to come. It is on the scale of "
        "the training reward, after any normalisation. It is not a probability, and it holds only for that policy, "
        "its temperature and response length, and prompts like those of training."
    )
    if any("value_explained_variance" in name for name in facts.metrics):
        introduction += (
            "\n\nOn held-out prompts, `value_explained_variance` is the share of the variance of the real returns that "
            "it explains. `value_correlation_*` is its correlation with the final score at the start, middle and end "
            "of a response."
        )
    if offset:
        introduction += f"\n\nThe classifier has no bias: add {offset:.6g}, the config's `value_offset`, to its output."
    if backbone is not None:
        introduction += (
            f"\n\ntransformers has no classifier of this shape, so the repo holds a backbone, and its head in "
            f"`{HEAD_FILE}`. `hf_ppo_ext.Critic.from_pretrained` loads both, and so does the code below."
        )
    elif pads_with_eos:
        introduction += "\n\nIts tokenizer pads with EOS, so the pipeline gives the value before a final EOS token."
    usage = (
        "from transformers import pipeline\n\n"
        f'critic = pipeline("text-classification", model={_source(facts.critic_repo, facts.revision)})\n'
        'print(critic("The movie was")[0]["score"])'
    )
    return _card(
        facts,
        base,
        f"{_title(facts)} critic",
        introduction,
        usage if backbone is None else _backbone_critic_usage(facts, backbone),
        library_name="transformers",
        pipeline_tag="text-classification" if backbone is None else None,
        tags=["value-model", *tags],
    )
