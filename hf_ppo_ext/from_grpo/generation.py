"""GRPO's `generation_kwargs`, which are keywords of transformers' `generate` or of vLLM, as our settings."""

from typing import Any

# Each keyword that one of our settings can follow, and that setting
SETTINGS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "stop_strings")},
    "stop": "stop_strings",
    "max_new_tokens": "max_completion_length",
    "max_tokens": "max_completion_length",
    "eos_token_id": "stop_token_id",
}
# Keywords with the one value that asks for plain sampling
PLAIN = {
    **dict.fromkeys(("do_sample", "num_beams", "num_return_sequences", "n", "repetition_penalty", "typical_p"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "min_tokens", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), 0),
}
# Keywords that change how samples are computed or padded, and never which tokens they have
WITHOUT_EFFECT = ("pad_token_id", "bos_token_id", "use_cache", "cache_implementation", "include_stop_str_in_output")


def read_generation_kwargs(keywords: Any) -> tuple[dict[str, Any], list[str]]:
    """Return the settings that `keywords` ask for, and a refusal for each keyword that no setting can follow."""
    settings, refusals = {}, []
    for name, value in keywords.items() if isinstance(keywords, dict) else ():
        if name == "top_k" and value in (None, -1):  # transformers' and vLLM's ways to turn it off
            settings[name] = 0
        elif value is None or name in WITHOUT_EFFECT or value == PLAIN.get(name):
            continue
        elif name in SETTINGS:
            settings[SETTINGS[name]] = value
        else:
            refusals.append(f"Remove {name}={value!r} from generation_kwargs, which can set {', '.join(SETTINGS)}.")
    return settings, refusals
