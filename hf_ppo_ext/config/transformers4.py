"""The fields that TRL's `PPOConfig` had in 0.12 to 1.12 and has lost since, nearly all with transformers 4."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .bounds import UNIT, Fixed, setting

# The old name, and today's
RENAMED = {
    "exp_name": "run_name",
    "evaluation_strategy": "eval_strategy",
    "no_cuda": "use_cpu",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    "push_to_hub_token": "hub_token",
    "torchdynamo": "torch_compile_backend",
}
NO_APEX = "mixed precision is always torch's own"
# Fields that are accepted only at their default, and why
REFUSED = {
    "save_safetensors": "weights are always safetensors, tied ones too",
    "group_by_length": "a rollout of equally long prompts would be biased, and passes are sorted by length anyway",
    "split_batches": "each process draws its own share of a rollout",
    "dispatch_batches": "each process draws its own share of a rollout",
    "fsdp_min_num_params": "FSDP wraps whole layers",
    "include_inputs_for_metrics": "evaluation keeps no predictions",
    "use_legacy_prediction_loop": "evaluation keeps no predictions",
    "past_index": "PPO keeps no state between batches",
    "fp16_opt_level": NO_APEX,
    "fp16_backend": NO_APEX,
    "half_precision_backend": NO_APEX,
    **dict.fromkeys(("jit_mode_eval", "use_ipex", "ray_scope", "mp_parameters"), "transformers has dropped it"),
    **dict.fromkeys(("tpu_num_cores", "tpu_metrics_debug"), "TPUs are not supported"),
}


def _renamed(default: Any, name: str) -> Any:
    return setting(default, f"An older name of `{RENAMED[name]}`.")


def _refused(default: Any, name: str) -> Any:
    return setting(default, f"Only the default is accepted: {REFUSED[name]}.")


@dataclass(kw_only=True)
class Transformers4Fields:
    """`apply_older_fields` turns each of these into today's settings, or refuses it."""

    logging_dir: str | None = setting(
        None, "TensorBoard's folder. If unset, it is inside `output_dir`.", fixed=Fixed.WITH_TRAINER
    )
    warmup_ratio: float | None = setting(
        None, "The share of all updates that warm up. A `warmup_steps` of 1 or more overrides it.", UNIT
    )
    overwrite_output_dir: bool = setting(False, "Has no effect. The trainer always accepts a folder that has files.")
    include_tokens_per_second: bool = setting(False, "Log how many tokens the run trained on, and how fast.")
    use_mps_device: bool = setting(False, "Raise an error unless Apple's GPU is available.")
    adafactor: bool = setting(False, "The same as `optim='adafactor'`.")
    push_to_hub_model_id: str | None = setting(None, "The part of `hub_model_id` after the slash.")
    push_to_hub_organization: str | None = setting(None, "The part of `hub_model_id` before the slash.")
    fsdp_transformer_layer_cls_to_wrap: str | None = setting(
        None, "Sets `transformer_layer_cls_to_wrap` in `fsdp_config`."
    )
    exp_name: str | None = _renamed(None, "exp_name")
    evaluation_strategy: str | None = _renamed(None, "evaluation_strategy")
    no_cuda: bool = _renamed(False, "no_cuda")
    per_gpu_train_batch_size: int | None = _renamed(None, "per_gpu_train_batch_size")
    per_gpu_eval_batch_size: int | None = _renamed(None, "per_gpu_eval_batch_size")
    push_to_hub_token: str | None = _renamed(None, "push_to_hub_token")
    torchdynamo: str | None = _renamed(None, "torchdynamo")
    save_safetensors: bool = _refused(True, "save_safetensors")
    group_by_length: bool = _refused(False, "group_by_length")
    split_batches: bool = _refused(False, "split_batches")
    dispatch_batches: bool = _refused(False, "dispatch_batches")
    fsdp_min_num_params: int = _refused(0, "fsdp_min_num_params")
    include_inputs_for_metrics: bool = _refused(False, "include_inputs_for_metrics")
    use_legacy_prediction_loop: bool = _refused(False, "use_legacy_prediction_loop")
    past_index: int = _refused(-1, "past_index")
    fp16_opt_level: str = _refused("O1", "fp16_opt_level")
    fp16_backend: str = _refused("auto", "fp16_backend")
    half_precision_backend: str = _refused("auto", "half_precision_backend")
    jit_mode_eval: bool = _refused(False, "jit_mode_eval")
    use_ipex: bool = _refused(False, "use_ipex")
    ray_scope: str = _refused("last", "ray_scope")
    mp_parameters: str = _refused("", "mp_parameters")
    tpu_num_cores: int | None = _refused(None, "tpu_num_cores")
    tpu_metrics_debug: bool = _refused(False, "tpu_metrics_debug")

    def __setattr__(self, name: str, value: Any) -> None:
        is_late = vars(self).get("has_applied_older_fields") and name in Transformers4Fields.__dataclass_fields__
        if is_late and name not in ("logging_dir", "overwrite_output_dir") and value != getattr(self, name):
            if name in RENAMED:
                setattr(self, RENAMED[name], value)
                return
            if name != "warmup_ratio":
                raise AttributeError(f"{name} acts only as an argument of PPOConfig. Pass it there.")
            self.warmup_steps = _as_steps(value or 0)
        super().__setattr__(name, value)


def _as_steps(ratio: float) -> float:
    return min(ratio, math.nextafter(1, 0))  # 1 would mean one update


def apply_older_fields(config: Any) -> None:
    """Copy the older fields of `config` into today's, before `TrainingArguments` reads those."""
    for name, reason in REFUSED.items():
        if (value := getattr(config, name)) not in (None, getattr(Transformers4Fields, name)):
            raise ValueError(f"{name}={value!r} is not supported: {reason}. Remove the setting.")
    UNIT.check("warmup_ratio", config.warmup_ratio)
    if config.warmup_ratio and config.warmup_steps < 1:
        config.warmup_steps = _as_steps(config.warmup_ratio)
    wanted = {new: (old, getattr(config, old)) for old, new in RENAMED.items()}
    wanted["optim"] = "adafactor", config.adafactor and "adafactor"
    if config.include_tokens_per_second and config.include_num_input_tokens_seen in (False, "no"):
        config.include_num_input_tokens_seen = "all"
    if config.push_to_hub_model_id or config.push_to_hub_organization:
        name = config.push_to_hub_model_id or Path(config.output_dir or "trainer_output").name
        wanted["hub_model_id"] = "push_to_hub_model_id", "/".join(filter(None, (config.push_to_hub_organization, name)))
    if config.run_name:  # in TRL the two fields were separate, and trackers read this field
        del wanted["run_name"]
    for new, (old, value) in wanted.items():
        if value and getattr(config, new) not in (value, getattr(type(config), new)):
            raise ValueError(f"{old} and {new} both set the same thing, and they differ. Keep {new}.")
        if value:
            setattr(config, new, value)
    for old in RENAMED.keys() - {"exp_name"}:  # so that each value, which may be a secret, is stored only once
        setattr(config, old, getattr(Transformers4Fields, old))
    if layer := config.fsdp_transformer_layer_cls_to_wrap:
        if isinstance(config.fsdp_config, str):
            raise ValueError("Move fsdp_transformer_layer_cls_to_wrap into the file that fsdp_config names.")
        config.fsdp_config = {"transformer_layer_cls_to_wrap": [layer], **(config.fsdp_config or {})}
    if config.use_mps_device and not torch.backends.mps.is_available():
        raise ValueError("use_mps_device is set, and this machine has no such device. Remove it.")
    config.has_applied_older_fields = True
