"""Evaluation, which samples and scores responses to held-out prompts."""

from typing import Any

from torch.utils.data import DataLoader
from transformers.trainer_utils import EvalLoopOutput

from ..data.datasets import evaluation_loader
from ..reporting.episode_records import JudgedRollout
from ..reporting.metrics import EvalMetrics
from .update import WithUpdate


class WithEvaluation(WithUpdate):
    """Replaces the parts of Trainer's evaluation that expect labels."""

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        """Return this process's loader of `eval_dataset`: a set, the name of one, or by default the trainer's."""
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if dataset is None:
            raise ValueError("Evaluation needs an eval_dataset.")
        prompts = max(1, self.args.per_device_eval_batch_size // self.args.eval_group_size)
        return evaluation_loader(dataset, prompts, self._run.backend.ranks)

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        """Evaluate on `eval_dataset`. Default: an assigned `eval_dataloader`, or else the trainer's eval set."""
        self._prepare_models()
        with self._averaging.averaged():
            rows = self._trl.eval_rows(None) if eval_dataset is None else eval_dataset
            metrics = super().evaluate(rows, ignore_keys, metric_key_prefix)
        if eval_dataset is None:
            set_names = [*self.eval_dataset] if rows is None and isinstance(self.eval_dataset, dict) else []
            self._storage.facts.take_evaluation(metrics, set_names, not self.state.episode)
        return metrics

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Sample and score responses to every row of `dataloader`, for Trainer's `evaluate`. Returns their metrics."""
        args, run, rollouts = self.args, self._run, self._run.rollouts
        if not rollouts.scorer.sources:
            raise ValueError("evaluate() needs a reward_model or reward_funcs to score with.")
        self._prepare_models()
        self.callback_handler.eval_dataloader = dataloader
        evaluation, kept = self._new_eval_metrics(), run.reporter.episodes.begin_evaluation()
        for rollout, scores in rollouts.held_out(
            dataloader, "eval_dataset", self.state, args.eval_temperature, args.eval_group_size
        ):
            old = run.evaluator.evaluate(rollout, run.statistics.kl_coef)
            rewards = self.compute_rewards(rollout, run.statistics.scaled(scores), old)
            evaluation.add(rollout, scores, old, rewards)
            kept.add(JudgedRollout.held_out(rollout, scores, old, rewards, args.gamma))
            self.control = self.callback_handler.on_prediction_step(args, self.state, self.control)
        if not (count := evaluation.count()):
            raise ValueError("eval_dataset has no rows.")
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in evaluation.metrics().items()}
        run.reporter.episodes.add_evaluation(kept, metric_key_prefix, self.state.global_step, metrics)
        return EvalLoopOutput(predictions=None, label_ids=None, metrics=metrics, num_samples=count)

    def _new_eval_metrics(self) -> EvalMetrics:
        return EvalMetrics(self.args, self._run.backend.ranks)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """Raise, since PPO has no labels."""
        raise NotImplementedError("PPO has no labels to predict. Use generate() or evaluate().")
