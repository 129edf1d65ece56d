"""A published critic, put to use."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from ..distributed.ranks import Ranks
from ..rollout.prompts import encode_text, token_ids
from ..rollout.randomness import Dice
from ..rollout.sampling import sample
from ..saving.exports import CRITIC_FOLDER
from .architectures import Model, context_window, has_score_head, vocabulary_size
from .forward import read_scores
from .layout import Span
from .loading import find_tokenizer, hub_keywords
from .runner import Runner
from .vocabulary import vocabulary_mismatch

Text = str | list[dict[str, Any]]  # plain text, or chat messages


class TokenValues(NamedTuple):
    tokens: list[str]  # joined, they give the text
    values: list[float]  # the value once each token has been read


class Critic:
    """Estimates the return that its policy will collect from a prompt or a partial response."""

    def __init__(self, model: Model, tokenizer: Any, batch_size: int = 16) -> None:
        if not has_score_head(model) or getattr(model.score, "out_features", 1) != 1:
            raise ValueError("A critic is a decoder with a one-label `score` head, as save_value_model writes it.")
        self.model, self.tokenizer = model, tokenizer
        self._runner = Runner(batch_size)

    @classmethod
    def from_pretrained(cls, name_or_path: str | os.PathLike, batch_size: int = 16, **kwargs: Any) -> "Critic":
        """Open a critic's repo or folder, or a policy's folder that has one inside. `kwargs` go to transformers."""
        name = os.fspath(name_or_path)
        if os.path.isdir(inner := os.path.join(name, CRITIC_FOLDER)):
            name = inner
        if os.path.isdir(name) and not os.path.isfile(os.path.join(name, "config.json")):
            raise ValueError(f"{name} holds no exported critic. Train with save_value_model=True.")
        model, report = AutoModelForSequenceClassification.from_pretrained(name, output_loading_info=True, **kwargs)
        if report["missing_keys"]:
            raise ValueError(f"{name} is not a critic: it has no trained `score` head. Name the critic's repo.")
        if (tokenizer := find_tokenizer(name, **hub_keywords(kwargs))) is None:
            raise ValueError(f"{name} has no tokenizer. Use Critic(model, tokenizer).")
        return cls(model, tokenizer, batch_size)

    def score(self, texts: Text | Sequence[Text]) -> list[float]:
        """The expected return after each text. A chat that ends with the assistant is a partial response."""
        return self._last_values(self._encode(texts))

    def token_values(self, texts: Text | Sequence[Text]) -> list[TokenValues]:
        """The expected return after each token of each text."""
        sequences = self._encode(texts)
        values = self._values([Span(ids, values_at=range(len(ids))) for ids in sequences])
        return [TokenValues(self._pieces(ids), row.tolist()) for ids, row in zip(sequences, values, strict=True)]

    def generate(
        self,
        policy: Model,
        prompts: Text | Sequence[Text],
        *,
        max_new_tokens: int = 64,
        num_candidates: int = 4,
        chunk_tokens: int = 4,
        temperature: float = 0.7,
        seed: int | None = None,
    ) -> list[str]:
        """Continue each prompt: sample `num_candidates` chunks, keep the one of highest value, and repeat until EOS."""
        if min(max_new_tokens, num_candidates, chunk_tokens) < 1 or temperature <= 0:
            raise ValueError("max_new_tokens, num_candidates and chunk_tokens must be at least 1, temperature above 0.")
        policy = getattr(policy, "pretrained_model", policy)
        if evidence := vocabulary_mismatch(self.model, None, policy, self.tokenizer):
            raise ValueError(f"The critic belongs to another policy: {evidence}.")
        starts = self._encode(prompts, room=max_new_tokens)
        responses: list[list[int]] = [[] for _ in starts]
        dice = Dice((int(torch.randint(2**31, ())) if seed is None else seed,), Ranks())
        stop_ids = {self.tokenizer.eos_token_id} - {None}
        for written in range(0, max_new_tokens, chunk_tokens):
            rows = [row for row, response in enumerate(responses) if not stop_ids & {*response[-1:]}]
            stems = [starts[row] + responses[row] for row in rows for _ in range(num_candidates)]
            length = min(chunk_tokens, max_new_tokens - written)
            chunks = sample(self._runner, policy, stems, dice.throw(len(stems), length), length, temperature, stop_ids)
            values = self._last_values([stem + chunk.tokens for stem, chunk in zip(stems, chunks, strict=True)])
            for number, row in enumerate(rows):
                candidates = range(number * num_candidates, (number + 1) * num_candidates)
                responses[row] += chunks[max(candidates, key=values.__getitem__)].tokens
        return [self.tokenizer.decode(response, skip_special_tokens=True) for response in responses]

    def _encode(self, texts: Any, room: int = 0) -> list[list[int]]:
        is_one = isinstance(texts, str) or (len(texts) > 0 and isinstance(texts[0], dict))
        window, sequences = context_window(self.model), []
        for index, text in enumerate([texts] if is_one else texts):
            what = f"Text {index}"
            sequences.append(token_ids(encode_text(self.tokenizer, text, what), vocabulary_size(self.model), what))
            if window is not None and len(sequences[-1]) + room > window:
                raise ValueError(
                    f"{what} needs {len(sequences[-1]) + room} positions of the critic's {window}. Shorten it."
                )
        return sequences

    def _values(self, spans: list[Span]) -> list[Tensor]:
        offset = getattr(self.model.config, "value_offset", 0.0)
        return self._runner.read(
            self.model, lambda batch: read_scores(self.model, batch)[:, 0] + offset, spans, "values_at"
        )

    def _last_values(self, sequences: list[list[int]]) -> list[float]:
        return [value.item() for value in self._values([Span(ids, values_at=[len(ids) - 1]) for ids in sequences])]

    def _pieces(self, ids: list[int]) -> list[str]:
        """What each token adds to the text. Decoding them one by one would lose spaces and split characters."""
        pieces, shown = [], 0
        for end in range(1, len(ids) + 1):
            text = self.tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
            text = text if end == len(ids) else text.rstrip("\N{REPLACEMENT CHARACTER}")
            pieces.append(text[shown:])
            shown = max(shown, len(text))
        return pieces
