"""A reward model that is a second adapter on a policy's base, as TRL's `reward_adapter` was."""

from typing import Any

import torch
from peft import PeftConfig, PeftModel, load_peft_weights
from torch import Tensor, nn

from ..modeling.adapter import adapter_for
from ..modeling.copies import critic_beside, duplicate, keeps_base
from ..modeling.parts import Model, base_of


class RewardAdapter:
    """A reward model that shares the policy's frozen weights but not its modules, so scoring switches no adapter.

    Args:
        name: The id or folder of a sequence classifier's adapter, with its `score` head.
        source: Keywords for the Hub.
    """

    def __init__(self, policy: Model, name: str, **source: Any) -> None:
        if not isinstance(policy, PeftModel):
            raise ValueError("reward_adapter shares the frozen base of a policy's adapter. Pass a peft_config too.")
        if not all(map(keeps_base, (policy.active_peft_config, PeftConfig.from_pretrained(name, **source)))):
            raise ValueError(
                "reward_adapter needs both adapters to leave their base as it is, unlike PiSSA, OLoRA or `bias`. "
                "Load the reward model by itself."
            )
        saved = load_peft_weights(name, device="cpu", **source)
        head = {key.rpartition(".")[2]: tensor for key, tensor in saved.items() if key.split(".")[-2] == "score"}
        if "weight" not in head:
            raise ValueError(f"{name} has no `score` head. Train the reward adapter with task_type='SEQ_CLS'.")
        classifier = critic_beside(duplicate(policy, {id(weight): weight for weight in policy.parameters()}).unload())
        labels, width = head["weight"].shape
        classifier.score = nn.Linear(width, labels, "bias" in head).to(classifier.score.weight)
        self.model = PeftModel.from_pretrained(classifier, name, **source).eval()

    @torch.no_grad()
    def scores(self, device: torch.device, **inputs: Any) -> Tensor:
        """Return the `[batch, tokens, labels]` scores."""
        for tensor in (*self.model.parameters(), *self.model.buffers()):  # the policy may have moved
            tensor.data = tensor.data.to(device)
        return base_of(self.model).score(adapter_for(self.model).run_backbone(inputs)[0])
