"""Tracing which Hub repos a model's weights came from, so that private weights are not published by accident."""

import json
import re
from pathlib import Path

from huggingface_hub import metadata_load
from peft import PeftModel
from torch import nn

from .loading import is_hub_id, source_name
from .parts import Model, base_of

UNKNOWN_ADAPTER = "an adapter of unknown origin"  # PEFT does not record where it loaded one from
SETTINGS_FILE = "training_args.json"


def own_name(model: Model) -> str:
    """Return the model's id or folder, or '' if unknown. For a PEFT model that is the adapter's, not the base's."""
    return getattr(base_of(model), "adapter_name_or_path", "") if isinstance(model, PeftModel) else source_name(model)


def source_repos(model: Model) -> list[str]:
    """List the Hub repos that the model's weights came from. The list may hold `UNKNOWN_ADAPTER`."""
    if (recorded := vars(base_of(model)).get("export_metadata", {}).get("source_repos")) is not None:
        return recorded
    names = [own_name(model), *map(source_name, model.modules())]
    repos = [repo for name in dict.fromkeys(filter(None, names)) for repo in _repos_behind(name)]
    if isinstance(model, PeftModel) and not own_name(model) and not _is_untrained_lora(model):
        repos.append(UNKNOWN_ADAPTER)
    return list(dict.fromkeys(repos))


def policy_source_repos(policy: Model) -> list[str]:
    """List a policy's source repos without `UNKNOWN_ADAPTER`, since the policy's own repo publishes that adapter."""
    return [repo for repo in source_repos(policy) if repo != UNKNOWN_ADAPTER]


def _is_untrained_lora(model: nn.Module) -> bool:
    outputs = [weight for name, weight in model.named_parameters() if ".lora_B." in name]
    return bool(outputs) and not any(weight.is_meta or weight.any() for weight in outputs)


def _repos_behind(name: str) -> list[str]:
    """Return a Hub id as it is. For a folder, return the repos that its path, card, config and settings name."""
    if is_hub_id(name):
        return [name]
    folder = Path(name).resolve()
    if cached := re.search(r"models--([^/]+)/snapshots/", folder.as_posix()):
        return [cached[1].replace("--", "/")]
    config, settings = (_read_json(folder / file) for file in ("config.json", SETTINGS_FILE))
    card = metadata_load(folder / "README.md") if (folder / "README.md").is_file() else None
    bases = (card or {}).get("base_model") or []
    repos = [*config.get("source_repos", []), *([bases] if isinstance(bases, str) else bases)]
    if settings.get("push_to_hub") or settings.get("hub_private_repo"):
        repos.append(settings.get("hub_model_id") or "")
    return [repo for repo in repos if repo == UNKNOWN_ADAPTER or is_hub_id(repo)]


def _read_json(path: Path) -> dict:
    return json.loads(path.read_bytes()) if path.is_file() else {}
