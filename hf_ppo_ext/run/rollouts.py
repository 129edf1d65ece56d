"""A run's rollouts: for training, for evaluation, for sampled completions and for the user's own loop."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from transformers import TrainerState
from transformers.utils import get_json_schema

from ..backends.replicated import Backend
from ..config import PPOConfig
from ..data.datasets import evaluation_loader
from ..data.prompts import PromptEncoder
from ..modeling.parts import Model
from ..reporting import completions
from ..rewards.scorer import FunctionOutputs, Scorer
from ..rollout.own_loop import UserSampling
from ..rollout.request import EpisodeSeeds, RolloutRequest
from ..rollout.sources import EpisodeSource
from ..rollout.worlds import World
from ..sampling.stopping import StopRules
from ..types import Rollout, Row, Scores
from ..utils.secrets import refuse_secrets
from ..utils.seeds import Purpose, Seed, global_random_state_seeded
from .checks import check_rows
from .images import setting_obstacle


class Rollouts:
    """Builds rollout requests from the current config, and samples and scores them. Every process calls it."""

    def __init__(
        self,
        args: PPOConfig,
        world: World,
        source: EpisodeSource,
        scorer: Scorer,
        encoder: PromptEncoder,
        policy: Model,
        backend: Backend,
    ) -> None:
        self.args, self.world, self.source, self.scorer, self.backend = args, world, source, scorer, backend
        self._encoder, self.policy = encoder, policy
        self.has_chats = False  # whether any prompt so far was a chat
        self.has_turns = False  # whether any episode so far held tokens that the policy did not write
        self.has_images = False  # whether any episode so far, on any process, had an image
        self.keeps_states = False  # whether the critic reads the hidden states of sampling
        self.begin_update(0)

    @property
    def encoder(self) -> PromptEncoder:
        return encoder_for(self._encoder, self.args)

    @property
    def stops(self) -> StopRules:
        return StopRules(self._encoder.tokenizer, self.policy, self.args, self.scorer.has_only_reward_model)

    def prompt_format(self) -> dict[str, Any]:
        """Return the prompt-formatting settings as JSON values, so that a published critic formats prompts alike."""
        keywords = {
            **self.encoder.chat_format.keywords,
            **({"tools": self.world.schemas} if self.world.schemas else {}),
        }
        # Stored as a string, since a saved config sorts its keys, and templates depend on their order
        stored = json.dumps(keywords, default=lambda value: get_json_schema(value) if callable(value) else str(value))
        refuse_secrets(json.loads(stored), "chat_template_kwargs or the tools' descriptions")
        return {"chat_template_kwargs": stored, "max_prompt_length": self.args.max_prompt_length}

    def request(
        self,
        rows: Sequence[Row],
        dataset: str,
        key: Seed,
        first: int,
        group_size: int,
        temperature: float | None = None,
    ) -> RolloutRequest:
        """Make a request whose episodes are numbered from `first` on. `key` gives it random numbers of its own."""
        per_deal = self.args.episodes_per_deal if key[0] == Purpose.ROLLOUT else group_size
        seeds = EpisodeSeeds((self.args.seed, *key), self.backend.ranks, first, per_deal)
        # A rollout that waits for the next update would have the states of an older policy.
        is_fresh = key[0] == Purpose.EVALUATION or (key[0] == Purpose.ROLLOUT and not self.args.max_staleness)
        sampling = group_size, temperature, self.keeps_states and is_fresh
        return RolloutRequest(rows, dataset, seeds, self.args, self.encoder, self.stops, *sampling)

    def check(self, rows: Sequence[Row], dataset: str) -> None:
        """Raise if a row cannot be a prompt."""
        check_rows(self.encoder, self.world, self.scorer.models, rows, dataset)

    def score(self, rollout: Rollout, state: TrainerState, called: FunctionOutputs | None = None) -> Scores:
        """Score the rollout, and release its environments. `called` is given if the functions have run already."""
        self.has_chats |= any(each.prompt.is_chat for each in rollout.episodes)
        self.has_turns |= any(False in (each.mask or ()) for each in rollout.episodes)
        if self._encoder.chat_format.images.tower is not None and not self.has_images:
            self.has_images = bool(self.backend.ranks.max(any(each.images for each in rollout.sequences)))
        try:
            if called is None:
                with self.backend.ranks.together():
                    called = self.scorer.call_functions(rollout, state)
            return self.scorer.score(rollout, called, self.backend)
        finally:
            self.world.release(rollout)

    # Training

    def begin_update(self, step: int) -> None:
        """Switch to the seeds of update `step`, counted from 0, and tell the engine that the weights have changed."""
        self.use_seeds_of(step)
        self.weights_changed()

    def use_seeds_of(self, step: int) -> None:
        self._step = step
        self._own_loop = UserSampling(self.source.sampler, self.training_request([]))

    def weights_changed(self) -> None:
        self.source.sampler.engine.weights_changed()
        self._own_loop.samples.clear()

    def training_request(self, rows: Sequence[Row]) -> RolloutRequest:
        return self.request(rows, "train_dataset", (Purpose.ROLLOUT, self._step), 0, self.args.num_generations)

    def user_sampling(self) -> UserSampling:
        """Return where calls of `generate` go: to the `rollout_func` that is running, or else to the next `step`."""
        self._own_loop.request = self.training_request([])
        return getattr(self.source, "sampling", None) or self._own_loop

    # Rollouts that do not affect training

    def held_out(
        self,
        batches: Iterable[list[Row]],
        dataset: str,
        state: TrainerState,
        temperature: float | None,
        group_size: int,
    ) -> Iterator[tuple[Rollout, Scores]]:
        """Yield a scored rollout for each batch, with the same random numbers each time."""
        episodes = 0
        try:
            for batch in batches:
                rows = [row for row in batch for _ in range(group_size)]
                request = self.request(rows, dataset, (Purpose.EVALUATION,), episodes, group_size, temperature)
                with global_random_state_seeded(self.args.device, request.user_code_seed()):
                    rollout = self.source.collect(request)
                    scores = self.score(rollout, state)
                episodes += sum(self.backend.ranks.gather(len(rollout)))
                yield rollout.with_scores(scores), scores
        finally:
            self.world.close()

    def completions(self, train_dataset: Any, eval_dataset: Any, state: TrainerState, brief: bool) -> list[dict]:
        """Return all processes' rows for the table of completions. `brief` takes one batch of each set."""
        sets = eval_dataset if isinstance(eval_dataset, dict) else {"eval_dataset": eval_dataset}
        if eval_dataset is None:
            sets, brief = {} if train_dataset is None else {"train_dataset": train_dataset}, True
        ranks, tokenizer, records = self.backend.ranks, self._encoder.tokenizer, []
        for name, dataset in sets.items():
            loader = evaluation_loader(dataset, self.args.per_device_eval_batch_size, ranks)
            batches = itertools.islice(loader, 1 if brief else None)
            for rollout, scores in self.held_out(batches, name, state, completions.TEMPERATURE, 1):
                own = completions.to_records(
                    rollout, scores if self.scorer.sources else None, tokenizer, state.global_step
                )
                records += [record for row in itertools.zip_longest(*ranks.gather(own)) for record in row if record]
        return records


def encoder_for(encoder: PromptEncoder, args: PPOConfig) -> PromptEncoder:
    """Return the encoder with the config's lengths and template keywords, and with its obstacle to images."""
    own = args.chat_template_kwargs if isinstance(args.chat_template_kwargs, dict) else {}
    chat_format = replace(encoder.chat_format, keywords={**encoder.chat_format.keywords, **own})
    encoder = replace(
        encoder, chat_format=chat_format, response_length=args.response_length, max_length=args.max_prompt_length
    )
    return encoder.with_images(obstacle=chat_format.images.obstacle or setting_obstacle(args))
