"""A language model and a value head on one backbone."""

import json
import os
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from peft import PeftModel, get_peft_model
from safetensors import safe_open
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from ..modeling.adapter import adapter_for, refuse_unsupported_policy
from ..modeling.critics import CRITIC_FOLDER, HEAD_FILE, ValueHead
from ..modeling.keywords import check_against_loaded, current_keywords
from ..modeling.loading import as_policy, find_file, hub_keywords, load_policy, paired_critic
from ..modeling.parts import Model, set_trainable
from ..saving.weights import TENSORS_FILE
from .publishing import Publishable
from .reward_adapter import RewardAdapter

HEAD_KEYS = ("v_head.summary.weight", "v_head.summary.bias")
HEAD_SETTINGS = ("summary_dropout_prob", "v_head_init_strategy", "v_head_initializer_range")
# The language model's members that scripts call on the wrapper
DELEGATED = (
    *("gradient_checkpointing_enable", "gradient_checkpointing_disable", "enable_input_require_grads"),
    "prepare_inputs_for_generation",
)


class PreTrainedModelWrapper(Publishable, nn.Module):
    """A language model and `v_head`, which gives a value at each token, on one backbone.

    Args:
        pretrained_model: A language model.
        summary_dropout_prob: Dropout before the head, in train mode. PPO runs in eval mode.
        v_head_init_strategy: None starts the head at zero, and `"normal"` at random.
        v_head_initializer_range: The standard deviation of a random head's weights.
    """

    is_encoder_decoder: bool | None = None  # None accepts both decoders and encoder-decoders
    is_sequential_parallel = False  # TRL's scripts read this. Our policies are never spread over devices.
    reward_adapter: RewardAdapter | None = None

    def __init__(
        self,
        pretrained_model: Model,
        summary_dropout_prob: float | None = 0.1,
        v_head_init_strategy: str | None = None,
        v_head_initializer_range: float = 0.2,
    ) -> None:
        super().__init__()
        refuse_unsupported_policy(pretrained_model := as_policy(pretrained_model))
        if v_head_init_strategy not in (None, "normal"):
            raise ValueError(f"v_head_init_strategy must be None or 'normal', but is {v_head_init_strategy!r}.")
        has_encoder = adapter_for(pretrained_model).has_encoder
        if self.is_encoder_decoder not in (None, has_encoder):
            right = f"AutoModelFor{'Seq2Seq' if has_encoder else 'Causal'}LMWithValueHead"
            raise ValueError(f"{pretrained_model.config.model_type} needs {right}, not {type(self).__name__}.")
        self.pretrained_model = pretrained_model
        head = adapter_for(pretrained_model).lm_head
        self.v_head = ValueHead(head.in_features, summary_dropout_prob or 0.0).to(head.weight.device)
        nn.init.normal_(self.v_head.summary.weight, std=v_head_initializer_range if v_head_init_strategy else 0.0)
        nn.init.zeros_(self.v_head.summary.bias)
        self.train(pretrained_model.training)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pretrained_model, name) if name in DELEGATED else super().__getattr__(name)

    @property
    def config(self) -> Any:
        """The language model's config."""
        return self.pretrained_model.config

    @property
    def is_peft_model(self) -> bool:
        """Whether the language model has a PEFT adapter, and so needs no separate reference. Scripts may set this."""
        return vars(self).get("_is_peft_model", isinstance(self.pretrained_model, PeftModel))

    @is_peft_model.setter
    def is_peft_model(self, value: bool) -> None:
        self._is_peft_model = bool(value)

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: Any,
        peft_config: Any = None,
        *,
        is_trainable: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """Wrap a model, or load one with the value head that it was saved with, if any.

        Args:
            pretrained_model_name_or_path: A language model, its id or its folder.
            peft_config: An adapter to put on the language model.
            is_trainable: Whether the adapter, or without one the language model, is to be trained. By default a model
                object stays as it is, and a model that is loaded from an id or a folder is trainable.
            kwargs: The constructor's settings of the head, `reward_adapter`, and keywords for transformers'
                `from_pretrained`. A model object keeps its dtype and device, with a warning if the keywords differ.

        Returns:
            The model with its head.
        """
        head_settings = {name: kwargs.pop(name) for name in HEAD_SETTINGS if name in kwargs}
        reward_adapter, _ = kwargs.pop("reward_adapter", None), kwargs.pop("reward_adapter_name", None)
        model, head_state, kwargs = pretrained_model_name_or_path, None, current_keywords(kwargs)
        if isinstance(model, str | os.PathLike):
            head_state = _read_head(os.fspath(model), hub_keywords(kwargs))
            model = load_policy(os.fspath(model), adapted=peft_config is not None, base_dtype="auto", **kwargs)
        else:
            refuse_unsupported_policy(model)
            check_against_loaded(model, kwargs)
        if peft_config is not None:
            if isinstance(model, PeftModel):
                raise ValueError("The model already has an adapter. Remove peft_config.")
            model = get_peft_model(model, peft_config)
        if is_trainable is not None:
            set_trainable(model, is_trainable)
        if hasattr(model.config, "summary_dropout_prob"):
            head_settings.setdefault("summary_dropout_prob", model.config.summary_dropout_prob)
        wrapped = cls(model, **head_settings)
        if head_state is not None:
            wrapped.v_head.load_state_dict({key.removeprefix("v_head."): head_state[key] for key in HEAD_KEYS})
        if reward_adapter is not None:
            wrapped.add_and_load_reward_modeling_adapter(reward_adapter, token=kwargs.get("token"))
        return wrapped

    def add_and_load_reward_modeling_adapter(
        self, adapter_model_id: str | os.PathLike, adapter_name: str | None = None, token: str | None = None
    ) -> None:
        """Load a classifier's adapter for `compute_reward_score`. `adapter_name` is not needed, and has no effect."""
        self.reward_adapter = RewardAdapter(self.pretrained_model, os.fspath(adapter_model_id), token=token)

    def compute_reward_score(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, ppo_adapter_name: Any = None, **kwargs: Any
    ) -> Tensor:
        """Return the reward adapter's `[batch, tokens, labels]` scores. The policy's adapter stays the active one."""
        if self.reward_adapter is None:
            raise ValueError("The model has no reward adapter. Pass `reward_adapter` to from_pretrained.")
        device = self.v_head.summary.weight.device
        return self.reward_adapter.scores(device, input_ids=input_ids, attention_mask=attention_mask, **kwargs)

    def forward(
        self,
        input_ids: Tensor | None = None,
        past_key_values: Any = None,
        attention_mask: Tensor | None = None,
        return_past_key_values: bool = False,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run the language model and the head.

        Args:
            input_ids: `[batch, tokens]`.
            past_key_values: The language model's cache.
            attention_mask: `[batch, tokens]`, 0 at padding.
            return_past_key_values: Whether to add the cache to the result.
            kwargs: For the language model.

        Returns:
            `(logits, loss, values)`. The loss is None without `labels`.
        """
        if past_key_values is not None:
            kwargs["past_key_values"] = past_key_values
        kwargs.update(output_hidden_states=True, return_dict=True)
        output = self.pretrained_model(input_ids=input_ids, attention_mask=attention_mask, **kwargs)
        hidden = adapter_for(self.pretrained_model).last_hidden_states(output)
        results = output.logits.float(), output.loss, self.v_head(hidden)[..., 0]
        return (*results, output.past_key_values) if return_past_key_values else results

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Pass all arguments to the language model's `generate`, and return its result."""
        return self.pretrained_model.generate(*args, **kwargs)


class AutoModelForCausalLMWithValueHead(PreTrainedModelWrapper):
    """A decoder-only language model with a value head. `PreTrainedModelWrapper` has the arguments and methods."""

    is_encoder_decoder = False
    transformers_parent_class = AutoModelForCausalLM


class AutoModelForSeq2SeqLMWithValueHead(PreTrainedModelWrapper):
    """An encoder-decoder with a value head on its decoder. `PreTrainedModelWrapper` has the arguments and methods."""

    is_encoder_decoder = True
    transformers_parent_class = AutoModelForSeq2SeqLM
    lm_head_namings = ("lm_head", "embed_out", "output_projection")  # for scripts, which look for the head by name


def _find_trained_tensors(name: str, source: dict[str, Any]) -> str | None:
    """Find the critic's tensors that a trainer saved in the policy's folder, or pushed to the critic's repo."""
    if (path := find_file(name, f"{CRITIC_FOLDER}/{TENSORS_FILE}", source)) or os.path.isdir(name):
        return path
    if (paired := paired_critic(name, source)) is None:
        return None
    try:
        return find_file(paired[0], TENSORS_FILE, source | {"revision": paired[1]})
    except OSError as error:
        raise OSError(
            f"The critic of {name} is in {paired[0]}, which cannot be read. Pass a token that has access. "
            "For a new value head, load the language model yourself and pass that."
        ) from error


def _read_head(name: str, source: dict[str, Any]) -> dict[str, Tensor] | None:
    """Load the saved value head, or return None if there is none.

    The head may be among the tensors that a trainer saved, in `HEAD_FILE`, or among the model's weights, where
    TRL put it.
    """

    find = partial(find_file, name, source=source)

    def read(filename: str) -> dict[str, Tensor]:
        if (path := find(filename)) is None:
            return {}
        if filename.endswith(".bin"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        with safe_open(path, "pt") as file:
            return {key: file.get_tensor(key) for key in {*HEAD_KEYS} & {*file.keys()}}

    if find(HEAD_FILE) is None and (trained := _find_trained_tensors(name, source)):
        with safe_open(trained, "pt") as file:
            if {f"v_head.{key}" for key in file.keys()} == {*HEAD_KEYS}:  # noqa: SIM118
                return {key: file.get_tensor(key.removeprefix("v_head.")) for key in HEAD_KEYS}
    for filename in (HEAD_FILE, "model.safetensors", "pytorch_model.bin"):
        files = {filename}
        if (index := find(f"{filename}.index.json")) is not None:
            weight_map = json.loads(Path(index).read_text(encoding="utf-8"))["weight_map"]
            files = {weight_map[key] for key in HEAD_KEYS if key in weight_map}
        state = {key: tensor for file in files for key, tensor in read(file).items()}
        if all(key in state for key in HEAD_KEYS):
            return state
    return None
