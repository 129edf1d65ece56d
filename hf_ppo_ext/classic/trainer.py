"""The classic trainer. Its methods have TRL 0.11's signatures, since subclasses override them."""

import math
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset
from transformers import BatchEncoding, set_seed

from ..algorithm.statistics import Moments
from ..distributed.accelerators import accumulate_over
from ..distributed.ranks import Ranks
from ..distributed.tensors import is_sharded
from ..forward.logits import fp32_logits
from ..forward.modes import ppo_mode
from ..modeling.critics import critic_metadata, returns_meaning
from ..modeling.precision import should_widen, widened
from ..saving.card_facts import CardFacts
from ..saving.git import git_state
from ..saving.repos import warn_of_failed_push
from ..wrappers.publishing import Publishable
from ..wrappers.value_head import PreTrainedModelWrapper
from . import sequences, trackers
from .assembly import check_parts, make_accelerator, make_trainable
from .config import PPOConfig
from .core import PPODecorators, logprobs_from_logits, stats_to_np
from .models import create_reference_model, language_model_in, logits_and_values, with_value_head
from .objective import KLController, Objective

KEPT_COLUMNS = ("input_ids", "attention_mask", "label", "query", "response")
EARLY_STOP_MARGIN = 1.5  # times target_kl, as in Spinning Up


class PPOTrainer(Objective, Publishable):
    """PPO for a script that runs its own loop: `generate`, score the responses, `step`, `log_stats`.

    Args:
        config: The settings.
        model: The policy with its value head.
        ref_model: The reference: any module that returns logits. Default: a frozen copy of `model`. For an adapter,
            the reference is always the base model.
        tokenizer: The policy's tokenizer.
        dataset: The rows from which `dataloader` draws its batches. An incomplete last batch is dropped.
        optimizer: Default: Adam at `config.learning_rate`.
        data_collator: Makes a batch of `dataloader` from a list of rows.
        num_shared_layers: How many layers are frozen, and shared with the default reference.
        lr_scheduler: Advanced after each `step`.
        training_data_collator: Pads the episodes of a step, given a list of `input_ids` and `attention_mask` dicts.
    """

    def __init__(
        self,
        config: PPOConfig,
        model: PreTrainedModelWrapper,
        ref_model: torch.nn.Module | None = None,
        tokenizer: Any = None,
        dataset: Any = None,
        optimizer: torch.optim.Optimizer | None = None,
        data_collator: Callable | None = None,
        num_shared_layers: int | None = None,
        lr_scheduler: Any = None,
        training_data_collator: Callable | None = None,
    ) -> None:
        # No super().__init__(): a subclass may also inherit from transformers.Trainer, which must not be initialised.
        model, ref_model = with_value_head(model), with_value_head(ref_model)
        check_parts(config, model, ref_model, tokenizer, dataset, num_shared_layers)
        set_seed(config.seed)
        self.config, self.tokenizer, self.dataset = config, tokenizer, dataset
        self.processing_class = tokenizer  # for a subclass that also inherits from transformers.Trainer
        self.accelerator = make_accelerator(config, model)
        self.current_device, self.current_step = self.accelerator.device, 0
        self._ranks, self._git, self._policy = Ranks.current(), git_state(), model.pretrained_model
        self.is_distributed = self._ranks.size > 1
        self.is_encoder_decoder, self.is_peft_model = bool(config.is_encoder_decoder), model.is_peft_model
        self.kl_ctl = KLController(config.init_kl_coef, config.target if config.adap_kl_ctrl else None, config.horizon)
        self.running, self.highest_reward, self.compare_step = Moments(), -math.inf, 0
        PPODecorators.optimize_device_cache = config.optimize_device_cache
        self.data_collator = training_data_collator or self._pad_episodes

        if ref_model is None and not self.is_peft_model:
            ref_model = create_reference_model(model, num_shared_layers)
        make_trainable(model, config)
        self.model = self.accelerator.prepare(model)
        if optimizer is None:  # built after `prepare`, since a move to some devices replaces the parameters
            optimizer = torch.optim.Adam([w for w in model.parameters() if w.requires_grad], config.learning_rate)
        dataloader = None if dataset is None else self.prepare_dataloader(dataset, data_collator)
        parts = self.accelerator.prepare(optimizer, dataloader, lr_scheduler)
        self.optimizer, self.dataloader, self.lr_scheduler = parts
        self.ref_model: Any = ref_model and self.accelerator.prepare_model(ref_model, evaluation_mode=True)
        trackers.open_trackers(self.accelerator, config)

    def prepare_dataloader(self, dataset: Any, data_collator: Callable | None = None) -> DataLoader:
        """Return a loader of shuffled, whole batches of `dataset`, each made by `data_collator`."""
        size, is_stream = self.config.batch_size, isinstance(dataset, IterableDataset)
        if self.config.remove_unused_columns and isinstance(dataset, datasets.Dataset):
            dataset = dataset.remove_columns([name for name in dataset.column_names if name not in KEPT_COLUMNS])
            if not dataset.column_names:
                raise ValueError(f"The dataset has none of {KEPT_COLUMNS}. Set remove_unused_columns=False.")
        if not is_stream and len(dataset) < size * self._ranks.size:
            warnings.warn(f"{len(dataset)} rows fill no batch of `dataloader`. Lower batch_size.", stacklevel=3)
        return DataLoader(dataset, size, shuffle=not is_stream, collate_fn=data_collator, drop_last=True)

    def generate(
        self,
        query_tensor: Tensor | Sequence[Tensor],
        length_sampler: Callable[[], int] | None = None,
        batch_size: int = 4,
        return_prompt: bool = True,
        generate_ref_response: bool = False,
        **generation_kwargs: Any,
    ) -> Any:
        """Sample responses with the model's `generate`, from the plain distribution unless keywords say otherwise.

        Args:
            query_tensor: The token ids of one prompt, or a list of such tensors.
            length_sampler: Gives `max_new_tokens`, once for each batch.
            batch_size: Prompts in one call of the model's `generate`.
            return_prompt: Whether a result begins with its prompt. An encoder-decoder's begins with its start token.
            generate_ref_response: Whether to return a pair: the policy's results, and the reference's.
            generation_kwargs: Keywords for the model's `generate`. With a list of prompts you may also pass
                `pad_to_multiple_of`, and `remove_padding=False`, which keeps the tokens after EOS.

        Returns:
            A `[1, tokens]` tensor for one prompt, and a list of flat tensors for a list.
        """
        options = {"length_sampler": length_sampler, "batch_size": batch_size, "return_prompt": return_prompt}
        if isinstance(query_tensor, Tensor) and length_sampler is not None:
            # Draw the length once, so that the policy and the reference get the same one.
            options |= {"length_sampler": None}
            generation_kwargs["max_new_tokens"] = length_sampler()
        responses = self._generate_batched(self.model, query_tensor, **options, **generation_kwargs)
        if not generate_ref_response:
            return responses
        with self._reference() as reference:
            return responses, self._generate_batched(reference, query_tensor, **options, **generation_kwargs)

    def _generate_batched(self, model: Any, query_tensors: Any, **keywords: Any) -> Any:
        model = _unwrapped(model)
        if not hasattr(model, "generate"):
            raise ValueError(f"{type(model).__name__} has no `generate`. Add one, or drop generate_ref_response.")
        policy = language_model_in(model, self._policy)
        with self.accelerator.autocast():
            return sequences.respond(model, policy, self.tokenizer, query_tensors, self.current_device, **keywords)

    @contextmanager
    def _reference(self) -> Iterator[Any]:
        """Yield the reference model. Under PEFT that is the policy, with its adapter disabled within the block."""
        if self.is_peft_model:
            with self._policy.disable_adapter():
                yield self.model
        else:
            with widened(self.ref_model) if should_widen(self.ref_model, self._policy) else nullcontext():
                yield self.ref_model

    def step(
        self,
        queries: Sequence[Tensor],
        responses: Sequence[Tensor],
        scores: Sequence[Tensor],
        response_masks: Sequence[Tensor] | None = None,
    ) -> dict[str, Any]:
        """Run one PPO update on `config.batch_size` episodes. All processes must call it.

        Args:
            queries, responses: The token ids of each prompt, and of each response without its prompt.
            scores: One number for each response.
            response_masks: For each response, 0 at the tokens that get no loss and no KL penalty.

        Returns:
            The `objective/`, `ppo/`, `tokens/` and `time/` statistics, as floats and NumPy arrays.
        """
        config, timing, is_full = self.config, dict[str, float](), self.config.kl_penalty == "full"
        with self._ranks.together():
            checked = self._step_safety_checker(config.batch_size, queries, responses, scores, response_masks)
        queries, responses, scores, response_masks = checked
        scaled = self._scale_scores(torch.stack(list(scores)))
        self._push_if_best(scaled)

        with _timed(timing, "total"):
            with _timed(timing, "forward_pass"), torch.no_grad():
                inputs = self.prepare_model_inputs(queries, responses)
                with self._scoring(self.model):
                    logprobs, logits, values, masks = self.batched_forward_pass(
                        self.model, queries, responses, inputs, return_logits=is_full, response_masks=response_masks
                    )
                with self._reference() as reference, self._scoring(reference):
                    ref_logprobs, ref_logits, _, _ = self.batched_forward_pass(
                        reference, queries, responses, inputs, return_logits=is_full
                    )
            with _timed(timing, "compute_rewards"), torch.no_grad():
                ours = logprobs_from_logits(logits, None, gather=False) if is_full else logprobs
                theirs = logprobs_from_logits(ref_logits, None, gather=False) if is_full else ref_logprobs
                rewards, penalties, kls = self.compute_rewards(scaled, ours, theirs, masks)
                del logits, ref_logits, ours, theirs
            with _timed(timing, "compute_advantages"), torch.no_grad():
                values, advantages, returns = self.compute_advantages(values, rewards, masks)
            with _timed(timing, "optimize_step"), ExitStack() as undo:
                accumulate_over(undo, self.accelerator, config.gradient_accumulation_steps)
                old = (logprobs.float(), values.float(), masks, advantages, returns)
                train_stats = _over_minibatches(self._optimize(queries, responses, inputs, old))
            with _timed(timing, "calc_stats"):
                data = {"queries": queries, "responses": responses, "scores": scaled, "masks": masks, "kls": kls}
                data |= {"logprobs": logprobs, "ref_logprobs": ref_logprobs, "non_score_reward": penalties}
                stats = self.record_step_stats(kl_coef=self.kl_ctl.value, train_stats=train_stats, **data)
                stats = stats_to_np(self.gather_stats(stats) if self.is_distributed else stats)
        critic_metadata(_unwrapped(self.model).v_head).value_meaning = returns_meaning(self.kl_ctl.value)
        stats["ppo/learning_rate"] = self.optimizer.param_groups[0]["lr"]
        self.kl_ctl.update(stats["objective/kl"], config.batch_size * self._ranks.size)
        if self.lr_scheduler is not None:
            self.lr_scheduler.step()
        if config.optimize_device_cache:
            clear_device_cache(garbage_collection=True)
        return stats | timing

    def _step_safety_checker(
        self, batch_size: int, queries: Any, responses: Any, scores: Any, masks: Any = None
    ) -> Any:
        policy, device = self._policy, self.current_device
        return sequences.checked_episodes(policy, device, batch_size, queries, responses, scores, masks)

    def _scale_scores(self, scores: Tensor) -> Tensor:
        config = self.config
        if config.use_score_scaling:
            self.running = self.running.merge(Moments.of(scores, self._ranks.sum))
            shift = self.running.mean if config.use_score_norm else 0.0
            scores = (scores - shift) / (math.sqrt(self.running.variance) or 1.0)
        return scores if config.score_clip is None else scores.clamp(-config.score_clip, config.score_clip)

    def _push_if_best(self, scores: Tensor) -> None:
        if self.config.push_to_hub_if_best_kwargs and self.compare_step % self.config.compare_steps == 0:
            mean = Moments.of(scores, self._ranks.sum).mean
            if mean > self.highest_reward and self._push_from_all_processes(self.config.push_to_hub_if_best_kwargs):
                self.highest_reward = mean
        self.compare_step += 1

    def _push_from_all_processes(self, keywords: Mapping[str, Any]) -> bool:
        """Push while the other processes wait, and tell every process whether the push succeeded."""

        def push() -> bool:
            try:
                self.push_to_hub(**keywords)
            except OSError as error:  # a failure of the Hub must not end a run
                warn_of_failed_push(error)
                return False
            return True

        if any(map(is_sharded, self.model.parameters())):  # every process contributes its shards
            return self._ranks.gather(push())[0]
        return self._ranks.gather(self._ranks.run_on_first(push))[0]

    @contextmanager
    def _scoring(self, model: Any) -> Iterator[None]:
        """Run a model without dropout and with fp32 logits, also under a subclass's `batched_forward_pass`."""
        with ppo_mode(model), ExitStack() as stack:
            # `fp32_logits` reads the autocast dtype, but backward must run outside it.
            with self.accelerator.autocast():
                stack.enter_context(fp32_logits(language_model_in(_unwrapped(model), self._policy)))
            yield

    def _optimize(
        self, queries: Sequence[Tensor], responses: Sequence[Tensor], inputs: Mapping[str, Any], old: Sequence[Tensor]
    ) -> list[dict[str, Tensor]]:
        """Train for `ppo_epochs`, and return the statistics of each minibatch."""
        config, stats = self.config, []
        for _ in range(config.ppo_epochs):
            # Shuffle with NumPy's global generator, so that the same seed gives the same minibatches as in TRL.
            for rows in torch.from_numpy(np.random.permutation(len(queries))).split(config.mini_batch_size):
                episodes = [queries[row] for row in rows], [responses[row] for row in rows]
                old_logprobs, values, *targets = (tensor[rows] for tensor in old)
                with self.accelerator.accumulate(self.model), self._scoring(self.model):
                    minibatch = {name: tensor[rows] for name, tensor in inputs.items()}
                    new = self.batched_forward_pass(self.model, *episodes, minibatch, return_logits=True)[:3]
                    stats.append(self.train_minibatch(old_logprobs, values, *new, *targets))
                    del new  # free the logits before the next pass
            if config.early_stopping and self._early_stop(stats[-1]["policy/policykl"]):
                break
        return stats

    def _early_stop(self, policykl: Tensor) -> bool:
        return bool(self._ranks.sum(policykl) / self._ranks.size > EARLY_STOP_MARGIN * self.config.target_kl)

    def gather_stats(self, stats: dict[str, Any]) -> dict[str, Any]:
        """Average the scalar `stats` over all processes. Arrays keep this process's values."""
        numbers = {name: float(value) for name, value in stats.items() if not getattr(value, "ndim", 0)}
        means = self._ranks.sum(torch.tensor(list(numbers.values()), dtype=torch.float64)) / self._ranks.size
        return stats | dict(zip(numbers, means.tolist(), strict=True))

    def _pad_episodes(self, rows: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
        side = "right" if self.is_encoder_decoder else self.tokenizer.padding_side
        return sequences.pad([row["input_ids"] for row in rows], self.tokenizer, self._policy, side)

    def prepare_model_inputs(self, queries: Sequence[Tensor], responses: Sequence[Tensor]) -> BatchEncoding:
        """Pad `queries` and their `responses` into the keywords of one pass, on `current_device`."""

        def collate(rows: Sequence[Tensor]) -> dict[str, Tensor]:
            batch = self.data_collator([{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in rows])
            return {name: tensor.to(self.current_device) for name, tensor in batch.items() if name != "labels"}

        if self.is_encoder_decoder:
            decoder = collate(responses)
            inputs = collate(queries) | {f"decoder_{name}": decoder[name] for name in ("input_ids", "attention_mask")}
        else:
            inputs = collate([torch.cat(pair) for pair in zip(queries, responses, strict=True)])
            inputs = sequences.positions(inputs["attention_mask"], self._policy) | inputs
        return BatchEncoding(inputs)

    def batched_forward_pass(
        self,
        model: Any,
        queries: Sequence[Tensor],
        responses: Sequence[Tensor],
        model_inputs: Mapping[str, Tensor],
        return_logits: bool = False,
        response_masks: Sequence[Tensor] | None = None,
    ) -> tuple[Tensor, Any, Tensor, Tensor]:
        """Run a model on episodes, `mini_batch_size` at a time.

        Args:
            model: The policy with its value head, or the reference.
            queries, responses: The token ids of each prompt, and of its response.
            model_inputs: The padded batch from `prepare_model_inputs`.
            return_logits: Whether to keep the logits.
            response_masks: For each response, 0 at the scored tokens to leave out.

        Returns:
            Log-probabilities, logits or None, values, and a mask that is 1 at the responses. The first two axes are
            `[episodes, width − 1]`, and position `t` holds the prediction for the token at `t + 1`.
        """
        prefix, size = "decoder_" if self.is_encoder_decoder else "", self.config.mini_batch_size
        logprobs, kept_logits, values = [], [], []
        for first in range(0, len(queries), size):
            inputs = {name: tensor[first : first + size] for name, tensor in model_inputs.items()}
            with ppo_mode(model) if model.training else nullcontext():
                logits, predicted = logits_and_values(model, inputs)
            ids, logits = inputs[f"{prefix}input_ids"], logits[:, :-1].to(self.current_device)
            logprobs.append(logprobs_from_logits(logits, ids[:, 1:]))
            values.append(predicted[:, :-1].to(self.current_device))
            kept_logits += [logits] if return_logits else []
        skipped = [sequences.UNSCORED if self.is_encoder_decoder else len(query) for query in queries]
        mask = sequences.response_mask(model_inputs[f"{prefix}attention_mask"], skipped, response_masks)
        all_logits = torch.cat(kept_logits) if len(kept_logits) > 1 else logits if return_logits else None
        return torch.cat(logprobs), all_logits, torch.cat(values), mask

    def train_minibatch(
        self,
        old_logprobs: Tensor,
        values: Tensor,
        logprobs: Tensor,
        logits: Tensor,
        vpreds: Tensor,
        mask: Tensor,
        advantages: Tensor,
        returns: Tensor,
    ) -> dict[str, Tensor]:
        """Backpropagate `loss`, step the optimizer once gradients have accumulated, and return the statistics."""
        *losses, stats = self.loss(old_logprobs, values, logits, vpreds, logprobs, mask, advantages, returns)
        self.accelerator.backward(sum(losses))
        if self.accelerator.sync_gradients and self.config.max_grad_norm is not None:
            self.accelerator.clip_grad_norm_(self.model.parameters(), self.config.max_grad_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return stats

    def log_stats(
        self, stats: Mapping, batch: Mapping, rewards: Sequence, columns_to_log: Iterable[str] = ("query", "response")
    ) -> None:
        """Send a step's statistics to the tracker of `log_with`. All processes must call it.

        Args:
            stats: What `step` returned, and any numbers of your own.
            batch: The episodes, by column.
            rewards: One number for each episode.
            columns_to_log: The columns of `batch` that W&B shows in a table.
        """
        self.current_step += 1
        scores = sequences.checked_scores(rewards)
        trackers.log(self.accelerator, stats, batch, scores, columns_to_log, self.current_step)

    def _export_parts(self) -> tuple[Any, Any, CardFacts]:
        # String settings are left out, since they may be local paths.
        numbers = {name: value for name, value in vars(self.config).items() if isinstance(value, int | float)}
        facts = CardFacts(hyperparameters=numbers | {"kl_penalty": self.config.kl_penalty}, git=self._git)
        return _unwrapped(self.model), self.tokenizer, facts.with_prompt(self.config.model_card_prompt)

    def create_model_card(self, path: str | os.PathLike, model_name: str | None = None) -> None:
        """Write the policy's card to the folder `path`, with `model_name` as its title."""
        if exporter := self._exporter(False, "50GB"):
            facts = self._export_parts()[2]
            facts.update({"model_name": model_name})
            Path(path).mkdir(parents=True, exist_ok=True)
            exporter.write_cards(Path(path), facts)

    _save_pretrained = save_model = Publishable.save_pretrained  # scripts call it by these names too


def _unwrapped(model: Any) -> Any:
    return getattr(model, "module", model)


def _over_minibatches(minibatches: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
    """Average the scalar statistics over the minibatches, and concatenate the others into flat tensors."""
    merged = {}
    for name in minibatches[0]:
        parts = [torch.as_tensor(stats[name]).detach().float() for stats in minibatches]
        joined = torch.cat([part.flatten() for part in parts])
        merged[name] = joined.mean() if parts[0].shape in ((), (1,)) else joined
    return merged


@contextmanager
def _timed(timing: dict[str, float], phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    timing[f"time/ppo/{phase}"] = time.perf_counter() - start
