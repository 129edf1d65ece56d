"""Rollouts one step ahead: with `max_staleness=1`, rollout n + 1 is collected while update n trains.

The optimizer's steps run in a background thread, and the rollout is collected on the main thread. So users' rewards,
tools and gyms run where they always do, and can use signals and objects that belong to a thread. The background thread
ends with its update, so evaluation, saving and callbacks never meet it.
"""

import copy
import time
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
from ..utils.deadlines import in_thread
from .rollouts import Rollouts


class RolloutsAhead:
    """Hands each update the rollout that was collected during the previous update.

    Attributes:
        pending: The next update's rollout, or the error that was raised while it was collected.
    """

    def __init__(self, rollouts: Rollouts, timer: PhaseTimer) -> None:
        self.rollouts, self.timer = rollouts, timer
        self.pending: PendingRollout | Exception | None = None

    @property
    def needs_rows(self) -> bool:
        """Whether the pending rollout came from a checkpoint, which does not store the objects in a dataset's rows."""
        return isinstance(self.pending, PendingRollout) and self.pending.is_restored

    def take(self, rows: Sequence[Row] | None) -> tuple[Rollout, Scores] | None:
        """Return the scored rollout of the update that begins, if there is one. Pass its `rows` if it `needs_rows`."""
        pending, self.pending = self.pending, None
        if isinstance(pending, Exception):  # raised only now, so that the previous update could be saved
            raise pending
        if pending is None:
            return None
        episodes: Any = pending.episodes
        if rows is not None:
            episodes = [_with_row(each, row) for each, (_, row) in zip(episodes, rows, strict=True)]
        return Rollout.of(episodes, pending.response_length), pending.scores

    def collect_during(
        self, optimise: Callable[[], Any], draw_rows: Callable[[], list[Row]], state: TrainerState
    ) -> Any:
        """Collect the next rollout from the present weights, while `optimise` changes them. Returns its result."""
        state, rollouts = copy.copy(state), self.rollouts
        state.global_step += 1
        finish = None
        with self._deferring_errors():
            rows = draw_rows()
            rollouts.use_seeds_of(state.global_step)
            request = rollouts.training_request(rows)
            finish = self._begin(request, state)
        if finish is None:
            return optimise()
        training, collected = in_thread(partial(_on_device, optimise, rollouts.args.device)), Future[Any]()
        try:
            collected.set_result(finish())
        except Exception as error:
            collected.set_exception(error)
        finally:
            collected_at = time.perf_counter()
            wait([training])  # after Ctrl-C too, since the caller may go on to save the weights
        metrics, trained_at = training.result()
        self.timer.seconds["wait"] += max(0.0, collected_at - trained_at)
        with self._deferring_errors():
            with rollouts.backend.ranks.together():
                rollout, outputs = collected.result()
            with self.timer("score"):
                scores = rollouts.score(rollout, state, outputs)
            self.pending = PendingRollout(rollout.episodes, request.args.response_length, scores)
        return metrics

    def _begin(self, request: RolloutRequest, state: TrainerState) -> Callable[[], tuple[Rollout, FunctionOutputs]]:
        """Do the part of a rollout that needs a model or the other processes. Returns a function for the rest."""
        rollouts, source = self.rollouts, self.rollouts.source
        engine = source.sampler.engine

        def with_function_outputs(rollout: Rollout) -> tuple[Rollout, FunctionOutputs]:
            return rollout, rollouts.scorer.call_functions(rollout, state)

        with self.timer("sample"):
            if isinstance(engine, VLLMServerEngine) and not isinstance(source, FunctionSource):
                engine.sync()
                alone = rollouts.world.source(Sampler(engine, Ranks()))
                return lambda: with_function_outputs(alone.collect(request))
            rollout = self._as_stale(source.collect(request), request.args.temperature)
        return lambda: with_function_outputs(rollout)

    def _as_stale(self, rollout: Rollout, temperature: float) -> Rollout:
        """Store the current log-probabilities as `sampler_logprobs`, since the policy is about to change."""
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
                raise  # the other processes have not seen the error, and would go on alone
            self.pending = error


def _with_row(episode: Episode, row: Any) -> Episode:
    columns = {name: row.get(name, value) for name, value in episode.prompt.columns.items()}
    return replace(episode, prompt=replace(episode.prompt, columns=columns))


def _on_device(work: Callable[[], Any], device: torch.device) -> tuple[Any, float]:
    """Call `work` in a new thread, and return its result and the time at which it ended."""
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():  # a new thread is on GPU 0
        return work(), time.perf_counter()
