"""Rows of tokens that grow, and that can be copied or dropped, with a model's output after each row's last token."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import Cache

from ..forward.passes import forward_scores, logits_at
from ..modeling.adapter import adapter_for
from ..modeling.parts import Model, base_of, compute_dtype, has_score_head
from ..rollout.batches import UncachedBatch
from ..rollout.trial import FIRST_ID, MODEL_ERRORS
from ..types import Stem, TokenSequence

# The gap between a cached and a whole pass that rounding explains, as a share of the output, in fp32 and in 16 bits
FULL_TOLERANCE, HALF_TOLERANCE = 2e-3, 0.1


class Reader:
    """Reads every row from its start for each output. That is slow, and right for any model in `ppo_mode`.

    The output is `[rows, vocabulary]` logits of a policy, or `[rows, 1]` values of a critic.
    """

    def __init__(self, model: Model, prompts: Sequence[list[int]]) -> None:
        self.model = model
        self.stems: list[Stem] = [(ids, []) for ids in prompts]

    def output(self) -> Tensor:
        if not has_score_head(self.model):
            return UncachedBatch(self.model, self.stems, 0).logits
        return forward_scores(self.model, [TokenSequence.after(stem) for stem in self.stems])

    def append(self, tokens: list[int]) -> None:
        """Add a token to each row."""
        self.stems = [(ids, [*so_far, token]) for (ids, so_far), token in zip(self.stems, tokens, strict=True)]

    def select(self, rows: list[int]) -> None:
        """Go on with `rows`, which may repeat."""
        self.stems = [self.stems[row] for row in rows]


class CachedReader(Reader):
    """Reads each token once, through whichever cache the model makes for left-padded rows."""

    latest: Tensor

    def __init__(self, model: Model, prompts: Sequence[list[int]]) -> None:
        super().__init__(model, prompts)
        adapter, self.device = adapter_for(model), next(model.parameters()).device
        self.prefix = "decoder_" if adapter.has_encoder else ""
        self.counts_positions = (
            not self.prefix and "position_ids" in inspect.signature(adapter.backbone.forward).parameters
        )
        inputs = adapter.generation_inputs(self.stems)
        inputs.pop("decoder_start_token_id", None)
        self.inputs: dict[str, Any] = {name: tensor.to(self.device) for name, tensor in inputs.items()}
        output = self._run()
        self.cache_name, self.cache = next(item for item in output.items() if isinstance(item[1], Cache))
        if adapter.has_encoder:
            del self.inputs["input_ids"]
            self.encoded = output.encoder_last_hidden_state

    def output(self) -> Tensor:
        return self.latest

    def append(self, tokens: list[int]) -> None:
        self.inputs[f"{self.prefix}input_ids"] = torch.tensor(tokens, device=self.device)[:, None]
        state = {self.cache_name: self.cache}
        if self.prefix:
            state["encoder_outputs"] = (self.encoded,)
        elif not any(hasattr(layer, "keys") for layer in self.cache.layers):  # without attention, no mask of the past
            self.inputs.pop("attention_mask", None)
        else:
            self.inputs["attention_mask"] = functional.pad(self.inputs["attention_mask"], (0, 1), value=1)
        self._run(**state)

    def select(self, rows: list[int]) -> None:
        index = torch.tensor(rows, device=self.device)
        self.cache.reorder_cache(index)
        self.inputs, self.latest = {name: tensor[index] for name, tensor in self.inputs.items()}, self.latest[index]
        if self.prefix:
            self.encoded = self.encoded[index]

    def _run(self, **state: Any) -> Any:
        inputs = {**self.inputs, **state, "use_cache": True}
        rows, width = inputs[f"{self.prefix}input_ids"].shape
        if self.counts_positions:
            inputs["position_ids"] = (inputs["attention_mask"].cumsum(dim=1) - 1).clamp(min=0)[:, -width:]
        if has_score_head(self.model):
            output = adapter_for(self.model).backbone(**inputs, return_dict=True)
            self.latest = base_of(self.model).score(output.last_hidden_state[:, -1]).float()
        else:
            self.latest, output = logits_at(self.model, torch.arange(1, rows + 1) * width - 1, inputs)
        return output


def choose_reader(model: Model, longest: int) -> type[Reader]:
    """Return `CachedReader` if on a few tokens it agrees with whole passes, and rows of `longest` tokens may use it."""
    adapter = adapter_for(model)
    if longest > (adapter.rope_switch or longest):  # at LongRoPE's switch, a row's cached keys no longer hold
        return Reader
    ids = [(FIRST_ID + place) % (adapter.vocabulary_size or FIRST_ID) for place in range(5)]

    def trial(kind: type[Reader]) -> Tensor:
        reader, outputs = kind(model, [ids, ids[:2]]), []
        for tokens in (ids[:3], ids[2:]):
            reader.select([1, 0, 0])
            reader.append(tokens)
            outputs.append(reader.output().float())
        return torch.cat(outputs)

    expected = trial(Reader)
    try:
        gap = (trial(CachedReader) - expected).abs().mean()
    except (*MODEL_ERRORS, RuntimeError, StopIteration):
        return Reader
    is_exact = all(compute_dtype(weight) == torch.float32 for weight in model.parameters())
    return CachedReader if gap <= expected.abs().mean() * (FULL_TOLERANCE if is_exact else HALF_TOLERANCE) else Reader
