"""A rollout's old outputs: the log-probabilities of the policy and of the reference, and the critic's values."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..algorithm.kl import estimate_kl
from ..distributed.ranks import Ranks
from ..distributed.tensors import whole
from ..forward.passes import forward_policy
from ..forward.runner import FILLER
from ..modeling.parts import Model
from ..rewards.kl_transform import reference_logprobs
from ..types import STATE_WIDTH, Rollout, RolloutEvaluation, TokenSequence
from ..utils.text import quote
from ..wrappers.wrapper import PolicyAndValueWrapper
from .head_solver import HeadSolver


class RolloutEvaluator:
    """Runs the policy, the reference and the critic over a rollout, without gradients."""

    def __init__(self, networks: PolicyAndValueWrapper, reference: Model | None, solver: HeadSolver) -> None:
        self.networks, self.reference, self.solver, self.backend = networks, reference, solver, solver.backend

    def evaluate(self, rollout: Rollout, kl_coef: float, for_solver: bool = False) -> RolloutEvaluation:
        """Return the networks' current outputs on the rollout. Raises if one of them gives a non-finite number.

        With `for_solver`, the result also has the states from which the critic's head is solved for.
        """
        args, policy = self.backend.args, self.networks.policy
        if for_solver:
            self.solver.begin_rollout()
        logprobs, policy_states = self._policy_outputs(rollout)
        if self.networks.critic.is_trained:
            rows, states = self._critic_pass(rollout.critic_sequences, for_solver)
        else:
            rows, states = self._probe_outputs(rollout, policy_states, for_solver)
        values = rollout.scatter(rows, rollout.value_mask)
        ref_logprobs, kl = None, rollout.zeros()
        if self.reference is not None:
            ref_logprobs = reference_logprobs(self.reference, policy, rollout, args.temperature, self.backend)
            kl = estimate_kl(logprobs, ref_logprobs, args.kl_estimator)
        outputs = {"The policy": logprobs, "The critic": values, "The reference": ref_logprobs, "The KL penalty": kl}
        check_per_token(outputs, rollout, self.backend.ranks)
        sampler_logprobs = logprobs.clone()
        for row, episode in enumerate(rollout.episodes):
            if episode.sampler_logprobs is not None:
                sampler_logprobs[row, : len(episode.response)] = episode.sampler_logprobs
        last_values = self._last_values(rollout)
        return RolloutEvaluation(
            logprobs, values, sampler_logprobs, ref_logprobs, kl, kl_coef, last_values, states=states
        )

    def _policy_outputs(self, rollout: Rollout) -> tuple[Tensor, dict[int, Tensor]]:
        """Return the old log-probabilities, and for a probe the policy's hidden states of some episodes, by row.

        Both come from sampling where the engine gave them. The other episodes get a forward pass.
        """
        policy, temperature = self.networks.policy, self.backend.args.temperature
        with_states, logprobs, states = not self.networks.critic.is_trained, {}, {}
        for row, (episode, sequence) in enumerate(zip(rollout.episodes, rollout.sequences, strict=True)):
            if episode.logprobs is not None:
                logprobs[row] = episode.logprobs[rollout.policy_mask[row, : len(episode.response)]]
            if episode.states is not None:
                states[row] = episode.states[: len(sequence.values_at)]

        def work(batch: list[TokenSequence]) -> list[tuple[Tensor, Any]]:
            outputs: Any = forward_policy(policy, batch, temperature, with_states=with_states)
            own = outputs.logprobs.cpu().split([len(each.logprobs_at) for each in batch])
            hidden = _by_sequence(outputs.states[:, :STATE_WIDTH].contiguous().cpu(), batch) if with_states else own
            return list(zip(own, hidden, strict=True))

        rows = [row for row in range(len(rollout)) if row not in logprobs]
        for row, outputs in zip(rows, self._map(policy, work, [rollout.sequences[row] for row in rows]), strict=True):
            logprobs[row], states[row] = outputs
        in_order = [logprobs[row] for row in range(len(rollout))]
        return rollout.scatter(in_order, rollout.policy_mask), states if with_states else {}

    def _critic_pass(self, inputs: Sequence[TokenSequence], for_solver: bool) -> tuple[list[Tensor], list[Tensor]]:
        """Run the critic, and return each input's values, and with `for_solver` its states."""
        critic = self.networks.critic
        if not for_solver:
            return self.backend.values_of(self.networks, inputs), []

        def work(batch: list[TokenSequence]) -> list[tuple[Tensor, Tensor]]:
            features = critic.features(batch)
            outputs = critic.values_from(features)[:, 0].cpu(), self.solver.states_of(features)
            return list(zip(*(_by_sequence(each, batch) for each in outputs), strict=True))

        outputs = self._map(self.networks, work, inputs)
        return [values for values, _ in outputs], [states for _, states in outputs]

    def _probe_outputs(
        self, rollout: Rollout, policy_states: dict[int, Tensor], for_solver: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return what `_critic_pass` would. Only episodes with no states yet, or with a context, need that pass."""
        head: Any = self.networks.critic.head
        weight, offset = whole(head.weight)[0, :STATE_WIDTH].float(), self.networks.critic.offset()
        known = {row: each for row, each in policy_states.items() if rollout.episodes[row].prompt.critic_ids is None}
        values = {row: each.float() @ weight + offset for row, each in known.items()}
        states = {row: self.solver.states_of(each) for row, each in known.items() if for_solver}
        rows = [row for row in range(len(rollout)) if row not in known]
        if weight.any() or for_solver:
            computed = self._critic_pass([rollout.critic_sequences[row] for row in rows], for_solver)
            for results, more in zip((values, states), computed, strict=True):
                results.update(zip(rows, more, strict=False))
        else:  # a probe that has learnt no slope needs no states
            values |= {row: torch.full([len(rollout.critic_sequences[row].values_at)], offset) for row in rows}
        return [values[row] for row in sorted(values)], [states[row] for row in sorted(states)]

    def _map(self, model: Any, work: Callable, inputs: Sequence[TokenSequence]) -> list[Any]:
        with self.backend.autocast():
            return self.backend.map(model, work, inputs, [each.length for each in inputs], FILLER)

    def _last_values(self, rollout: Rollout) -> Tensor:
        """Return the value of the state in which each truncated episode was left, and 0 for the other episodes."""
        states = {
            row: each.prompt.critic_input(each.response + each.transcript.last_reply, each.images)
            for row, each in enumerate(rollout.episodes)
            if each.transcript and each.transcript.last_reply is not None
        }
        values = torch.zeros(len(rollout))
        if self.backend.ranks.max(len(states)):
            values[list(states)] = torch.cat([values[:0], *self.backend.values_of(self.networks, [*states.values()])])
        return values


def _by_sequence(per_position: Tensor, batch: Sequence[TokenSequence]) -> tuple[Tensor, ...]:
    return per_position.split([len(each.values_at) for each in batch])


def check_per_token(outputs: Mapping[str, Tensor | None], rollout: Rollout, ranks: Ranks) -> None:
    """Raise on all processes unless each named tensor is finite, and has the shape of the rollout's masks."""
    with ranks.together():
        for source, tensor in outputs.items():
            if tensor is not None and tensor.shape != rollout.value_mask.shape:
                raise ValueError(f"{source} gave the shape {[*tensor.shape]}. Return {[*rollout.value_mask.shape]}.")
            if tensor is not None and len(rows := (~tensor.isfinite() & rollout.value_mask).any(dim=1).nonzero()):
                prompt = quote(rollout.episodes[int(rows[0])].prompt.content)
                raise FloatingPointError(f"{source} gave a non-finite number for the prompt {prompt}.")
