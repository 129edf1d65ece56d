"""One forward pass of a policy, or of a model with a `score` head. The results of all sequences are concatenated."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed.tensors import is_partitioned
from ..modeling.adapter import adapter_for
from ..modeling.critics import apply_head
from ..modeling.parts import Model, base_of
from ..types import TokenOutputs, TokenSequence
from . import vocabulary_head
from .logits import fp32_logits
from .packing import PackedBatch, pick


def forward_policy(
    policy: Model,
    sequences: Sequence[TokenSequence],
    temperature: float,
    value_head: Callable[[Tensor], Tensor] | None = None,
    with_router: bool = False,
    with_states: bool = False,
) -> TokenOutputs:
    """Compute the policy's log-probabilities and entropy at `temperature`.

    Args:
        policy: A language model in `ppo_mode`.
        sequences: What to run it on.
        temperature: Logits are divided by this.
        value_head: A head on the policy's backbone. If given, its values are returned too.
        with_router: Whether to return the router logits of a mixture of experts too.
        with_states: Whether to return the hidden states at each `values_at` too.
    """
    packed, adapter = PackedBatch(policy, sequences), adapter_for(policy)
    needs_hidden = with_states or value_head is not None
    inputs = packed.inputs | ({"output_router_logits": True} if with_router else {})
    if adapter.is_fast and _is_bare_linear(head := adapter.lm_head):
        (hidden, output), (scale, cap) = adapter.run_backbone(inputs), adapter.logit_transform
        logprobs, entropy = vocabulary_head.from_hidden_states(
            pick(hidden, packed.logprob_index), head, packed.targets, scale / temperature, cap
        )
    else:
        with fp32_logits(policy), _recording_outputs(adapter.backbone, with_router) as recorded:
            inputs = {**packed.inputs, "use_cache": False, "output_hidden_states": needs_hidden}
            logits, output = logits_at(policy, packed.logprob_index, inputs)
        logprobs, entropy = vocabulary_head.from_logits(logits, packed.targets, 1 / temperature)
        hidden = adapter.last_hidden_states(output) if needs_hidden else logits
        if needs_hidden and recorded and adapter.has_plain_backbone:  # Gemma 3n's `hidden_states` have a further axis
            hidden = recorded[0].last_hidden_state
        output = recorded[0] if with_router else output
    states = pick(hidden, packed.value_index) if needs_hidden else None
    values = None if value_head is None or states is None else value_head(states)[:, 0].float()
    router_logits = _router_logits(output, packed) if with_router else None
    return TokenOutputs(logprobs, entropy, values, router_logits, states if with_states else None)


def forward_router(policy: Model, sequences: Sequence[TokenSequence]) -> Tensor:
    """Compute only the router logits of a mixture of experts, as `[layers × tokens, experts]`."""
    packed = PackedBatch(policy, sequences)
    return _router_logits(adapter_for(policy).run_backbone({**packed.inputs, "output_router_logits": True})[1], packed)


def _router_logits(output: Any, packed: PackedBatch) -> Tensor:
    if not getattr(output, "router_logits", None):
        raise ValueError("The policy gives no router logits to balance. Set router_aux_loss_coef=0.")
    index = packed.token_index
    layers = (logits.reshape(1, -1, logits.shape[-1]) for logits in output.router_logits)
    return torch.cat([pick(layer, index).to(index.device) for layer in layers])


@contextmanager
def _recording_outputs(backbone: nn.Module, with_router: bool) -> Iterator[list[Any]]:
    """Record the backbone's output in the yielded list. With `with_router`, make it return router logits.

    Passing `output_router_logits` to the full model would make it compute its own auxiliary loss.
    """
    outputs: list[Any] = []

    def ask(_backbone: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple:
        return args, kwargs | {"output_router_logits": True}

    with ExitStack() as hooks:
        if with_router:
            hooks.push(backbone.register_forward_pre_hook(ask, with_kwargs=True))
        hooks.push(backbone.register_forward_hook(lambda _, args, output: outputs.append(output)))
        yield outputs


def linear_head(model: Model) -> nn.Linear | None:
    """Return the model's `score` head if it is a single linear layer, which PEFT may have wrapped, or else None."""
    head = base_of(model).score
    head = getattr(head, "original_module", head)
    return head if type(head) is nn.Linear else None


def forward_scores(model: Model, sequences: Sequence[TokenSequence]) -> Tensor:
    """Compute `score(hidden states)` at each `values_at`, as `[positions, labels]`."""
    if linear_head(model) is not None:
        return apply_head(model, forward_backbone(model, sequences)).float()
    packed = PackedBatch(model, sequences)
    scores = apply_head(model, adapter_for(model).run_backbone(packed.inputs)[0])  # it may look across positions
    return pick(scores if scores.ndim == 3 else scores[..., None], packed.value_index).float()


def forward_backbone(model: Model, sequences: Sequence[TokenSequence]) -> Tensor:
    """Compute the backbone's hidden states at each `values_at`."""
    packed = PackedBatch(model, sequences)
    return pick(adapter_for(model).run_backbone(packed.inputs)[0], packed.value_index)


def logits_at(policy: Model, index: Tensor, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
    """Run the policy's own `forward`, but compute logits only at the flattened positions in `index`."""
    narrowed = []  # stays empty if the model computes its logits without calling the head

    def narrow(_head: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        narrowed.append(True)
        return (pick(arguments[0], index)[None], *arguments[1:])

    with adapter_for(policy).lm_head.register_forward_pre_hook(narrow):
        output = policy(**inputs, return_dict=True)
    return output.logits[0] if narrowed else pick(output.logits, index), output


def _is_bare_linear(head: nn.Module) -> bool:
    """Tell whether the head is a plain linear layer, with no adapter, quantization, offloading or ZeRO-3."""
    hooked = head._forward_hooks or head._forward_pre_hooks or "forward" in vars(head)
    return type(head) is nn.Linear and not hooked and not is_partitioned(head.weight)
