"""`Critic`: score texts, rank responses and guide generation with a trained value model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from ..data.chats import ChatFormat, row_keywords
from ..data.context import CONTEXT, context_of, with_context
from ..data.images import ImageReader, check_placeholders, refuse_cut_image
from ..data.messages import has_prefill, message_text
from ..data.prompts import PromptEncoder, token_ids
from ..data.tokenization import check_text, token_texts, truncate
from ..forward.passes import forward_scores
from ..forward.runner import Runner
from ..forward.tower import Tower, have_equal_towers
from ..modeling.adapter import adapter_for
from ..modeling.critics import critic_metadata, refuse_probe
from ..modeling.loading import as_policy, hub_keywords, load_classifier, paired_critic
from ..modeling.parts import Model, Name, has_score_head
from ..modeling.precision import compute_in_fp32
from ..modeling.processors import find_processing_class, processor_of, tokenizer_of
from ..modeling.vision import TEXT_ONLY
from ..modeling.vocabulary import vocabulary_mismatch
from ..reports import CriticReport
from ..sampling.stopping import ResponseEnd, StopStrings, end_of_turn_ids
from ..types import Prompt, TokenSequence
from ..utils.seeds import global_random_state_kept
from .guidance import Guidance
from .standalone import PARTS, CriticJob

Text = str | list[dict[str, Any]] | dict[str, Any]  # plain text, chat messages, or a dataset's row with a `prompt`


class TokenValues(NamedTuple):
    tokens: list[str]  # joined, they give the text
    values: list[float]  # the value once each token has been read


class Ranked(NamedTuple):
    response: str | list[int]
    value: float  # after its last token
    position: int  # among the responses as they were given


def _each(texts: Any) -> Sequence[Text]:
    """Return one text, chat or row, or several, as a sequence."""
    if isinstance(texts, str | Mapping):
        return [texts]  # type: ignore[list-item]
    return [texts] if len(texts) > 0 and isinstance(texts[0], dict) and "prompt" not in texts[0] else texts


def _row(text: Text) -> Mapping[str, Any]:
    return text if isinstance(text, Mapping) else {"prompt": text}


def _is_chat(text: Text) -> bool:
    return isinstance(_row(text).get("prompt"), list)


def _without_response(text: Text) -> tuple[Text, str]:
    """Split a chat into its prompt and its last message."""
    chat = _row(text).get("prompt")
    if not (isinstance(chat, list) and has_prefill(chat)):
        raise ValueError("finished=True needs `responses`, or chats that end with the assistant.")
    return {**_row(text), "prompt": chat[:-1]}, message_text(chat[-1])


class Critic:
    """Estimates the return that its policy will collect from a prompt or a partial response.

    Args:
        model: A model with a one-label `score` head.
        tokenizer: Its tokenizer, or its processor if it is to read images.
        batch_size: Sequences in one forward pass.
    """

    model: Model
    tokenizer: PreTrainedTokenizerBase
    processor: ProcessorMixin | None

    def __init__(
        self, model: Model | Name, tokenizer: PreTrainedTokenizerBase | ProcessorMixin, batch_size: int = 16
    ) -> None:
        if isinstance(model, Name):
            loaded = self.from_pretrained(model)
            model, tokenizer = loaded.model, tokenizer or loaded.processor or loaded.tokenizer
        refuse_probe(model)
        if not has_score_head(model) or getattr(model.score, "out_features", 1) != 1:
            raise ValueError("A critic is a model with a one-label `score` head, as save_value_model writes it.")
        self.model, self.tokenizer, self.processor = model, tokenizer_of(tokenizer), processor_of(tokenizer)
        self.report: CriticReport | None = None  # from `fit`
        self._runner = Runner(batch_size)

    @classmethod
    def from_pretrained(cls, name_or_path: str | os.PathLike, batch_size: int = 16, **kwargs: Any) -> "Critic":
        """Load a critic.

        Args:
            name_or_path: Its repo or folder, or those of a policy that was saved with its critic.
            batch_size: Sequences in one forward pass.
            kwargs: For transformers' `from_pretrained`.

        Returns:
            The critic.
        """
        name = os.fspath(name_or_path)
        if paired := paired_critic(name, hub_keywords(kwargs)):
            name, kwargs["revision"] = paired
        if os.path.isdir(name) and not os.path.isfile(os.path.join(name, "config.json")):
            raise ValueError(f"{name} holds no exported critic. Train with save_value_model=True.")
        model = load_classifier(name, "critic", **kwargs)
        if (tokenizer := find_processing_class(name, model, None, **hub_keywords(kwargs))) is None:
            raise ValueError(f"{name} has no tokenizer. Use Critic(model, tokenizer).")
        critic = cls(model, tokenizer, batch_size)
        compute_in_fp32(model.score)
        return critic

    @classmethod
    def fit(
        cls, model: Any, dataset: Any, output_dir: str | os.PathLike, *, eval_dataset: Any = None, **settings: Any
    ) -> "Critic":
        """Make a critic of the final score for any policy, measure it, and save it with its card.

        Args:
            model: The policy, or its id or folder. Its weights do not change.
            dataset: Prompts, as for `PPOTrainer`. Without a reward, each row also has a `completion` and its `score`.
            output_dir: The critic's folder.
            eval_dataset: Rows like those, for the report. Default: a tenth of the prompts is held out.
            settings: The reward, as `reward_funcs` or `reward_model`; the `value_model` to start from; the arguments of
                `PPOTrainer.fit_critic`; and `PPOConfig`'s settings for sampling, memory and the Hub.

        Returns:
            The critic, on the device that it was fitted on. Its `report` has the figures of its card.
        """
        parts = {name: settings.pop(name) for name in PARTS if name in settings}
        job = CriticJob(output_dir, settings)
        with global_random_state_kept(job.args.device):
            facts = job.run(model, dataset, eval_dataset, parts)
        critic = cls.from_pretrained(output_dir)
        critic.model.to(job.args.device)
        critic.report = facts.critic_report
        return critic

    def score(
        self,
        texts: Text | Sequence[Text],
        responses: str | Sequence[str] | None = None,
        *,
        context: str | Sequence[str] | None = None,
        finished: bool = False,
    ) -> list[float]:
        """Estimate the return after the last token of each text.

        Args:
            texts: One text or chat, or several. A chat that ends with the assistant is a partial response. Each may
                also be a dataset's row, whose `tools` and `chat_template_kwargs` then shape its `prompt`. Images
                go into a chat's image parts, or into a row's `image` or `images`.
            responses: For each, a whole or partial response. An encoder-decoder takes responses only in this way.
            context: For a critic that was trained with a `critic_context`: one for all texts, or one for each.
            finished: Whether each response, or each chat's last message, is whole. It then gets back its stop token,
                and has the value that `rank` gives it.

        Returns:
            One number for each.
        """
        texts = self._with_context(texts, context)
        if finished and responses is None:
            texts, responses = [*zip(*map(_without_response, texts), strict=True)] or ([], [])
        return self._last_values(self._inputs(texts, responses, finished))

    def token_values(
        self,
        texts: Text | Sequence[Text],
        responses: str | Sequence[str] | None = None,
        *,
        context: str | Sequence[str] | None = None,
    ) -> list[TokenValues]:
        """Estimate the return after each token of each text.

        Args:
            texts: One text or chat, or several.
            responses: As for `score`.
            context: As for `score`. Its tokens come first in the result.

        Returns:
            For each, its `tokens`, which joined give the text, and their `values`. An encoder-decoder's first is the
            whole prompt.
        """
        sequences, results = [], []
        for each in self._inputs(self._with_context(texts, context), responses):
            first = len(each.prompt) - 1 if adapter_for(self.model).has_encoder else 0
            sequences.append(each._replace(values_at=range(first, each.length)))
        for sequence, values in zip(sequences, self._values(sequences), strict=True):
            pieces, joined = token_texts(self.tokenizer, sequence.tokens), sequence.values_at[0] + 1
            results.append(TokenValues(["".join(pieces[:joined]), *pieces[joined:]], values.tolist()))
        return results

    def rank(
        self, prompt: Text, responses: Sequence[str | Sequence[int]], *, context: str | None = None
    ) -> list[Ranked]:
        """Order finished responses to one prompt, the best first, by the last value that training gave a target.

        Args:
            prompt: A text, a chat or a dataset's row, as for `score`.
            responses: Token ids, or texts. The stop token is added to each text that was not cut off.
            context: As for `score`.

        Returns:
            For each its `response`, its `value` and its `position` in `responses`.
        """
        if isinstance(responses, str):
            raise TypeError("responses must be a list of texts or of token ids, and not one text.")
        end = self._response_end()
        given, ends, size = [], [], adapter_for(self.model).vocabulary_size
        for position, response in enumerate(responses):
            ids: Any = response
            if isinstance(response, str):
                ids = end.finished(self._tokenize(response), response, _is_chat(prompt))
            ends.append(token_ids(ids, size, f"Response {position}") if len(ids) else [])
            given.append(response if isinstance(response, str) else ends[-1])
        [start] = self._encode(self._with_context([prompt], context), [max(map(len, ends), default=0)])
        values = self._last_values([start.critic_input(self._trained_part(ids)) for ids in ends])
        return sorted(map(Ranked, given, values, range(len(ends))), key=lambda ranked: -ranked.value)

    def generate(
        self,
        policy: Model | Name,
        prompts: Text | Sequence[Text],
        *,
        max_new_tokens: int = 64,
        num_candidates: int = 4,
        chunk_tokens: int = 4,
        temperature: float = 0.7,
        seed: int | None = None,
        context: str | Sequence[str] | None = None,
    ) -> list[str]:
        """Continue each prompt: sample several chunks, keep the one of highest value, and repeat until a stop.

        Args:
            policy: The language model that the critic belongs to.
            prompts: One text or chat, or several.
            max_new_tokens: The most tokens in a response. A gym's critic also keeps to its `max_turn_length`.
            num_candidates: Chunks to choose among. With 1, this is ordinary sampling.
            chunk_tokens: Tokens in a chunk.
            temperature: The temperature of sampling.
            seed: Makes the result repeatable. Default: drawn from torch's generator.
            context: As for `score`. The policy does not read it.

        Returns:
            The text of each response.
        """
        if min(max_new_tokens, num_candidates, chunk_tokens) < 1 or temperature <= 0:
            raise ValueError("max_new_tokens, num_candidates and chunk_tokens must be at least 1, temperature above 0.")
        if isinstance(policy, Name):
            policy = as_policy(policy).to(next(self.model.parameters()).device)
        policy = getattr(policy, "pretrained_model", policy)
        if evidence := vocabulary_mismatch(self.model, None, policy, self.tokenizer):
            raise ValueError(f"The critic belongs to another policy: {evidence}.")
        prompts, end = self._with_context(prompts, context), self._response_end(policy)
        if end.is_turn and end.max_tokens:
            max_new_tokens = min(max_new_tokens, end.max_tokens)
        starts = self._encode(prompts, [max_new_tokens] * len(prompts))
        if any(each.images for each in starts) and not have_equal_towers(policy, self.model):
            raise ValueError("The critic belongs to another policy: this policy lacks the critic's vision tower.")
        seed = int(torch.randint(2**31, ())) if seed is None else seed
        strings = StopStrings(tuple(end.strings), self.tokenizer) if end.strings else None
        stop_ids = [frozenset(end.chat_ids if _is_chat(prompt) else end.text_ids) for prompt in prompts]
        search = max_new_tokens, num_candidates, chunk_tokens, temperature, seed
        guidance = Guidance(*search, stop_ids, strings, self._has_value_after, self._images.banned)
        responses = guidance.generate(policy, self.model, starts, self._runner.limits.sequences)
        return [self.tokenizer.decode(response, skip_special_tokens=True) for response in responses]

    def _with_context(self, texts: Any, context: str | Sequence[str] | None) -> Sequence[Text]:
        """Return the texts as a sequence, and as rows with their contexts if any are given."""
        texts = _each(texts)
        if context is None:
            return texts
        if not critic_metadata(self.model).needs_context:
            raise ValueError("This critic was trained without a critic_context. Remove `context`.")
        contexts = [context] * len(texts) if isinstance(context, str) else context
        if len(contexts) != len(texts):
            raise ValueError(f"Got {len(contexts)} contexts for {len(texts)} texts. Give one each, or one for all.")
        return [{**_row(text), CONTEXT: own} for text, own in zip(texts, contexts, strict=True)]

    def _response_end(self, policy: Model | None = None) -> ResponseEnd:
        """Return the stop rules that the critic recorded in training, or else the default ones."""
        if stored := critic_metadata(self.model).response_end:
            return ResponseEnd(**stored)
        if policy is None:
            return ResponseEnd.usual(self.tokenizer)
        ids = sorted(end_of_turn_ids(self.tokenizer, policy))
        return ResponseEnd(ids, ids)

    @cached_property
    def _images(self) -> ImageReader:
        if obstacle := adapter_for(self.model).why_no_images:
            no_tower = "the critic reads only text, since it saw no image in training. Fit a critic on rows with images"
            return ImageReader(obstacle=no_tower if obstacle == TEXT_ONLY else obstacle)
        if self.processor is None:
            return ImageReader(obstacle="the critic's processor is missing. Pass it to Critic, or install torchvision")
        return ImageReader(self.processor, adapter_for(self.model).image_token_id, None, Tower.of(self.model))

    @property
    def _chat_format(self) -> ChatFormat:
        keywords = row_keywords(critic_metadata(self.model).prompt_format or {}, "The critic")
        return ChatFormat(self.tokenizer, keywords, adapter_for(self.model).has_encoder, self._images)

    def _encode(self, texts: Sequence[Text], response_lengths: Sequence[int], are_prompts: bool = True) -> list[Prompt]:
        """Tokenize each text as training did, and check that it fits with a response of its length."""
        adapter, stored, sequences = adapter_for(self.model), critic_metadata(self.model).prompt_format or {}, []
        chat_format = self._chat_format
        encoder = PromptEncoder(chat_format, adapter.vocabulary_size, adapter.context_window, adapter.has_encoder)
        for index, (text, length) in enumerate(zip(texts, response_lengths, strict=True)):
            what, row = f"Text {index}", _row(text)
            prompt = chat_format.read_prompt(row, what)
            ids = token_ids(prompt.ids, adapter.vocabulary_size, what)
            check_placeholders(ids, self._images.token_id, prompt.images, what)
            # Only prompts are truncated. Any other text may hold a response.
            if are_prompts or (_is_chat(text) and not has_prefill(row["prompt"])):
                ids = truncate(self.tokenizer, ids, stored.get("max_prompt_length"))
                refuse_cut_image(prompt.ids, ids, prompt.images, what)
            prompt = replace(prompt, ids=ids)
            if critic_metadata(self.model).needs_context:
                if (context := context_of(row, what)) is None:
                    raise ValueError(f"{what} has no context, and this critic was trained with one. Pass `context`.")
                prompt = replace(prompt, critic_ids=with_context(chat_format, ids, context) if context else None)
            needed = encoder.positions_needed(len(prompt.for_critic), length)
            if needed > (adapter.context_window or needed):
                raise ValueError(
                    f"{what} needs {needed} positions of the critic's {adapter.context_window}. Shorten it."
                )
            sequences.append(prompt)
        return sequences

    def _tokenize(self, response: str) -> list[int]:
        return self._chat_format.encode_response(check_text(response, "A response"))

    def _inputs(self, texts: Any, responses: str | Sequence[str] | None, finished: bool = False) -> list[TokenSequence]:
        responses = [responses] if isinstance(responses, str) else responses
        ends = [[] for _ in texts] if responses is None else [self._tokenize(response) for response in responses]
        if len(texts) != len(ends):
            raise ValueError(f"Got {len(ends)} responses for {len(texts)} texts. Give one each.")
        if finished and responses:
            end = self._response_end()
            ends = [
                end.finished(ids, text, _is_chat(prompt))
                for ids, text, prompt in zip(ends, responses, texts, strict=True)
            ]
        starts = self._encode(texts, [len(ids) for ids in ends], responses is not None)
        ends = [self._trained_part(ids) for ids in ends] if finished else ends
        return [start.critic_input(ids) for start, ids in zip(starts, ends, strict=True)]

    def _has_value_after(self, length: int) -> bool:
        """Tell whether the critic was trained after the last token of a whole response of `length` tokens."""
        has_ppos_targets = critic_metadata(self.model).value_meaning in ("returns", "returns_with_kl")
        if not has_ppos_targets or self._response_end().ppo_has_value_after(length):
            return True
        if self._response_end().max_tokens == 1:
            raise ValueError(
                "PPO trained this critic only before responses of one token, so it cannot tell them apart. "
                "Fit it with fit_critic() or final_value_episodes, which also train it after a response."
            )
        return False

    def _trained_part(self, response: list[int]) -> list[int]:
        """Cut a whole response to the last position at which the critic was trained."""
        return response if self._has_value_after(len(response)) else response[:-1]

    def _values(self, sequences: list[TokenSequence]) -> list[Tensor]:
        return self._runner.values(self.model, lambda batch: forward_scores(self.model, batch)[:, 0], sequences)

    def _last_values(self, inputs: list[TokenSequence]) -> list[float]:
        return [value.item() for value in self._values(inputs)]
