"""The frozen records that pass between the stages of an update.

Per-token tensors are `[episodes, tokens]`. Column `t` is the state before response token `t`, and there is one
column more than the longest response has tokens. A mask is True where a position counts.
"""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol, Self

import torch
from torch import Tensor

Row = tuple[int, Any]  # a row's index in its dataset, and the row
STATE_WIDTH = 1024  # a solved head reads at most this many features of a hidden state, which bounds a rollout's memory


@dataclass(frozen=True, eq=False)
class Image:
    """An image as the models read it. The vision tower is frozen, so all networks and epochs share its features.

    Attributes:
        picture: The upright RGB image of Pillow.
        digest: Identifies the pixels.
        text: What the processor writes in place of the image: its placeholder tokens, and any tokens around them.
        token_id: The placeholder token. The model replaces the embedding of each placeholder by a feature.
        placeholders: How many placeholders `text` has.
        lead: How many tokens of `text` come before the first placeholder.
        features: The tower's outputs, on the CPU. They are empty while a dataset is only being checked.
    """

    picture: Any
    digest: str
    text: str
    token_id: int
    placeholders: int
    lead: int
    features: Mapping[str, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Prompt:
    """A prompt, ready for the policy.

    Attributes:
        ids: Its token ids.
        content: Its text or chat messages.
        columns: The rest of its dataset row, for reward functions.
        truncated: Whether `max_prompt_length` cut it.
        is_decoded: Whether it came as ids, so that `content` is only their text.
        padded_length: Its length with the padding that a dataset or a collator gave it, or 0.
        critic_ids: What the critic reads in place of `ids`, if the row has a `critic_context`.
        images: The images whose placeholders are in `ids`, in order.
    """

    ids: list[int]
    content: str | list[dict[str, Any]]
    columns: Mapping[str, Any] = field(default_factory=dict)
    truncated: bool = False
    is_decoded: bool = False
    padded_length: int = 0
    critic_ids: list[int] | None = None
    images: Sequence[Image] = ()

    @property
    def is_chat(self) -> bool:
        """Whether its content is chat messages."""
        return isinstance(self.content, list)

    @property
    def for_critic(self) -> list[int]:
        """The ids that the critic reads."""
        return self.critic_ids or self.ids

    def model_input(self, response: Sequence[int] = (), images: Sequence[Image] = ()) -> "TokenSequence":
        """Return the policy's input for this prompt and a response so far. It asks for the output after them.

        `images` are those that a tool or a gym has put into the response.
        """
        return TokenSequence.after(self.ids, response, (*self.images, *images))

    def critic_input(self, response: Sequence[int] = (), images: Sequence[Image] = ()) -> "TokenSequence":
        """Return the same as `model_input` for the critic, which may read a context first."""
        return replace(self, ids=self.for_critic).model_input(response, images)


# Why an episode of several turns ended. The first two are its own doing, and the others are the trainer's limits.
Ending = Literal["finished", "truncated", "response_length", "turn_limit", "timeout"]


class Transcript(NamedTuple):
    """The turns of an episode with tools or a gym.

    Attributes:
        messages: The assistant's chat messages, and the replies to them.
        turns: How many turns the policy took.
        calls: How many tool calls were answered.
        errors: The error message that each failed call returned to the policy.
        rewards: The gym's reward at each token of the response.
        ending: Why the episode ended. A last turn that `response_length` cut gives `"response_length"`.
        is_interrupted: Whether a limit of the trainer ended the episode while more turns were due.
        last_reply: If a gym truncated the episode and `gamma` is below 1, the tokens of its last observation.
        info: The numbers in the `info` of a gym's last step, by their keys.
    """

    messages: list[dict[str, Any]]
    turns: int
    calls: int
    errors: list[str]
    rewards: list[float]
    ending: Ending
    is_interrupted: bool
    last_reply: list[int] | None = None
    info: dict[str, float] | None = None


@dataclass(frozen=True)
class Episode:
    """A prompt and one response to it.

    Attributes:
        prompt: The prompt.
        response: The response's token ids, with its stop token.
        stopped: Whether the response ended by itself, and not at the length limit.
        mask: False at the tokens that the policy did not choose, such as a tool's. None is all True.
        logprobs: The policy's own log-probability of each response token, if sampling gave them.
        sampler_logprobs: The same from an outside sampler, whose distribution may differ from the policy's.
        misses_eos: Whether `missing_eos_penalty` applies.
        group: The id that it shares with the other responses to its prompt, on any process.
        is_trained: False if `mask_truncated_completions` leaves it out of the policy's loss.
        transcript: Its turns, in a run with tools or a gym.
        is_scored: False if every reward source returned None. It is then left out of both losses.
        states: The policy's hidden state before each token that it chose and after the last, if sampling kept them.
        images: The images in the replies of tools or a gym, in order. Those of a `last_reply` come last.
    """

    prompt: Prompt
    response: list[int]
    stopped: bool = False
    mask: list[bool] | None = None
    logprobs: Tensor | None = None
    sampler_logprobs: Tensor | None = None
    misses_eos: bool = False
    group: int | None = None
    is_trained: bool = True
    transcript: Transcript | None = None
    is_scored: bool = True
    states: Tensor | None = None
    images: Sequence[Image] = ()


@dataclass(frozen=True)
class CachedPrefix:
    """The keys and values that an engine computed for the start of a sequence.

    Attributes:
        layers: For each layer, `[positions, heads, head size]` keys and values.
        length: How many of those positions, from the first, are valid.
    """

    layers: Sequence[tuple[Tensor, Tensor]]
    length: int


class TokenSequence(NamedTuple):
    """The input of a model, for sampling or for a forward pass: token ids, and the positions whose outputs are wanted.

    `Prompt.model_input` and `Prompt.critic_input` make it from a prompt.

    Attributes:
        tokens: The ids of a prompt and its response.
        logprobs_at: Ascending positions at which to take the log-probability of the next token.
        values_at: Ascending positions at which to take the value.
        prompt_length: How many of the tokens an encoder-decoder gives to its encoder. None is all.
        cached: The key-value cache from sampling the previous turn, if the engine kept one.
        images: The episode's images, in order. The last ones may belong to tokens that come after `tokens`.
    """

    tokens: list[int]
    logprobs_at: Sequence[int] = ()
    values_at: Sequence[int] = ()
    prompt_length: int | None = None
    cached: CachedPrefix | None = None
    images: Sequence[Image] = ()

    @classmethod
    def after(
        cls, prompt: Sequence[int], response: Sequence[int] = (), images: Sequence[Image] = ()
    ) -> "TokenSequence":
        """Return the input that asks for the output after a prompt and its response so far."""
        return cls([*prompt, *response], (), [len(prompt) + len(response) - 1], len(prompt), None, images)

    def extended(self, tokens: Sequence[int]) -> "TokenSequence":
        """Return the input with `tokens` appended to its response."""
        return self.with_response([*self.response, *tokens])

    def with_response(self, response: Sequence[int]) -> "TokenSequence":
        """Return the input that asks for the output after the same prompt and another response."""
        tokens, start = [*self.prompt, *response], len(self.prompt)
        return self._replace(
            tokens=tokens, logprobs_at=(), values_at=[len(tokens) - 1], prompt_length=start, cached=None
        )

    def at_columns(self, logprobs: Sequence[int] = (), values: Sequence[int] = ()) -> "TokenSequence":
        """Return the input that asks for outputs at these columns. Column `t` comes before response token `t`."""
        first = len(self.prompt) - 1
        return self._replace(logprobs_at=[first + t for t in logprobs], values_at=[first + t for t in values])

    def images_within(self, length: int) -> list[Image]:
        """Return the images whose placeholders are among the first `length` tokens."""
        found = self.tokens[:length].count(self.images[0].token_id) if self.images else 0
        ends = itertools.accumulate(image.placeholders for image in self.images)
        return [image for image, end in zip(self.images, ends, strict=True) if end <= found]

    @property
    def key(self) -> Hashable:
        """Equal for two inputs exactly if a model reads the same in both. Compare keys, and never the tokens."""
        return tuple(self.tokens), self.prompt_length, *(each.digest for each in self.images_within(len(self.tokens)))

    @property
    def prompt_key(self) -> Hashable:
        """The `key` of the prompt alone."""
        return self.with_response(()).key

    @property
    def prompt(self) -> list[int]:
        return self.tokens[: self.prompt_length]

    @property
    def response(self) -> list[int]:
        return self.tokens[len(self.prompt) :]

    @property
    def length(self) -> int:
        """How many tokens a causal model has to see."""
        return max([*self.logprobs_at[-1:], *self.values_at[-1:]]) + 1


class TokenOutputs(NamedTuple):
    """The result of a forward pass. Each tensor is flat: the wanted positions of one sequence after another."""

    logprobs: Tensor | None = None
    entropy: Tensor | None = None
    values: Tensor | None = None
    router_logits: Tensor | None = None  # `[layers × tokens, experts]`, at every token
    states: Tensor | None = None  # the hidden states at the positions of the values


@dataclass(frozen=True)
class Rollout:
    """This process's episodes of one update. Its tensors are on the CPU.

    Attributes:
        episodes: The episodes.
        lengths: `[episodes]`, the tokens in each response.
        policy_mask: True at the tokens that the policy chose.
        value_mask: `policy_mask`, and the position after a response that is shorter than `response_length`.
        sequences: Each episode as the policy's input.
        critic_sequences: Each episode as the critic's input, with one value for each position of `value_mask`.
    """

    episodes: tuple[Episode, ...]
    lengths: Tensor
    policy_mask: Tensor
    value_mask: Tensor
    sequences: tuple[TokenSequence, ...]
    critic_sequences: tuple[TokenSequence, ...]

    @classmethod
    def of(cls, episodes: Sequence[Episode], response_length: int) -> Self:
        """Derive the masks and sequences of `episodes`, whose length limit was `response_length`."""
        lengths = torch.tensor([len(episode.response) for episode in episodes], dtype=torch.long)
        columns = torch.arange(max(lengths.tolist(), default=0) + 1)
        policy_mask = columns < lengths[:, None]
        for row, episode in enumerate(episodes):
            if episode.mask is not None:
                policy_mask[row, : len(episode.mask)] = torch.tensor(episode.mask)
        value_mask = policy_mask | ((lengths[:, None] < response_length) & (columns == lengths[:, None]))
        sequences, critic_sequences = [], []
        for episode, *masks in zip(episodes, policy_mask, value_mask, strict=True):
            prompt, wanted = episode.prompt, [mask.nonzero()[:, 0].tolist() for mask in masks]
            sequences.append(prompt.model_input(episode.response, episode.images).at_columns(*wanted))
            if prompt.critic_ids is None:
                critic_sequences.append(sequences[-1])
            else:
                critic_sequences.append(prompt.critic_input(episode.response, episode.images).at_columns(*wanted))
        return cls(tuple(episodes), lengths, policy_mask, value_mask, tuple(sequences), tuple(critic_sequences))

    def __len__(self) -> int:
        return len(self.episodes)

    @property
    def scored(self) -> Tensor:
        """`[episodes, 1]`, False for the episodes that have no score, and so are left out of both losses."""
        return torch.tensor([episode.is_scored for episode in self.episodes], dtype=torch.bool)[:, None]

    @property
    def trained(self) -> Tensor:
        """`[episodes, 1]`, False for the episodes that are left out of the policy's loss."""
        return torch.tensor([episode.is_trained for episode in self.episodes], dtype=torch.bool)[:, None] & self.scored

    def with_scores(self, scores: "Scores") -> Self:
        """Return the rollout with its unscored episodes marked."""
        marked = zip(self.episodes, scores.given.tolist(), strict=True)
        return replace(self, episodes=tuple(replace(episode, is_scored=given) for episode, given in marked))

    def zeros(self) -> Tensor:
        """Return `[episodes, tokens]` zeros."""
        return torch.zeros(self.policy_mask.shape)

    def scatter(self, rows: Sequence[Tensor], mask: Tensor) -> Tensor:
        """Return `[episodes, tokens]`, given for each episode one number per position that `mask` keeps."""
        return self.zeros().masked_scatter_(mask, torch.cat([torch.zeros(0), *rows]))


@dataclass(frozen=True)
class Scores:
    """What the reward sources gave for a rollout.

    Attributes:
        final: `[episodes]`, earned at the end of each response.
        per_token: `[episodes, tokens]`, earned along the way.
        given: `[episodes]`, False where every source abstained.
        logged: Values of extra metrics by name, which are averaged for the log.
        extra_columns: Columns that reward functions added to the table of completions.
        by_source: Each source's weighted total reward, `[episodes]`, by the source's name.
        unweighted: The same before weighting, with None where the source abstained.
    """

    final: Tensor
    per_token: Tensor
    given: Tensor
    logged: Mapping[str, list[float]] = field(default_factory=dict)
    extra_columns: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    by_source: Mapping[str, Tensor] = field(default_factory=dict)
    unweighted: Mapping[str, list[float | None]] = field(default_factory=dict)

    @property
    def totals(self) -> Tensor:
        """`[episodes]`, each episode's total: its final score plus its per-token scores."""
        return self.final + self.per_token.sum(dim=1)


@dataclass(frozen=True)
class RolloutEvaluation:
    """The networks' outputs on a rollout before the update. Tensors are `[episodes, tokens]`, and 0 where masked.

    Attributes:
        logprobs: The policy's log-probabilities, at the sampling temperature.
        values: The critic's values.
        sampler_logprobs: An outside sampler's log-probabilities, or `logprobs` for episodes that had none.
        ref_logprobs: The reference's log-probabilities. None without a KL term.
        kl: The `kl_estimator` of KL(policy ‖ reference). 0 without a KL term.
        kl_coef: The weight of the KL penalty in this update.
        last_values: `[episodes]`, the critic's value after a transcript's `last_reply`, and 0 without a last reply.
        kl_is_rounding: Whether the policy differs from the reference only by rounding, so that `kl` was set to 0.
        states: For a head that is solved for, each episode's features at the positions of its values.
    """

    logprobs: Tensor
    values: Tensor
    sampler_logprobs: Tensor
    ref_logprobs: Tensor | None
    kl: Tensor
    kl_coef: float
    last_values: Tensor
    kl_is_rounding: bool = False
    states: Sequence[Tensor] = ()


@dataclass(frozen=True)
class Experience:
    """What the optimizer trains on.

    Attributes:
        old: The outputs from which `advantages` and `returns` were estimated.
        start_values: The critic's values before the optimizer's first step. The value loss is clipped around them.
    """

    rollout: Rollout
    old: RolloutEvaluation
    advantages: Tensor
    returns: Tensor
    start_values: Tensor


@dataclass(frozen=True)
class PolicyBatch:
    """A micro-batch of whole episodes for `compute_policy_loss`. Tensors are `[episodes, tokens]`, on the device.

    Attributes:
        mask: True at the tokens that the policy chose. Log-probabilities and entropy are 0 elsewhere.
        logprobs: The policy's log-probabilities now, with gradient.
        entropy: The entropy of its next-token distribution, with gradient.
        old_logprobs: Its log-probabilities when the rollout was sampled.
        ref_logprobs: The reference's log-probabilities. None without a KL term.
        advantages: What `compute_advantages` returned.
        episodes: The episode of each row.
        sampler_logprobs: An outside sampler's log-probabilities, or else `old_logprobs`.
    """

    mask: Tensor
    logprobs: Tensor
    entropy: Tensor
    old_logprobs: Tensor
    ref_logprobs: Tensor | None
    advantages: Tensor
    episodes: tuple[Episode, ...]
    sampler_logprobs: Tensor


@dataclass(frozen=True)
class ValueBatch:
    """A micro-batch of whole episodes for `compute_value_loss`. Tensors are `[episodes, tokens]`, on the device.

    Attributes:
        mask: True at the positions that have a value. Values are 0 elsewhere.
        values: The critic's values now, with gradient.
        old_values: Its values before the update's first optimizer step.
        returns: What `compute_advantages` returned.
        episodes: The episode of each row.
        scale: The unit of `cliprange_value`: the returns' standard deviation for a new head, and otherwise 1.
    """

    mask: Tensor
    values: Tensor
    old_values: Tensor
    returns: Tensor
    episodes: tuple[Episode, ...] = ()
    scale: float = 1.0


class TokenLoss(NamedTuple):
    """What a loss hook returns. The optimizer loop averages each tensor over the whole minibatch.

    Attributes:
        loss: `[episodes, tokens]`. Masked positions are ignored.
        metrics: Tensors of the same shape, logged under their names.
    """

    loss: Tensor
    metrics: Mapping[str, Tensor] = {}


class Hooks(Protocol):
    """The methods of the trainer that a subclass may override, and that the stages of an update call."""

    def compute_rewards(self, rollout: Rollout, scores: Scores, old: RolloutEvaluation) -> Tensor: ...

    def compute_policy_loss(self, batch: PolicyBatch) -> TokenLoss | Tensor: ...

    def compute_value_loss(self, batch: ValueBatch) -> TokenLoss | Tensor: ...


class PendingRollout(NamedTuple):
    """A scored rollout that waits for the next update.

    Attributes:
        response_length: The limit under which it was sampled.
        is_restored: Whether it was read from a checkpoint.
    """

    episodes: tuple[Episode, ...]
    response_length: int
    scores: Scores
    is_restored: bool = False
