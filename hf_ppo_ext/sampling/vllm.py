"""Sampling with vLLM, in this process or on a server. trl's `VLLMGeneration` starts it and sends it the weights."""

import copy
import itertools
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import trl
from packaging.version import Version
from peft import PeftModel
from torch import Tensor
from transformers import AutoConfig, PreTrainedTokenizerBase

from ..backends.replicated import Backend
from ..config import PPOConfig
from ..config.checks import VLLM_SETTINGS
from ..modeling.copies import merged_copy
from ..modeling.loading import source_name
from ..modeling.parts import Model, base_of
from ..types import TokenSequence
from ..utils.overrides import overriding
from ..utils.seeds import Seed, global_random_state_kept, global_random_state_seeded
from .engine import Completion, SamplingParams, cut_at_stops

MAX_SEQUENCES = 256  # how many sequences one vLLM instance decodes at a time
MAX_PROMPTS, MAX_STOP_STRINGS = 1024, 4  # that a server accepts in one request
MIN_TRL = "1.20"  # earlier ones give a process other prompts' completions, and merge LoRA into the frozen base
RENAMED = {"mixtral": (".mlp.", ".block_sparse_moe.")}  # from transformers' name to vLLM's


class VLLMEngine:
    """The base of both modes: a copy of the policy, which is synced before the first rollout after each change."""

    is_exact = False
    cached_rows: int | None = None
    generation: Any

    def __init__(self, policy: Model, backend: Backend) -> None:
        if Version(trl.__version__) < Version(MIN_TRL):
            raise ImportError(f"use_vllm needs trl {MIN_TRL} or later, and {trl.__version__} is installed. Upgrade it.")
        has_named_adapter = isinstance(policy, PeftModel) and policy.active_adapter != "default"
        if has_named_adapter and policy.active_peft_config.modules_to_save:
            raise ValueError(
                "trl syncs modules_to_save only for an adapter called 'default'. Rename it, or drop use_vllm."
            )
        self.policy, self.backend, self.is_stale = policy, backend, True

    def sync(self) -> None:
        """Send the weights, if they have changed. Every process calls this."""
        if self.is_stale:
            self.generation.sync_weights()
            self.is_stale = False

    def weights_changed(self) -> None:
        self.is_stale = True

    def _start(self, tokenizer: PreTrainedTokenizerBase, args: PPOConfig, **more: Any) -> None:
        from trl.generation.vllm_generation import VLLMGeneration  # imported late, since importing vLLM takes seconds

        settings = {name: getattr(args, f"vllm_{name}") for name in ("mode", *VLLM_SETTINGS[args.vllm_mode])}
        with global_random_state_kept(args.device):
            self.generation = VLLMGeneration(self.policy, self.backend.accelerator, tokenizer, **settings, **more)

    def _send_weights_as(self, dtype: torch.dtype, model_impl: str) -> None:
        renamed = RENAMED.get(base_of(self.policy).config.model_type) if model_impl != "transformers" else None
        self.generation._iter_named_params = partial(_converted, self.generation._iter_named_params, dtype, renamed)


class ColocatedVLLMEngine(VLLMEngine):
    """A `RolloutEngine` with vLLM in this process."""

    def __init__(self, policy: Model, tokenizer: PreTrainedTokenizerBase, backend: Backend, args: PPOConfig) -> None:
        super().__init__(policy, backend)
        from trl.generation import vllm_generation

        self.group_size = args.vllm_tensor_parallel_size
        self._folder = tempfile.TemporaryDirectory(prefix="hf-ppo-vllm-")
        sequences = (args.local_rollout_sampling_batch_size or MAX_SEQUENCES) * self.group_size
        trust = not type(base_of(policy)).__module__.startswith("transformers.")
        with global_random_state_kept(args.device), overriding() as override:
            # trl passes vLLM no revision, config, tokenizer or dtype, and vLLM's default dtype has 16 bits.
            llm, source = getattr(vllm_generation, "LLM", None), self._source(policy, tokenizer)
            if llm is not None:  # or trl says that vLLM is missing
                override(vllm_generation, "LLM", lambda **keywords: llm(**keywords | source))
            self._start(tokenizer, args, max_num_seqs=sequences, trust_remote_code=trust)
        self._send_weights_as(backend.compute_dtype(policy), args.vllm_model_impl)

    def _source(self, policy: Model, tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
        """Return the keywords that tell vLLM what to load.

        If the policy has no source folder or repo with its model type and vocabulary size, a temporary copy is saved.
        The config is always the policy's, in which a script may have changed RoPE or a window.
        """
        name, config, folder = source_name(policy), copy.deepcopy(base_of(policy).config), self._folder.name
        revision = getattr(config, "_commit_hash", None)
        tokenizer.save_pretrained(folder)
        trust = bool(getattr(config, "auto_map", None))
        saved: Any = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trust) if name else None
        is_same_family = saved is not None and saved.model_type == config.model_type
        if not is_same_family or saved.get_text_config().vocab_size != config.get_text_config().vocab_size:
            merged_copy(policy).save_pretrained(folder)
            name, revision = folder, None
        else:
            config.architectures = saved.architectures
            vars(config).pop("quantization_config", None)  # vLLM reads the checkpoint's weights as they are stored
            vars(config).update({key: value for key, value in vars(saved).items() if key == "quantization_config"})
            config.save_pretrained(folder)
        dtype = str(self.backend.compute_dtype(policy)).removeprefix("torch.")
        return {"model": name, "revision": revision, "tokenizer": folder, "hf_config_path": folder, "dtype": dtype}

    def generate(
        self, inputs: Sequence[TokenSequence], params: SamplingParams, seeds: Sequence[Seed]
    ) -> list[Completion]:
        generation, ranks = self.generation, self.backend.ranks
        generation.temperature, generation.max_completion_length = params.temperature, params.max_tokens
        generation.top_k, generation.top_p, generation.min_p = params.filters
        generation.generation_kwargs = _stops(params)
        # The processes that share one tensor-parallel copy must draw the same numbers.
        first = ranks.index - ranks.index % self.group_size
        group = ranks.gather(list(seeds[:1]))[first : first + self.group_size]
        with global_random_state_seeded(self.backend.accelerator.device, min(itertools.chain(*group), default=(0,))):
            self.sync()
            _, responses, logprobs, *_ = generation.generate([each.tokens for each in inputs], None, 1)
        return _completions(responses, logprobs, params)


class VLLMServerEngine(VLLMEngine):
    """A `RolloutEngine` on `vllm serve`. Each process sends its own prompts, so after `sync` it needs no other."""

    def __init__(self, policy: Model, tokenizer: PreTrainedTokenizerBase, backend: Backend, args: PPOConfig) -> None:
        super().__init__(policy, backend)
        from trl.generation.vllm_client import VLLMClient

        with backend.ranks.together():
            url = args.vllm_server_base_url or f"http://{args.vllm_server_host}:{args.vllm_server_port}"
            self.client = VLLMClient(base_url=url, connection_timeout=args.vllm_server_timeout)
            served = self.client.get_server_info()["model_config"]
            if served["logprobs_mode"] != "processed_logprobs":
                raise ValueError(
                    f"The vLLM server gives {served['logprobs_mode']}, which leave out the temperature, so importance "
                    "weights would be wrong. Start it with `--logprobs-mode processed_logprobs`."
                )
        self.chunk = min(MAX_PROMPTS, args.local_rollout_sampling_batch_size or MAX_PROMPTS)
        self._start(tokenizer, args)
        self._send_weights_as(getattr(torch, served["dtype"].removeprefix("torch.")), served["model_impl"])

    def generate(
        self, inputs: Sequence[TokenSequence], params: SamplingParams, seeds: Sequence[Seed]
    ) -> list[Completion]:
        self.sync()
        settings = {"temperature": params.temperature, "max_tokens": params.max_tokens, **params.filters._asdict()}
        completions = []
        for start in range(0, len(inputs), self.chunk):
            prompts = [each.tokens for each in inputs[start : start + self.chunk]]
            output = self.client.generate(prompts, **settings, generation_kwargs=_stops(params))
            completions += _completions(output["completion_ids"], output["logprobs"], params)
        return completions


def _stops(params: SamplingParams) -> dict[str, Any]:
    """Return where vLLM may stop. That only saves time, since the responses are cut at all stops afterwards."""
    strings = list(params.stop_strings.strings)[:MAX_STOP_STRINGS] if params.stop_strings else []
    return {"stop_token_ids": sorted(params.stop_ids), "ignore_eos": True, "stop": strings}


def _completions(responses: list[list[int]], logprobs: list[list[list]], params: SamplingParams) -> list[Completion]:
    numbers = ([math.nan if entry[0] is None else entry[0] for entry in row] for row in logprobs)
    return cut_at_stops(zip(responses, numbers, strict=True), params)


def _converted(
    weights: Callable[[], Iterator[tuple[str, Tensor]]], dtype: torch.dtype, renamed: tuple[str, str] | None
) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights under vLLM's names, and in its dtype, since it would warn of each other one."""
    for name, weight in weights():
        yield name.replace(*renamed) if renamed else name, weight.to(dtype) if weight.is_floating_point() else weight
