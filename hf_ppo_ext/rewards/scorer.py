"""All reward sources of a run, summed into one score per episode. The conventions are GRPOTrainer's."""

import asyncio
import inspect
import os
import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedTokenizerBase, TrainerState

from ..backends.replicated import Backend
from ..config import PPOConfig
from ..modeling.loading import find_tokenizer, source_name
from ..modeling.parts import Model
from ..saving.text import quote
from ..types import Rollout, Scores
from .models import RewardModel
from .scores import check_scores


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _name_of(source: Any) -> str:
    if isinstance(source, nn.Module):
        return os.path.basename(source_name(source).rstrip("/")) or type(source).__name__
    return getattr(getattr(source, "func", source), "__name__", type(source).__name__)


class Scorer:
    """Holds a run's reward functions and reward models, and scores rollouts with them."""

    def __init__(
        self,
        reward_model: Any,
        reward_funcs: Any,
        tokenizers: Any,
        policy: Model,
        tokenizer: PreTrainedTokenizerBase,
        args: PPOConfig,
    ) -> None:
        self.tokenizer, self.args = tokenizer, args
        given = _as_list(reward_model) + _as_list(reward_funcs)
        own_tokenizers = _as_list(tokenizers) or [None] * len(given)
        self.weights = [1.0] * len(given) if args.reward_weights is None else args.reward_weights
        for setting, values in (("reward_processing_classes", own_tokenizers), ("reward_weights", self.weights)):
            if len(values) != len(given):
                raise ValueError(f"{setting} has {len(values)} entries for {len(given)} reward sources. Give one each.")

        self.sources: dict[str, RewardModel | Callable] = {}
        for position, (source, own_tokenizer) in enumerate(zip(given, own_tokenizers, strict=True)):
            if isinstance(source, str | os.PathLike):
                source = _load_reward_model(os.fspath(source))
            if not callable(source):
                raise TypeError(f"A reward source must be a function, a model or a model id, but is {quote(source)}.")
            name = _name_of(source)
            name = f"{name}_{position}" if name in self.sources else name
            if isinstance(source, nn.Module):
                prefers_ids = position == 0 and reward_model is not None and own_tokenizer is None  # TRL's way
                if isinstance(own_tokenizer, str):
                    own_tokenizer = AutoTokenizer.from_pretrained(own_tokenizer)
                elif own_tokenizer is None and source_name(source) != source_name(policy):
                    own_tokenizer = find_tokenizer(source_name(source))
                elif own_tokenizer is None and source_name(source):
                    own_tokenizer = tokenizer
                source = RewardModel(name, source, own_tokenizer, policy, tokenizer, prefers_ids=prefers_ids)
            elif own_tokenizer is not None:
                raise ValueError(f"{name} is a function. Give None for it in reward_processing_classes.")
            self.sources[name] = source

        used_labels = {model.choose_label(args.reward_label or []) for model in self.models}
        if unused := set(args.reward_label or []) - used_labels:
            raise ValueError(f"reward_label names {sorted(unused)}, but no reward model with several labels has that.")
        self._warned_of_abstention = False

    @property
    def models(self) -> list[RewardModel]:
        return [source for source in self.sources.values() if isinstance(source, RewardModel)]

    def score(self, rollout: Rollout, trainer_state: TrainerState, backend: Backend) -> Scores:
        """Run every source on the rollout, and return their weighted sum."""
        episodes = rollout.episodes
        logged: dict[str, list[float]] = defaultdict(list)
        extra_columns: dict[str, Sequence[Any]] = {}
        prompts = [episode.prompt.content for episode in episodes]
        texts = [self.tokenizer.decode(episode.response, skip_special_tokens=True) for episode in episodes]
        completions = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        sequences = [sequence.tokens for sequence in rollout.sequences]
        outputs = {model.name: model.score(backend, sequences, prompts, completions) for model in self.models}

        with backend.ranks.together():
            columns = dict.fromkeys(name for episode in episodes for name in episode.prompt.columns)
            keywords = {name: [episode.prompt.columns.get(name) for episode in episodes] for name in columns}
            keywords |= {"prompts": prompts, "completions": completions}
            keywords["completion_ids"] = [list(episode.response) for episode in episodes]
            extras = {
                "trainer_state": trainer_state,
                "log_metric": lambda name, value: logged[name].append(float(value)),
                "log_extra": lambda column, values: extra_columns.update({column: list(values)}),
            }
            outputs |= self._call_functions(keywords, extras)
            final, per_token, given = torch.zeros(len(rollout)), rollout.zeros(), torch.zeros(len(rollout)).bool()
            for name, weight in zip(self.sources, self.weights, strict=True):
                part = check_scores(outputs[name], rollout, f"The reward source {name}")
                final += weight * part.final
                per_token += weight * part.per_token
                given |= part.given
                logged[f"rewards/{name}/mean"] = part.totals[part.given].tolist()
        return self.finish(Scores(final, per_token, given, dict(logged), extra_columns), rollout)

    def finish(self, scores: Scores, rollout: Rollout) -> Scores:
        """Apply the penalty for not stopping."""
        if not scores.given.all() and not self._warned_of_abstention:
            self._warned_of_abstention = True
            prompt = quote(rollout.episodes[int(scores.given.int().argmin())].prompt.content)
            warnings.warn(f"Every reward source gave None for {prompt}. Such episodes score 0.", stacklevel=1)
        unstopped = torch.tensor([not episode.stopped for episode in rollout.episodes])
        return replace(scores, final=scores.final - (self.args.missing_eos_penalty or 0.0) * unstopped)

    def _call_functions(self, per_episode: dict[str, list], extras: dict[str, Any]) -> dict[str, Any]:
        functions = {name: source for name, source in self.sources.items() if not isinstance(source, RewardModel)}
        prompts = per_episode["prompts"]
        if not prompts:
            return {name: [] for name in functions}

        def failure(name: str, error: Exception) -> RuntimeError:
            culprit = self._find_culprit(functions[name], per_episode, extras, error)
            where = "the prompt" if culprit is not None else "a batch whose first prompt is"
            return RuntimeError(
                f"The reward function {name} raised {error!r} on {where} {quote(prompts[culprit or 0])}."
            )

        outputs, running = {}, {}
        try:
            for name, function in functions.items():
                outputs[name] = _call(function, per_episode, extras)
                if inspect.isawaitable(outputs[name]):
                    running[name] = self._start(outputs[name])
            for name, future in running.items():
                outputs[name] = future.result()
        except Exception as error:
            raise failure(name, error) from error
        return outputs

    def _find_culprit(self, function: Callable, per_episode: dict, extras: dict, error: Exception) -> int | None:
        """Find the first episode on which the function alone fails in the same way."""
        for row in range(len(per_episode["prompts"])):
            try:
                output = _call(function, {key: values[row : row + 1] for key, values in per_episode.items()}, extras)
                if inspect.isawaitable(output):
                    self._start(output).result()
            except Exception as again:
                if repr(again) == repr(error):
                    return row
        return None

    def _start(self, awaitable: Awaitable) -> Any:
        async def wait() -> Any:
            return await awaitable

        return asyncio.run_coroutine_threadsafe(wait(), self._loop)

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One loop for the whole run, since clients bind to it, on its own thread, since notebooks run one."""
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        weakref.finalize(self, loop.call_soon_threadsafe, loop.stop)
        return loop


def _call(function: Callable, per_episode: dict[str, list], extras: dict[str, Any]) -> Any:
    """Call with fresh lists, and with only the keywords that a function without `**kwargs` names."""
    keywords = {key: list(values) for key, values in per_episode.items()} | extras
    parameters = inspect.signature(function).parameters
    # A spreadsheet's `Answer` is the function's `answer`.
    keywords = {key.lower(): value for key, value in keywords.items() if key.lower() in parameters} | keywords
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        keywords = {key: value for key, value in keywords.items() if key in parameters}
    return function(**keywords)


def _load_reward_model(name: str) -> Model:
    model, report = AutoModelForSequenceClassification.from_pretrained(name, output_loading_info=True)
    if report["missing_keys"]:
        raise ValueError(f"{name} is no trained reward model: it lacks the weights {sorted(report['missing_keys'])}.")
    return model
