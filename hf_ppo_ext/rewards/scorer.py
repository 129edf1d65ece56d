"""All reward sources of a run, summed into one score per episode. The conventions are GRPOTrainer's."""

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AutoTokenizer, PreTrainedTokenizerBase, TrainerState
from trl.trainer import utils as trl_utils

from ..backends.replicated import Backend
from ..config import PPOConfig
from ..data.responses import ResponseReader
from ..modeling.loading import find_tokenizer, load_classifier, shared_keywords, source_name
from ..modeling.parts import Model
from ..rollout.calls import Caller
from ..rollout.worlds import World
from ..sampling.stopping import end_of_turn_ids
from ..types import Episode, Rollout, Scores
from ..utils.metric_names import users_name
from ..utils.secrets import redact
from ..utils.text import quote
from ..utils.user_code import as_list
from .functions import call_functions
from .models import RewardModel, has_custom_forward
from .scores import check_scores


def _name_of(source: Any) -> str:
    if isinstance(source, nn.Module):
        return os.path.basename(source_name(source).rstrip("/")) or type(source).__name__
    return trl_utils.get_callable_name(source)


def _summary(source: Any) -> str:
    """Return the first line of the docstring of a function or of an object's class, without secrets."""
    while isinstance(source, partial):
        source = source.func
    text = source.__doc__
    # A dataclass without a docstring is given its signature as one, and the defaults in it may be private.
    if not isinstance(text, str) or text.startswith(f"{type(source).__name__}("):
        return ""
    return redact(text).strip().partition("\n")[0].strip()


def _check_one_each(setting: str, values: Sequence[Any], sources: int) -> None:
    if len(values) != sources:
        raise ValueError(f"{setting} has {len(values)} entries for {sources} reward sources. Give one each.")


class FunctionOutputs(NamedTuple):
    """What the reward functions returned and logged for a rollout, and the completions that they were shown."""

    by_name: dict[str, Any]
    logged: dict[str, list[float]]
    extra_columns: dict[str, Sequence[Any]]
    completions: list[Any]


class Scorer:
    """Holds a run's reward functions and reward models, and scores rollouts with them."""

    def __init__(
        self,
        reward_model: Any,
        reward_funcs: Any,
        tokenizers: Any,
        policy: Model,
        tokenizer: PreTrainedTokenizerBase,
        world: World,
        args: PPOConfig,
    ) -> None:
        self.args, self.reader = args, ResponseReader(tokenizer)
        given = as_list(reward_model) + as_list(reward_funcs)
        own_tokenizers = as_list(tokenizers) or [None] * len(given)
        self.given_sources, access = len(given), shared_keywords(args.model_init_kwargs)
        _check_one_each("reward_processing_classes", own_tokenizers, len(given))

        self.sources: dict[str, RewardModel | Callable] = {}
        for position, (source, own_tokenizer) in enumerate(zip(given, own_tokenizers, strict=True)):
            prefers_ids = position == 0 and reward_model is not None and own_tokenizer is None  # TRL's way
            if isinstance(source, str | os.PathLike):
                source = load_classifier(os.fspath(source), "reward model", **access)
                prefers_ids &= not has_custom_forward(source)
            if not callable(source):
                raise TypeError(f"A reward source must be a function, a model or a model id, but is {quote(source)}.")
            name = _name_of(source)
            name = f"{name}_{position}" if name in self.sources else name
            if isinstance(source, nn.Module):
                if isinstance(own_tokenizer, str):
                    own_tokenizer = AutoTokenizer.from_pretrained(own_tokenizer, **access)
                elif own_tokenizer is None and source_name(source) != source_name(policy):
                    own_tokenizer = find_tokenizer(source_name(source), **access)
                elif own_tokenizer is None and source_name(source):
                    own_tokenizer = tokenizer
                reading: dict[str, Any] = {"prefers_ids": prefers_ids, "padding_side": args.reward_padding_side}
                source = RewardModel(name, source, own_tokenizer, policy, tokenizer, **reading)
            elif own_tokenizer is not None:
                raise ValueError(f"{name} is a function. Give None for it in reward_processing_classes.")
            self.sources[name] = source
        summaries = {name: _summary(each) for name, each in self.sources.items() if not isinstance(each, RewardModel)}
        environments = {type(each).__name__: each for each in world.pool.examples.values()} if world.pool else {}
        for kind, source in world.reward_sources:
            name = f"{kind}_{len(self.sources)}" if kind in self.sources else kind
            self.sources[name], environment = source, environments[kind]
            summaries[name] = _summary(getattr(environment, "get_reward", environment)) or _summary(environment)
        self.descriptions = {redact(name): summary for name, summary in summaries.items() if summary}
        self.weights()  # raises if there is not one for each source
        self.has_only_reward_model = len(self.sources) == (reward_model is not None)  # as in TRL's scripts

        used_labels = {model.choose_label(args.reward_label or []) for model in self.models}
        if unused := set(args.reward_label or []) - used_labels:
            raise ValueError(f"reward_label names {sorted(unused)}, but no reward model with several labels has that.")
        if args.reward_padding_side is not None and not any(model.asked_side for model in self.models):
            raise ValueError("reward_padding_side acts only on a reward_model that reads the policy's ids. Remove it.")
        self._caller, self._eos_ids = Caller(world.loop), end_of_turn_ids(tokenizer, policy)
        self._warned_of_abstention = self._warned_of_run_on = False

    @property
    def models(self) -> list[RewardModel]:
        return [source for source in self.sources.values() if isinstance(source, RewardModel)]

    def weights(self) -> list[float]:
        """Return the weight of each source. An environment's reward has the weight 1."""
        weights = [1.0] * self.given_sources if self.args.reward_weights is None else self.args.reward_weights
        _check_one_each("reward_weights", weights, self.given_sources)
        return [*weights, *[1.0] * (len(self.sources) - self.given_sources)]

    def weight_by_name(self) -> dict[str, float]:
        return dict(zip(map(redact, self.sources), map(float, self.weights()), strict=True))

    def call_functions(self, rollout: Rollout, trainer_state: TrainerState) -> FunctionOutputs:
        """Run the reward functions on the rollout. This needs neither a model nor the other processes."""
        episodes, outputs = rollout.episodes, FunctionOutputs({}, defaultdict(list), {}, [])
        outputs.completions.extend(map(self.completion, episodes))
        columns = dict.fromkeys(name for episode in episodes for name in episode.prompt.columns)
        keywords: dict[str, list] = {name: [each.prompt.columns.get(name) for each in episodes] for name in columns}
        keywords |= {"prompts": [each.prompt.content for each in episodes], "completions": outputs.completions}
        keywords["completion_ids"] = [episode.response for episode in episodes]
        keywords["completion_mask"] = [[*map(int, each.mask or [True] * len(each.response))] for each in episodes]
        if episodes and episodes[0].transcript is not None:
            keywords["step_rewards"] = [each.transcript and each.transcript.rewards for each in episodes]
        extras = {
            "trainer_state": trainer_state,
            "log_metric": lambda name, value: outputs.logged[users_name(name)].append(float(value)),
            "log_extra": lambda column, values: outputs.extra_columns.update({column: list(values)}),
        }
        functions = {name: source for name, source in self.sources.items() if not isinstance(source, RewardModel)}
        outputs.by_name.update(call_functions(self._caller, functions, keywords, extras))
        return outputs

    def score(self, rollout: Rollout, called: FunctionOutputs, backend: Backend) -> Scores:
        """Run the reward models, and return the weighted sum of their outputs and the functions'."""
        episodes, logged = rollout.episodes, dict(called.logged)
        if self.args.stop_token != "none":
            self._warn_of_text_beyond_eos(episodes)
        with backend.ranks.together():
            pairs = list(zip(episodes, called.completions, strict=True))
            inputs = {model: [model.encode(*pair, self._eos_ids) for pair in pairs] for model in self.models}
        length = self.args.response_length
        outputs = {model.name: model.score(backend, ids, episodes, length) for model, ids in inputs.items()}
        outputs |= called.by_name

        with backend.ranks.together():
            final, per_token, given = torch.zeros(len(rollout)), rollout.zeros(), torch.zeros(len(rollout)).bool()
            by_source, unweighted = {}, {}
            weights = self.weights()
            for name, weight in zip(self.sources, weights, strict=True):
                part = check_scores(outputs[name], rollout, f"The reward source {name}")
                final += weight * part.final
                per_token += weight * part.per_token
                if weight or not any(weights):  # a source that is only logged does not make an episode count
                    given |= part.given
                by_source[name] = weight * part.totals
                unweighted[name] = [x if own else None for x, own in zip(part.totals.tolist(), part.given, strict=True)]
                logged[f"rewards/{name}/mean"] = part.totals[part.given].tolist()
        scores = Scores(
            final, per_token, given | (not self.sources), logged, called.extra_columns, by_source, unweighted
        )
        return self.finish(scores, rollout)

    def completion(self, episode: Episode) -> str | list[dict[str, Any]]:
        """Return the response as reward functions get it: a text, or chat messages."""
        if episode.transcript is not None:
            return episode.transcript.messages
        if episode.prompt.is_chat:
            return [self.reader.message(episode.prompt.ids, episode.response, self._eos_ids)]
        return self.reader.text(episode.response)

    def finish(self, scores: Scores, rollout: Rollout) -> Scores:
        """Subtract `missing_eos_penalty` where it applies, and warn once about episodes that have no score."""
        if not scores.given.all() and not self._warned_of_abstention:
            self._warned_of_abstention = True
            prompt = quote(rollout.episodes[int(scores.given.int().argmin())].prompt.content)
            warnings.warn(
                f"Every reward source with a weight gave None for {prompt}. Such episodes are left out.", stacklevel=1
            )
        unstopped = torch.tensor([episode.misses_eos for episode in rollout.episodes], dtype=torch.bool) & scores.given
        return replace(scores, final=scores.final - (self.args.missing_eos_penalty or 0.0) * unstopped)

    def _warn_of_text_beyond_eos(self, episodes: Sequence[Episode]) -> None:
        reads_text = len(self.sources) > sum(model.reads_ids for model in self.models)
        if self._warned_of_run_on or not reads_text:
            return
        sampled = (each.response for each in episodes if each.logprobs is not None and each.mask is None)  # one turn
        if any(self._eos_ids.intersection(response[:-1]) for response in sampled):
            self._warned_of_run_on = True
            warnings.warn(
                "Responses run on past an EOS token, and a reward source gets the text from beyond it. "
                "Set stop_token='eos' to end them there, or stop_token='none' to keep this.",
                stacklevel=1,
            )
