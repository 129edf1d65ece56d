"""The regression of a critic on fixed examples, with a held-out share and early stopping."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np
import torch

from ...algorithm.statistics import Moments
from ...forward.runner import FILLER
from ...reports import CriticFit, Target, kept_step
from ...types import TokenSequence
from ...update.head_solver import HeadSolver
from ...wrappers.wrapper import PolicyAndValueWrapper
from .examples import Example
from .learner import Learner, moving_weights
from .sampling import progress_bar
from .settings import FitSettings

CHECKS_PER_EPOCH, WARMUP_STEPS = 2, 10
STARTING_EPISODES = 256
SMALLEST_SIZE, LARGEST_SIZE = 0.03, 2.0  # sizes of target that Adam can fit from a zero head
MAX_START_ERROR = 1.5  # a head that starts with more than this times a constant's error is solved for anew
MIN_PROMPTS = 100  # with fewer, the fit cannot spare whole prompts, so episodes are held out instead


def fit(
    networks: PolicyAndValueWrapper,
    solver: HeadSolver,
    examples: Sequence[Example],
    target: Target,
    settings: FitSettings,
    rng: np.random.Generator,
) -> CriticFit:
    """Fit the critic, and leave it with the weights of `kept_step`. All processes must pass the same examples."""
    (training, held_out), size = split(examples, settings.held_out_share, rng), settings.batch_size
    epochs = [[training[row] for row in rng.permutation(len(training))] for _ in range(settings.max_epochs)]
    batches = [epoch[first : first + size] for epoch in epochs for first in range(0, len(epoch), size)]
    interval = math.ceil(len(batches) / (settings.max_epochs * CHECKS_PER_EPOCH))
    backend = solver.backend
    if solver.is_new:
        _start_on_scale(solver, epochs[0][:STARTING_EPISODES])
    with backend.fitting(networks) as fitted, moving_weights(fitted) as weights:
        learner = Learner(fitted, backend, weights, examples, settings)
        errors, kept = {0: learner.error(held_out)}, learner.snapshot()
        try:
            with progress_bar(backend.args, "Fitting the critic", len(batches), "step") as bar:
                for step, batch in enumerate(batches, start=1):
                    learner.step(batch, min(step / min(WARMUP_STEPS, interval), 1 - (step - 1) / len(batches)))
                    bar.update()
                    if step % interval and step < len(batches):
                        continue
                    errors[step] = learner.error(held_out)
                    bar.set_postfix(error=f"{errors[step]:.3g}")
                    if kept_step(errors) == step:
                        kept = learner.snapshot()
                    elif step - kept_step(errors) > interval * CHECKS_PER_EPOCH:  # worse for more than an epoch
                        break
        finally:
            learner.restore(kept)
    return CriticFit(target, len(examples), tuple(errors.items()), learner.constant_error(held_out))


def _start_on_scale(solver: HeadSolver, examples: Sequence[Example]) -> None:
    """Solve for a new head, unless Adam can reach the targets from the head as it is."""
    networks, backend, ranks = solver.networks, solver.backend, solver.backend.ranks
    own = examples[ranks.index :: ranks.size]
    inputs, targets = [each.sequence for each in own], [torch.tensor(each.targets) for each in own]
    if solver.is_blank():
        if SMALLEST_SIZE <= math.sqrt(fmean(each.targets[0] ** 2 for each in examples)) <= LARGEST_SIZE:
            return
    else:  # PPO may have taught the head returns on another scale, as under `normalize_scores`
        errors = [values - wanted for values, wanted in zip(backend.values_of(networks, inputs), targets, strict=True)]
        error, spread = (Moments.of(torch.cat([torch.zeros(0), *each]), ranks.sum) for each in (errors, targets))
        if error.variance + error.mean**2 <= MAX_START_ERROR * spread.variance:
            return
    fresh = HeadSolver(networks, backend, may_be_new=False)  # PPO's memory holds other targets

    def work(batch: list[TokenSequence]) -> Sequence[torch.Tensor]:
        return fresh.states_of(networks.critic.features(batch)).split([len(each.values_at) for each in batch])

    with backend.autocast():
        fresh.fit(inputs, backend.map(networks, work, inputs, [each.length for each in inputs], FILLER), targets)


def split(examples: Sequence[Example], share: float, rng: np.random.Generator) -> tuple[list[Example], list[Example]]:
    """Return the examples to train on, and the held-out ones. Those of one origin, or of one prompt, stay together."""
    by_prompt = len({each.sequence.prompt_key for each in examples}) >= MIN_PROMPTS
    keys = [each.sequence.prompt_key if by_prompt else each.origin for each in examples]
    distinct = list(dict.fromkeys(keys))
    count = min(math.ceil(len(distinct) * share), len(distinct) - 1)
    held = {distinct[index] for index in rng.permutation(len(distinct))[:count]}
    pairs = list(zip(examples, keys, strict=True))
    return [each for each, key in pairs if key not in held], [each for each, key in pairs if key in held]
