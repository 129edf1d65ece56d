"""`trainer.model`, which a script for GRPO takes to be the policy."""

from collections.abc import Callable
from typing import Any

from ..wrappers.wrapper import PolicyAndValueWrapper

# Only these are passed on, since Trainer and the back ends look for other names to learn what kind of model they have.
POLICYS_MEMBERS = frozenset(
    {
        *("generate", "generation_config", "can_generate", "device", "dtype", "name_or_path"),
        *("num_parameters", "get_memory_footprint", "print_trainable_parameters", "get_nb_trainable_parameters"),
        *("merge_adapter", "unmerge_adapter", "base_model", "get_base_model"),
        *("peft_config", "active_adapter", "active_adapters", "set_adapter", "load_adapter", "disable_adapter"),
        "enable_input_require_grads",
    }
)


class PolicyInFront(PolicyAndValueWrapper):
    """Holds the policy and the critic, and acts as the policy when a script calls, saves or merges it."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name in POLICYS_MEMBERS:
                return getattr(self.policy, name)
            raise AttributeError(
                f"trainer.model holds the policy and the critic, and has no {name!r}. Use trainer.model.policy."
            ) from None

    def forward(self, *inputs: Any, work: Callable[[], Any] | None = None, **keywords: Any) -> Any:
        """Run the policy, or the function `work` that the trainer passes."""
        return self.policy(*inputs, **keywords) if work is None else work()

    def merge_and_unload(self, *arguments: Any, **keywords: Any) -> Any:
        """Merge the policy's adapter, and return the merged model, which is the policy from now on."""
        self.policy = self.policy.merge_and_unload(*arguments, **keywords)
        return self.policy

    def save_pretrained(self, *arguments: Any, **keywords: Any) -> Any:
        """Call the policy's own method. `trainer.save_model` also saves the critic."""
        return self.policy.save_pretrained(*arguments, **keywords)

    def push_to_hub(self, *arguments: Any, **keywords: Any) -> Any:
        """Call the policy's own method. `trainer.push_to_hub` also pushes the critic."""
        return self.policy.push_to_hub(*arguments, **keywords)
