"""One forward pass of a policy, or of a model with a `score` head. Results are flat: sequence after sequence."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..distributed.tensors import is_partitioned
from ..modeling.adapter import adapter_for
from ..modeling.parts import Model, base_of
from ..types import TokenOutputs, TokenSequence
from . import vocabulary_head
from .packing import PackedBatch, pick


def forward_policy(
    policy: Model, sequences: Sequence[TokenSequence], temperature: float, value_head: nn.Module | None = None
) -> TokenOutputs:
    """Compute the tempered policy's log-probabilities and entropy, and values if a head shares its backbone."""
    packed, adapter = PackedBatch(policy, sequences), adapter_for(policy)
    if adapter.is_fast and _is_bare_linear(head := adapter.lm_head):
        hidden, (scale, cap) = adapter.hidden_states(packed.inputs), adapter.logit_transform
        logprobs, entropy = vocabulary_head.from_hidden_states(
            pick(hidden, packed.logprob_index), head, packed.targets, scale / temperature, cap
        )
    else:
        inputs = {**packed.inputs, "use_cache": False, "output_hidden_states": value_head is not None}
        logits, output = logits_at(policy, packed.logprob_index, inputs)
        logprobs, entropy = vocabulary_head.from_logits(logits, packed.targets, 1 / temperature)
        hidden = output.hidden_states[-1] if value_head is not None else logits
    values = None if value_head is None else value_head(pick(hidden, packed.value_index))[:, 0].float()
    return TokenOutputs(logprobs, entropy, values)


def forward_scores(model: Model, sequences: Sequence[TokenSequence]) -> Tensor:
    """Compute `score(hidden states)` at each `values_at`, as `[positions, labels]`."""
    head = base_of(model).score
    if type(getattr(head, "original_module", head)) is nn.Linear:  # as it is, or wrapped by PEFT
        return head(forward_backbone(model, sequences)).float()
    packed = PackedBatch(model, sequences)
    scores = head(adapter_for(model).hidden_states(packed.inputs))  # a custom head may look across positions
    return pick(scores if scores.ndim == 3 else scores[..., None], packed.value_index).float()


def forward_backbone(model: Model, sequences: Sequence[TokenSequence]) -> Tensor:
    """Compute the backbone's hidden states at each `values_at`."""
    packed = PackedBatch(model, sequences)
    return pick(adapter_for(model).hidden_states(packed.inputs), packed.value_index)


def logits_at(policy: Model, index: Tensor, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
    """Run the policy's own `forward`, but let its head see only the flattened positions in `index`."""
    narrowed = []

    def narrow(_head: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        narrowed.append(True)
        return (pick(arguments[0], index)[None], *arguments[1:])

    with adapter_for(policy).lm_head.register_forward_pre_hook(narrow):
        output = policy(**inputs, return_dict=True)
    return output.logits[0] if narrowed else pick(output.logits, index), output


def _is_bare_linear(head: nn.Module) -> bool:
    """Tell whether the head is only a product, with no adapter, quantization, offloading or ZeRO-3."""
    hooked = head._forward_hooks or head._forward_pre_hooks or "forward" in vars(head)
    return type(head) is nn.Linear and not hooked and not is_partitioned(head.weight)
