"""Loading models and tokenizers from a Hub id or a folder."""

import importlib.util
import json
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftConfig, PeftModel, load_peft_weights
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils import cached_file, find_adapter_config_file

from ..distributed.tensors import full_shape
from .adapter import ModelAdapter, MultimodalAdapter, adapter_class
from .critics import (
    BACKBONE_IN_PARENT,
    CRITIC_FOLDER,
    CRITIC_LABELS,
    EXPORTED_KEYS,
    HEAD_FILE,
    PAIR_FILE,
    BackboneCritic,
    critic_on,
    without_pooler,
)
from .keywords import HUB_KEYWORDS, current_keywords
from .parts import Model, Name, base_of


def hub_keywords(keywords: dict[str, Any]) -> dict[str, Any]:
    """Pick the `from_pretrained` keywords that say where files come from."""
    return {name: keywords[name] for name in HUB_KEYWORDS if keywords.get(name) is not None}


def shared_keywords(keywords: Any) -> dict[str, Any]:
    """Pick those of the policy's `from_pretrained` keywords that also apply to the run's other models."""
    names = ("cache_dir", "local_files_only", "token", "trust_remote_code")
    return {name: keywords[name] for name in names if name in (keywords or {})}


def find_file(name: str, filename: str, source: dict[str, Any]) -> str | None:
    """Return the local path of a file in a folder or a repo, or None if there is no such file."""
    return cached_file(name, filename, _raise_exceptions_for_missing_entries=False, **source)


def paired_critic(name: str, source: dict[str, Any]) -> tuple[str, str | None] | None:
    """Return the folder, or the repo and commit, of the critic that was saved with the policy `name`, if any."""
    if not os.path.isdir(name):
        record = find_file(name, PAIR_FILE, source)
        pair = record and json.loads(Path(record).read_bytes())
        return (pair["repo"], pair["commit"]) if pair else None
    folder = os.path.join(name, CRITIC_FOLDER)
    if os.path.isdir(folder) and not os.path.isfile(os.path.join(folder, "config.json")):
        raise FileNotFoundError(f"{name} holds no exported critic. Save with save_value_model=True.")
    return (folder, None) if os.path.isdir(folder) else None


def as_policy(model: Any, **keywords: Any) -> Any:
    """Load a language model that is given by id or folder, with `keywords`. Anything else is returned as it is."""
    return load_policy(os.fspath(model), **keywords) if isinstance(model, Name) else model


def as_critic(model: Any, *, new_head: bool = False, **keywords: Any) -> Any:
    """Load a critic that is given by id or folder. Anything else is returned as it is.

    Given a policy's id or folder, this loads the critic that was saved with that policy.
    """
    if not isinstance(model, Name):
        return model
    name, revision = paired_critic(os.fspath(model), hub_keywords(keywords)) or (model, keywords.get("revision"))
    critic = load_classifier(os.fspath(name), "critic", new_head=new_head, **keywords | {"revision": revision})
    base_of(critic).may_have_new_head = new_head
    return critic


def load_policy(
    name: str, *, adapted: bool = False, base_dtype: torch.dtype | str | None = None, **keywords: Any
) -> Model:
    """Load a language model in the class that it was saved from, or a trainable adapter on its base model.

    Args:
        name: Its id or folder.
        adapted: Whether it is about to get an adapter.
        base_dtype: The default dtype of an adapter's base. Other models default to fp32, which keeps small updates.
        keywords: For `from_pretrained`.
    """
    keywords = current_keywords(keywords)
    is_adapter = find_adapter_config_file(name, **hub_keywords(keywords)) is not None
    keywords.setdefault("dtype", base_dtype if base_dtype and (adapted or is_adapter) else torch.float32)
    if not is_adapter:
        kind = _policy_class(config := _config(name, keywords))
        _refuse_untrusted_class(name, config, kind.__name__, keywords)
        return _if_complete(name, *_load(kind, name, keywords), "language model")
    base_name, base_keywords, shapes = _adapter_source(name, keywords)
    config = _config(base_name, base_keywords)
    # An adapter for a multimodal checkpoint may have been trained on its language model alone.
    is_text_only = not any("_model." in key[len("base_model.") :] for key in shapes)
    has_causal_class = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if adapter_class(config) is MultimodalAdapter and is_text_only and has_causal_class:
        base = _if_complete(base_name, *_load(AutoModelForCausalLM, base_name, base_keywords), "language model")
    else:
        base = load_policy(base_name, **base_keywords)
    return _with_adapter(base, name, shapes, keywords, is_trainable=True)


def load_classifier(name: str, role: str, *, new_head: bool = False, **keywords: Any) -> Model:
    """Load a reward model or a critic: a sequence classifier, an adapter on one, or a `BackboneCritic`.

    Args:
        name: Its id or folder.
        role: The model's name in error messages.
        new_head: Whether a checkpoint without a head, such as a language model's, gets a new one.
        keywords: For `from_pretrained`.
    """
    keywords, source = current_keywords(keywords), hub_keywords(keywords)
    if find_adapter_config_file(name, **source) is not None:
        base_name, base_keywords, shapes = _adapter_source(name, keywords)
        labels = _count_labels(shapes)
        settings = {} if labels is None else {"num_labels": labels}
        base = load_classifier(base_name, role, new_head=new_head or labels is not None, **base_keywords | settings)
        return _with_adapter(base, name, shapes, keywords, is_trainable=new_head)
    config = _config(name, keywords)
    head_file = find_file(name, HEAD_FILE, source)
    if head_file and vars(config).pop(BACKBONE_IN_PARENT, False):
        policy = load_policy(os.path.dirname(os.path.abspath(name)), **keywords).merge_and_unload()
        weight, has_tower = load_file(head_file)["score.weight"], adapter_class(config) is MultimodalAdapter
        critic = critic_on(policy.requires_grad_(True), weight.to(policy.device), policy if has_tower else None)
        vars(critic.config).update({key: vars(config)[key] for key in EXPORTED_KEYS & vars(config).keys()})
        critic.config.get_text_config().pad_token_id = config.pad_token_id
        return critic
    if head_file and "score.weight" in (head := load_file(head_file)):
        kind = _stock_class(config, config.architectures[0])
        backbone = _if_complete(name, *_load(kind, name, keywords | without_pooler(kind) | {"config": config}), role)
        return BackboneCritic(backbone, head["score.weight"].to(backbone.device)).eval()
    is_classifier = any(kind.endswith("SequenceClassification") for kind in config.architectures or ())
    has_classifier = type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if new_head and not is_classifier and "num_labels" not in keywords:
        if not has_classifier or adapter_class(config) is not ModelAdapter:
            return critic_on(load_policy(name, **keywords))
        keywords["num_labels"] = 1
    if not has_classifier and not keywords.get("trust_remote_code"):
        raise ValueError(f"{name} is no trained {role}: it has no `score` head.")
    if config.label2id != CRITIC_LABELS:  # an exported critic has a stock class, even if its policy did not
        _refuse_untrusted_class(name, config, "AutoModelForSequenceClassification", keywords, exact=not new_head)
    model, report = _load(AutoModelForSequenceClassification, name, keywords)
    labels = _count_labels({key: saved for key, saved, _ in report["mismatched_keys"]})
    if labels is not None and "num_labels" not in keywords:  # a config that names no labels is taken to have two
        model, report = _load(AutoModelForSequenceClassification, name, keywords | {"num_labels": labels})
    heads = {child for child, _ in model.named_children()} - {model.base_model_prefix}
    if dropped := sorted(key for key in report["unexpected_keys"] if key.split(".")[0] in heads):
        raise ValueError(
            f"{name} has the weights {dropped}, for which {type(model).__name__} has no place. "
            "Load it with the class that trained it, and pass that object."
        )
    if new_head:
        inside = f"{model.base_model_prefix}."
        if "score.weight" in report["missing_keys"]:
            getattr(model.score.weight, "ds_tensor", model.score.weight).data.zero_()
        report["missing_keys"] = [key for key in report["missing_keys"] if key.startswith(inside)]
        report["mismatched_keys"] = [entry for entry in report["mismatched_keys"] if entry[0].startswith(inside)]
    return _if_complete(name, model, report, role)


def _config(name: str, keywords: dict[str, Any]) -> Any:
    trust = keywords.get("trust_remote_code")
    return keywords.get("config") or AutoConfig.from_pretrained(name, trust_remote_code=trust, **hub_keywords(keywords))


def _stock_class(config: Any, name: str) -> Any:
    """Return transformers' model class called `name` in the family of `config`, or None."""
    module = type(config).__module__.replace(".configuration_", ".modeling_")
    has_module = module.startswith("transformers.models.") and importlib.util.find_spec(module)
    owners = (transformers, importlib.import_module(module)) if has_module else (transformers,)
    classes = (kind for owner in owners if isinstance(kind := getattr(owner, name, None), type))
    return next((kind for kind in classes if issubclass(kind, transformers.PreTrainedModel)), None)


def _refuse_untrusted_class(name: str, config: Any, auto_class: str, keywords: dict, *, exact: bool = False) -> None:
    """Raise if a checkpoint was saved from a custom class, which transformers would silently replace with its own.

    Many repos still hold the code of a class that transformers has since added under the same name, and those are
    accepted. If the outputs must be `exact`, as for a reward model, they need an explicit `trust_remote_code`.
    """
    own = (getattr(config, "auto_map", None) or {}).get(auto_class, "").rpartition(".")[2]
    trust, saved = keywords.get("trust_remote_code"), (config.architectures or [""])[0]
    if own and not trust and (_stock_class(config, own) is None or (exact and trust is None)):
        raise ValueError(
            f"{name} has code of its own, {own}, and transformers' class may give other numbers. "
            "Set trust_remote_code=True, in model_init_kwargs or as a flag, or load it yourself and pass the model."
        )
    if exact and saved and not own and _stock_class(config, saved) is None:
        raise ValueError(
            f"{name} was saved from the class {saved}, which transformers lacks. Load it yourself, and pass the model."
        )


def _policy_class(config: Any) -> Any:
    """Choose the class that loads all of a checkpoint's weights. `AutoModelForCausalLM` would drop a vision tower."""
    kind = adapter_class(config)
    if kind is MultimodalAdapter and (saved := _stock_class(config, (config.architectures or [""])[0])):
        return saved
    return getattr(transformers, kind.auto_class)


def _load(kind: Any, name: str, keywords: dict[str, Any]) -> tuple[Model, dict[str, Any]]:
    options = keywords | {"output_loading_info": True, "ignore_mismatched_sizes": True}
    model, report = kind.from_pretrained(name, **options)
    model.source_revision = keywords.get("revision")  # transformers does not keep the revision, and adapters record it
    return model, report


def _if_complete(name: str, model: Model, report: dict[str, Any], role: str) -> Model:
    """Return `model`, or raise if the loading `report` shows that some weights were newly initialised."""
    if initialised := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise ValueError(
            f"{name} is no trained {role}: as a {type(model).__name__} it lacks the weights {initialised[:4]}, or has "
            "them in another shape. Name another checkpoint, or load it yourself and pass the model."
        )
    return model


def _count_labels(shapes: Mapping[str, Sequence[int]]) -> int | None:
    """Return the number of outputs of the classification head in `shapes`, or None if it has no such head."""
    pattern = r"(^|\.)(score|classifier|classifier\.out_proj|classification_head\.out_proj)\.weight$"
    return next((shape[0] for key, shape in shapes.items() if re.search(pattern, key)), None)


def _adapter_source(name: str, keywords: dict[str, Any]) -> tuple[str, dict[str, Any], dict[str, torch.Size]]:
    """Return an adapter's base model, the keywords to load that with, and the shapes of the adapter's tensors."""
    source = hub_keywords(keywords)
    config = PeftConfig.from_pretrained(name, **source)
    if not config.base_model_name_or_path:
        raise ValueError(f"The adapter in {name} names no base model. Load it with PeftModel.from_pretrained.")
    base_keywords = {**keywords, "revision": config.revision, "subfolder": ""}
    shapes = {key: tensor.shape for key, tensor in load_peft_weights(name, device="cpu", **source).items()}
    return config.base_model_name_or_path, base_keywords, shapes


def _with_adapter(
    base: Model, name: str, shapes: Mapping[str, torch.Size], keywords: dict[str, Any], *, is_trainable: bool
) -> Model:
    """Put the adapter `name` on `base`, resized to the vocabulary that the adapter was saved with."""
    layers = [layer for layer in (base.get_input_embeddings(), base.get_output_embeddings()) if layer is not None]
    endings = (".weight", ".base_layer.weight", ".token_adapter.base_layer.weight")
    saved_rows = {
        layer: shapes[key][0]
        for path, layer in base.named_modules()
        for key in (f"base_model.model.{path}{ending}" for ending in endings)
        if layer in layers and key in shapes
    }
    if resized := set(saved_rows.values()) - {full_shape(layers[0].weight)[0]}:
        if {id(layer.weight) for layer in layers} != {id(layer.weight) for layer in saved_rows}:
            raise ValueError(f"{name} resized the vocabulary, but holds only one of the two embeddings. Save both.")
        base.resize_token_embeddings(max(resized), mean_resizing=False)
    base.adapter_name_or_path = name  # PEFT does not keep this name
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        try:
            return PeftModel.from_pretrained(base, name, is_trainable=is_trainable, **hub_keywords(keywords))
        except (UserWarning, RuntimeError) as error:
            raise ValueError(f"The adapter in {name} does not fit its base model: {str(error)[:400]}") from error


def source_name(model: Model) -> str:
    """Return the id or folder that a model was loaded from, or ''."""
    return getattr(getattr(base_of(model), "config", None), "name_or_path", "") or ""


def own_name(model: Model) -> str:
    """Return the model's id or folder, or '' if unknown. For a PEFT model that is the adapter's, not the base's."""
    return getattr(base_of(model), "adapter_name_or_path", "") if isinstance(model, PeftModel) else source_name(model)


def source_revision(model: Model) -> str | None:
    """Return the revision that a model was loaded at, if that is known and not the default."""
    return getattr(base_of(model), "source_revision", None)


def is_hub_id(name: str) -> bool:
    """Tell a Hub id from a local path."""
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII) is not None and not os.path.exists(name)


def find_tokenizer(name: str, **keywords: Any) -> Any:
    """Load the tokenizer stored with a model. Returns None if there is none."""
    if not name:
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **keywords)
    except (OSError, ValueError, TypeError):
        return None
    # For a folder without tokenizer files, transformers builds one that has only special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.added_tokens_decoder) + 1 else None
