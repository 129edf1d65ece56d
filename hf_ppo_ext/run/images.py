"""Whether a run can take images, and what has to hold for that."""

import re
from collections.abc import Sequence
from typing import Any

from peft import PeftConfig

from ..backends.replicated import Backend
from ..config import PPOConfig
from ..data.images import ImageReader
from ..distributed.ranks import Ranks
from ..forward.passes import linear_head
from ..forward.tower import Tower, have_equal_towers
from ..modeling.adapter import MultimodalAdapter, adapter_for
from ..modeling.parts import Model
from ..rewards.models import RewardModel


def image_reader(
    processor: Any,
    policy: Model,
    peft_config: PeftConfig | None,
    value_model: Model | None,
    ref_model: Model | None,
    judges: Sequence[RewardModel],
    has_rollout_func: bool,
) -> ImageReader:
    """Return the run's reader of images, still without a tower. An obstacle is raised only when an image turns up."""
    token_id, obstacle = adapter_for(policy).image_token_id, adapter_for(policy).why_no_images
    if obstacle or processor is None:
        lacks_processor = "the trainer has only a tokenizer. Pass the model's processor as processing_class"
        return ImageReader(None, token_id, obstacle or lacks_processor)
    starts = (judge.model for judge in judges if judge.can_start_critic)
    critic = next(starts, None) if value_model is None else value_model
    obstacles: list[Any] = [
        has_rollout_func and "a rollout_func samples from token ids, which cannot hold images. Remove the rollout_func",
        *(_judge_obstacle(judge) for judge in judges),
        peft_config is not None and _adapter_obstacle(peft_config, policy),
        critic is not None and _critic_obstacle(critic, policy),
        ref_model is not None and _reference_obstacle(ref_model, policy),
    ]
    return ImageReader(processor, token_id, next(filter(None, obstacles), None))


def setting_obstacle(args: PPOConfig) -> str | None:
    """Name a setting that rules out images, with the remedy. Returns None if there is no such setting."""
    if args.has_outside_engine and not (args.use_vllm and args.vllm_mode == "colocate"):
        return "a vLLM server and continuous batching take no images. Use vllm_mode='colocate', or the built-in engine"
    return "max_staleness=1 does not work with images. Remove it" if args.max_staleness else None


def choose_tower(policy: Model, backend: Backend) -> Tower:
    """Return the policy's tower, or a copy if the back end is going to shard the policy."""
    if backend.sharded:
        return Tower.whole_copy(policy, backend.autocast, backend.accelerator.device, backend.ranks)
    return Tower.of(policy, backend.autocast)


def _judge_obstacle(judge: RewardModel) -> str | None:
    if not judge.reads_ids:
        return None
    return (
        f"the reward model {judge.name} reads the policy's token ids, and cannot see images. Pass its tokenizer in "
        "reward_processing_classes to let it score the text alone, or run it inside a reward function"
    )


def _adapter_obstacle(config: PeftConfig, policy: Model) -> str | None:
    """Find a target that asks for the tower. A target such as "q_proj" also matches there, and stays frozen there."""
    tower, modules = MultimodalAdapter(policy).tower, dict(policy.named_modules())
    frozen, targets = {*tower.modules()}, getattr(config, "target_modules", None) or ()
    asked = []
    if isinstance(targets, str) and any(name in targets for name, _ in tower.named_children()):
        asked += [targets for name, module in modules.items() if module in frozen and re.fullmatch(targets, name)]
    for target in [*(() if isinstance(targets, str) else sorted(targets)), *(config.modules_to_save or ())]:
        matches = [module for name, module in modules.items() if f".{name}".endswith(f".{target}")]
        asked += [target] if matches and frozen.issuperset(matches) else []
    return (
        f"the vision tower and its projector cannot be trained. Remove {asked[0]!r} from peft_config" if asked else None
    )


def _critic_obstacle(critic: Model, policy: Model) -> str | None:
    remedy = "Pass the policy's id or folder as value_model"
    if adapter_for(policy).around(adapter_for(critic).backbone) is None or linear_head(critic) is None:
        return f"the critic must be the policy's kind of language model under a linear head to read images. {remedy}"
    if adapter_for(critic).unused_parts() and not _have_equal_towers(critic, policy):
        return f"the critic has another vision tower than the policy, and all models must share one. {remedy}"
    return None


def _reference_obstacle(reference: Model, policy: Model) -> str | None:
    if _have_equal_towers(reference, policy):
        return None
    return "ref_model lacks the policy's vision tower, and all models must share one. Pass ref_model=None"


def _have_equal_towers(first: Model, second: Model) -> bool:
    return Ranks.current().gather(have_equal_towers(first, second))[0]  # the others may not have loaded weights yet
