"""One forward pass of a policy, or of a model with a `score` head. Results are flat: span after span."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from . import vocabulary_head
from .architectures import Model, backbone_of, base_of, is_fast_family, logit_transform
from .last_layer import reading_only
from .layout import Layout, Span, pick


class Readings(NamedTuple):
    logprobs: Tensor | None = None
    entropy: Tensor | None = None
    values: Tensor | None = None


def read_policy(policy: Model, spans: Sequence[Span], temperature: float, value_head: Model = None) -> Readings:
    """Log-probabilities and entropy of the tempered policy, and values if a head shares its backbone."""
    layout = Layout(policy, spans)
    head = base_of(policy).get_output_embeddings()
    if is_fast_family(policy) and _is_plain_linear(head):
        with reading_only(policy, layout.read_index):
            hidden = _hidden_states(policy, layout)
        scale, cap = logit_transform(base_of(policy))
        logprobs, entropy = vocabulary_head.from_hidden_states(
            pick(hidden, layout.logprob_index), head, layout.targets, scale / temperature, cap
        )
    else:
        inputs = {**layout.inputs, "use_cache": False, "output_hidden_states": value_head is not None}
        logits, output = logits_at(policy, layout.logprob_index, inputs)
        logprobs, entropy = vocabulary_head.from_logits(logits, layout.targets, 1 / temperature)
        hidden = output.hidden_states[-1] if value_head is not None else logits
    values = None if value_head is None else value_head(pick(hidden, layout.value_index))[:, 0].float()
    return Readings(logprobs, entropy, values)


def read_scores(model: Model, spans: Sequence[Span]) -> Tensor:
    """`score(hidden states)` at each `values_at`, as `[positions, labels]`."""
    head = base_of(model).score
    if type(getattr(head, "original_module", head)) is nn.Linear:  # as it is, or wrapped by PEFT
        return head(read_hidden_states(model, spans)).float()
    layout = Layout(model, spans)
    scores = head(_hidden_states(model, layout))  # a custom head may look across positions, so it sees them all
    return pick(scores if scores.ndim == 3 else scores[..., None], layout.value_index).float()


def read_hidden_states(model: Model, spans: Sequence[Span]) -> Tensor:
    """The backbone's output at each `values_at`."""
    layout = Layout(model, spans)
    with reading_only(model, index := layout.value_index):
        return pick(_hidden_states(model, layout), index)


def logits_at(policy: Model, index: Tensor, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
    """Run the policy's own `forward`, but let its head see only the flattened positions in `index`."""
    narrowed = []

    def narrow(_head: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        narrowed.append(True)
        return (pick(arguments[0], index)[None], *arguments[1:])

    with base_of(policy).get_output_embeddings().register_forward_pre_hook(narrow):
        output = policy(**inputs, return_dict=True)
    return output.logits[0] if narrowed else pick(output.logits, index), output


def _hidden_states(model: Model, layout: Layout) -> Tensor:
    backbone = backbone_of(model)
    if is_fast_family(model):
        return backbone(**layout.inputs, use_cache=False, return_dict=True).last_hidden_state
    return backbone(**layout.inputs, use_cache=False, return_dict=True, output_hidden_states=True).hidden_states[-1]


def _is_plain_linear(head: nn.Module) -> bool:
    """False where calling the head does more than a product: an adapter, quantization, offloading, ZeRO-3."""
    hooked = head._forward_hooks or head._forward_pre_hooks or "forward" in vars(head)
    return type(head) is nn.Linear and not hooked and not hasattr(head.weight, "ds_id")
