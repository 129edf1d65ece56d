"""Rollouts one step ahead: with `max_staleness=1`, rollout n + 1 is collected while update n trains.

The background thread lives only while an update trains, and runs no model and no collective. So evaluation, saving and
callbacks never meet it, and between two updates the next rollout is plain data.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import TrainerState

from ..distributed.ranks import Ranks
from ..reporting.metrics import PhaseTimer
from ..rewards.scorer import FunctionOutputs
from ..rollout.own_loop import FunctionSource
from ..rollout.request import RolloutRequest
from ..rollout.sampler import Sampler
from ..sampling.vllm import VLLMServerEngine
from ..types import Episode, PendingRollout, Rollout, Row, Scores
from ..utils.deadlines import BACKGROUND, in_thread
from .rollouts import Rollouts

DrawRows = Callable[[int], Sequence[Row]]  # gives this process's rows for an update. It is asked for them in order.


class RolloutsAhead:
    """Hands each update the rollout that was collected during the one before.

    Attributes:
        pending: That rollout, or the error that collecting it ended in.
    """

    def __init__(self, rollouts: Rollouts, timer: PhaseTimer) -> None:
        self.rollouts, self.timer = rollouts, timer
        self.pending: PendingRollout | Exception | None = None

    def take(self, draw: DrawRows, state: TrainerState) -> tuple[Rollout, Scores] | None:
        """Return the scored rollout of the update that begins, or None if there is none yet."""
        pending, self.pending = self.pending, None
        if isinstance(pending, Exception):  # only now, so that the update before could finish and be saved
            raise pending
        if pending is None:
            return None
        episodes: Any = pending.episodes
        if pending.is_restored:  # the dataset's own objects were not stored
            episodes = [_with_row(each, row) for each, (_, row) in zip(episodes, draw(state.global_step), strict=True)]
        return Rollout.of(episodes, pending.response_length), pending.scores

    @contextmanager
    def collecting(self, draw: DrawRows, state: TrainerState) -> Iterator[None]:
        """Collect the next rollout from the weights as they are now, while the block changes them."""
        if state.global_step + 1 >= state.max_steps:
            yield
            return
        state, ranks = copy.copy(state), self.rollouts.backend.ranks
        state.global_step += 1
        future: Future | None = None
        with self._deferring_errors():
            rows = draw(state.global_step)
            self.rollouts.use_seeds_of(state.global_step)
            request = self.rollouts.training_request(rows)
            future = in_thread(partial(_on_device, self._begin(request, state), self.rollouts.args.device), BACKGROUND)
        try:
            yield
        except Exception:  # but Ctrl-C does not wait
            wait([future] if future else [])
            raise
        if future is not None:
            with self._deferring_errors():
                with self.timer("wait"), ranks.together():
                    rollout, outputs = future.result()
                with self.timer("score"):
                    scores = self.rollouts.score(rollout, state, outputs)
                self.pending = PendingRollout(rollout.episodes, request.settings.response_length, scores)

    def _begin(self, request: RolloutRequest, state: TrainerState) -> Callable[[], tuple[Rollout, FunctionOutputs]]:
        """Do the part of a rollout that needs the device or the other processes, and return the rest."""
        rollouts, source = self.rollouts, self.rollouts.source
        engine = source.sampler.engine

        def with_function_outputs(rollout: Rollout) -> tuple[Rollout, FunctionOutputs]:
            return rollout, rollouts.scorer.call_functions(rollout, state)

        with self.timer("sample"):
            if isinstance(engine, VLLMServerEngine) and not isinstance(source, FunctionSource):
                engine.sync()
                alone = rollouts.world.source(Sampler(engine, Ranks()))
                return lambda: with_function_outputs(alone.collect(request))
            rollout = self._as_stale(source.collect(request), request.settings.temperature)
        return lambda: with_function_outputs(rollout)

    def _as_stale(self, rollout: Rollout, temperature: float) -> Rollout:
        """Make the policy's present log-probabilities the sampler's, since it will have moved on."""
        rollouts, episodes = self.rollouts, list(rollout.episodes)
        unknown = [n for n, each in enumerate(episodes) if each.logprobs is None and each.sampler_logprobs is None]
        computed = rollouts.backend.logprobs(rollouts.policy, [rollout.sequences[n] for n in unknown], temperature)
        for row, logprobs in zip(unknown, computed, strict=True):
            mask = rollout.policy_mask[row, : len(episodes[row].response)]
            episodes[row] = replace(episodes[row], logprobs=torch.zeros(len(mask)).masked_scatter_(mask, logprobs))
        stale = [
            each if each.logprobs is None else replace(each, logprobs=None, sampler_logprobs=each.logprobs)
            for each in episodes
        ]
        return replace(rollout, episodes=tuple(stale))

    @contextmanager
    def _deferring_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.rollouts.backend.ranks.size > 1 and not hasattr(error, "is_on_all_ranks"):
                raise  # the other processes do not know of it, and would go on without this one
            self.pending = error


def _with_row(episode: Episode, row: Any) -> Episode:
    columns = {name: row.get(name, value) for name, value in episode.prompt.columns.items()}
    return replace(episode, prompt=replace(episode.prompt, columns=columns))


def _on_device(work: Callable[[], Any], device: torch.device) -> Any:
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():  # a new thread is on GPU 0
        return work()
