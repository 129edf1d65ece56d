"""Sampling with vLLM, in this process or on a server, through trl's `VLLMGeneration`."""

import itertools
import math
import tempfile
from collections.abc import Sequence
from typing import Any

from peft import PeftModel
from transformers import AutoConfig, PreTrainedTokenizerBase

from ..backends.replicated import Backend
from ..config import PPOConfig
from ..modeling.copies import merged_copy
from ..modeling.loading import source_name
from ..modeling.parts import Model, base_of
from ..types import TokenSequence
from ..utils.overrides import overriding
from ..utils.seeds import Seed, global_random_state_kept, global_random_state_seeded
from .engine import Completion, SamplingParams, cut_at_stops

MAX_SEQUENCES = 256  # how many sequences one vLLM instance decodes at a time


class VLLMEngine:
    """A `RolloutEngine` that holds a copy of the policy, and syncs it before the first rollout after each change."""

    is_exact = False
    cached_rows: int | None = None

    def __init__(self, policy: Model, tokenizer: PreTrainedTokenizerBase, backend: Backend, args: PPOConfig) -> None:
        from trl.generation import vllm_generation  # imported late, since importing vLLM takes seconds

        has_named_adapter = isinstance(policy, PeftModel) and policy.active_adapter != "default"
        if has_named_adapter and policy.active_peft_config.modules_to_save:
            raise ValueError(
                "trl syncs modules_to_save only for an adapter called 'default'. Rename it, or drop use_vllm."
            )
        self.backend, self.group_size, self.is_stale = backend, args.vllm_tensor_parallel_size, True
        self._folder = tempfile.TemporaryDirectory(prefix="hf-ppo-vllm-")
        names = ["mode", "server_base_url", "server_host", "server_port", "server_timeout", "group_port", "model_impl"]
        names += ["tensor_parallel_size", "gpu_memory_utilization", "max_model_length", "enable_sleep_mode"]
        settings = {name: getattr(args, f"vllm_{name}") for name in names}
        settings["max_num_seqs"] = (args.local_rollout_sampling_batch_size or MAX_SEQUENCES) * self.group_size
        settings["trust_remote_code"] = not type(base_of(policy)).__module__.startswith("transformers.")
        with global_random_state_kept(args.device), overriding() as override:
            if args.vllm_mode == "colocate":
                # trl passes vLLM no revision, tokenizer or dtype, and vLLM's default dtype has 16 bits.
                llm, source = vllm_generation.LLM, self._source(policy, tokenizer)
                override(vllm_generation, "LLM", lambda **keywords: llm(**keywords | source))
            self.generation = vllm_generation.VLLMGeneration(policy, backend.accelerator, tokenizer, **settings)

    def _source(self, policy: Model, tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
        """Return the keywords that tell vLLM what to load.

        If the policy has no source folder or repo with its model type and vocabulary size, a temporary copy is saved.
        """
        name, config, folder = source_name(policy), base_of(policy).config, self._folder.name
        revision = getattr(config, "_commit_hash", None)
        tokenizer.save_pretrained(folder)
        config.save_pretrained(folder)  # vLLM looks for one beside the tokenizer
        trust = bool(getattr(config, "auto_map", None))
        saved: Any = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trust) if name else None
        is_same_family = saved is not None and saved.model_type == config.model_type
        if not is_same_family or saved.get_text_config().vocab_size != config.get_text_config().vocab_size:
            merged_copy(policy).save_pretrained(folder)
            name, revision = folder, None
        dtype = str(self.backend.compute_dtype(policy)).removeprefix("torch.")
        return {"model": name, "revision": revision, "tokenizer": folder, "dtype": dtype}

    def generate(
        self, inputs: Sequence[TokenSequence], params: SamplingParams, seeds: Sequence[Seed]
    ) -> list[Completion]:
        generation, ranks = self.generation, self.backend.ranks
        generation.temperature, generation.max_completion_length = params.temperature, params.max_tokens
        generation.top_k, generation.top_p, generation.min_p = params.filters
        generation.generation_kwargs = {"stop_token_ids": sorted(params.stop_ids), "ignore_eos": True}
        if params.stop_strings:
            generation.generation_kwargs["stop"] = list(params.stop_strings.strings)
        # The processes that share one tensor-parallel copy must draw the same numbers.
        first = ranks.index - ranks.index % self.group_size
        group = ranks.gather(list(seeds[:1]))[first : first + self.group_size]
        with global_random_state_seeded(self.backend.accelerator.device, min(itertools.chain(*group), default=(0,))):
            if self.is_stale:
                generation.sync_weights()
                self.is_stale = False
            _, responses, logprobs, *_ = generation.generate([each.tokens for each in inputs], None, 1)
        numbers = ([math.nan if entry[0] is None else entry[0] for entry in row] for row in logprobs)
        return cut_at_stops(zip(responses, numbers, strict=True), params)

    def weights_changed(self) -> None:
        self.is_stale = True
