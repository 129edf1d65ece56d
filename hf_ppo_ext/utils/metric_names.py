"""The names of the trainer's own metrics, which a user's metric must not replace."""

import re
from collections.abc import Container


class _OwnMetrics:
    """Supports `name in ...` for every key that the trainer logs. Evaluation keys also match without `eval_`."""

    PATTERN = re.compile(
        r"loss|aux_loss|lr|learning_rate|grad_norm|episode|epoch|step|eps|optimizer_steps|frac_reward_zero_std"
        r"|num_input_tokens_seen|train_(runtime|tokens_per_second)|eval_.+|rewards/.+/(mean|std)|gym/.+"
        r"|objective/(scores?|kl|kl_coef|non_score_reward|rlhf_reward|entropy|response_length|stop_rate)"
        r"|objective/(scores_std|response_length_(min|max))"
        r"|loss/(policy|value|kl)_avg|policy/(approxkl|clipfrac|entropy)_avg"
        r"|val/(clipfrac_avg|ratio|ratio_var|ratio_deviation|ratio_outside_clip|explained_variance|num_eos_tokens)"
        r"|time/(sample|score|wait|appraise|optimise|tokens_per_second)|tools/(call|failure)_frequency"
        r"|turns|prompts/truncated|sampling/logprob_gap_(mean|max)"
        r"|score|kl|rlhf_reward|response_length|stop_rate|pass@\d+|runtime|(samples|steps)_per_second"
        r"|(val/|value_)(error|constant_error|skill|mean_value|mean_return)"
        r"|value_explained_variance|value_correlation_(start|middle|end)"
    )

    def __contains__(self, name: object) -> bool:
        return self.PATTERN.fullmatch(str(name)) is not None


OWN_METRICS = _OwnMetrics()


def users_name(name: str, taken: Container[str] = OWN_METRICS) -> str:
    """Return the name of a user's metric or column, with `custom/` before it if the trainer has that name."""
    return f"custom/{name}" if name in taken else name
