"""Sampling with vLLM, in this process or on a server. trl's `VLLMGeneration` starts it and sends it the weights."""

import copy
import itertools
import math
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import trl
from packaging.version import Version
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase
from transformers.dynamic_module_utils import custom_object_save

from ..backends.replicated import Backend
from ..config import PPOConfig
from ..config.checks import VLLM_SETTINGS
from ..data.images import unexpanded
from ..modeling.loading import source_name, source_revision
from ..modeling.parts import Model, base_of
from ..types import TokenSequence
from ..utils.overrides import overriding
from ..utils.seeds import Seed, global_random_state_kept, global_random_state_seeded
from .engine import Completion, SamplingParams, cut_at_stops

LOWEST_BIAS = -100  # the lowest that vLLM accepts for a logit
MAX_SEQUENCES = 256  # how many sequences one vLLM instance decodes at a time
MAX_PROMPTS, MAX_STOP_STRINGS = 1024, 4  # the most that a server accepts in one request
MIN_TRL = "1.20"  # earlier versions give a process other prompts' completions, and merge LoRA into the frozen base
# For each model type, the parts of a weight's name that differ between transformers and vLLM
VLLM_NAMES = {
    "mixtral": {
        ".mlp.": ".block_sparse_moe.",
        ".experts.gate_up_proj": ".experts.w13",
        ".experts.down_proj": ".experts.w2",
    }
}
# After the first sync, vLLM samples a few short continuations of this text, and the policy scores them.
PROBE_TEXT, PROBE_SAMPLES, PROBE_PARAMS = "Once upon a", 16, SamplingParams(max_tokens=8, temperature=1.0)
MAX_PROBE_GAP = 0.25  # the mean gap between their log-probabilities, well above what 16-bit rounding causes


class VLLMEngine(ABC):
    """The base of both modes. vLLM holds a copy of the policy, which is synced before sampling if it has changed.

    Attributes:
        generation: trl's `VLLMGeneration`.
        remedy: What a user can do if vLLM disagrees with the policy.
    """

    is_exact = False
    cached_rows: int | None = None
    generation: Any
    remedy: str

    def __init__(self, policy: Model, tokenizer: PreTrainedTokenizerBase, backend: Backend) -> None:
        if Version(trl.__version__) < Version(MIN_TRL):
            raise ImportError(f"use_vllm needs trl {MIN_TRL} or later, and {trl.__version__} is installed. Upgrade it.")
        has_named_adapter = isinstance(policy, PeftModel) and policy.active_adapter != "default"
        if has_named_adapter and policy.active_peft_config.modules_to_save:
            raise ValueError(
                "trl syncs modules_to_save only for an adapter called 'default'. Rename it, or drop use_vllm."
            )
        self.policy, self.tokenizer, self.backend = policy, tokenizer, backend
        self.is_stale, self.is_checked = True, False

    def generate(
        self, inputs: Sequence[TokenSequence], params: SamplingParams, seeds: Sequence[Seed]
    ) -> list[Completion]:
        self.sync()
        return self._sample(inputs, params, seeds)

    def sync(self) -> None:
        """Send the weights if they have changed, and return once vLLM has them all. Every process calls this."""
        if not self.is_stale:
            return
        self.generation.sync_weights()
        # Only the first process sends weights to a server. Without this barrier, the others would already sample.
        self.backend.ranks.gather(None)
        if not self.is_checked:
            self._check_agreement()
        self.is_stale, self.is_checked = False, True

    def weights_changed(self) -> None:
        self.is_stale = True

    @abstractmethod
    def _sample(
        self, inputs: Sequence[TokenSequence], params: SamplingParams, seeds: Sequence[Seed]
    ) -> list[Completion]:
        """Sample from the weights that vLLM holds now."""

    def _check_agreement(self, start: TokenSequence | None = None, params: SamplingParams = PROBE_PARAMS) -> None:
        """Raise unless vLLM gives the policy's log-probabilities. vLLM skips some unknown weights without an error."""
        start = start or TokenSequence.after(self.tokenizer.encode(PROBE_TEXT)[:4] or [0])
        prompt = TokenSequence.after(start.tokens, images=start.images)
        samples = self._sample([prompt] * PROBE_SAMPLES, params, [(row,) for row in range(PROBE_SAMPLES)])
        sequences = [prompt.with_response(tokens).at_columns(range(len(tokens))) for tokens, *_ in samples]
        expected = torch.cat(self.backend.logprobs(self.policy, sequences, temperature=1.0))
        gap = (torch.cat([each.logprobs for each in samples]) - expected).abs().mean().item()
        with self.backend.ranks.together():
            if not gap <= MAX_PROBE_GAP:
                raise RuntimeError(
                    f"vLLM disagrees with the policy after the weights were sent: their log-probabilities differ by "
                    f"{gap:.2f} on average. vLLM has skipped some weights, or runs another config. {self.remedy}"
                )

    def _start(self, args: PPOConfig, **more: Any) -> None:
        from trl.generation.vllm_generation import VLLMGeneration  # imported late, since importing vLLM takes seconds

        settings = {name: getattr(args, f"vllm_{name}") for name in ("mode", *VLLM_SETTINGS[args.vllm_mode])}
        with global_random_state_kept(args.device):
            self.generation = VLLMGeneration(self.policy, self.backend.accelerator, self.tokenizer, **settings, **more)

    def _send_weights_as(self, dtype: torch.dtype, model_impl: str) -> None:
        """Make trl send the weights in `dtype`, under the names that vLLM's implementation of the model uses."""
        model = base_of(self.policy)
        renames = {} if model_impl == "transformers" else VLLM_NAMES.get(model.config.model_type, {})
        self.generation._iter_named_params = partial(
            _tensors_to_send, self.generation._iter_named_params, _stored_buffers(model), dtype, renames
        )


class ColocatedVLLMEngine(VLLMEngine):
    """A `RolloutEngine` with vLLM in this process."""

    remedy = "Try vllm_model_impl='transformers', or drop use_vllm."

    def __init__(
        self, policy: Model, tokenizer: PreTrainedTokenizerBase, backend: Backend, args: PPOConfig, processor: Any
    ) -> None:
        super().__init__(policy, tokenizer, backend)
        from trl.generation import vllm_generation

        self.processor, self._has_checked_images = processor, False
        self.group_size = args.vllm_tensor_parallel_size
        self._folder = tempfile.TemporaryDirectory(prefix="hf-ppo-vllm-")
        sequences = (args.local_rollout_sampling_batch_size or MAX_SEQUENCES) * self.group_size
        has_custom_code = not type(base_of(policy)).__module__.startswith("transformers.")
        with global_random_state_kept(args.device), overriding() as override:
            # trl has no way to pass these keywords on to vLLM, so we replace the class that it calls.
            llm, ours = getattr(vllm_generation, "LLM", None), self._model_keywords()
            if llm is not None:  # otherwise trl raises an error that says vLLM is missing
                override(vllm_generation, "LLM", lambda **keywords: llm(**keywords | ours))
            self._start(args, max_num_seqs=sequences, trust_remote_code=has_custom_code)
        self._send_weights_as(backend.compute_dtype(policy), args.vllm_model_impl)

    def _model_keywords(self) -> dict[str, Any]:
        """Save the policy's config, code and tokenizer, and return the keywords that make vLLM build that model.

        vLLM starts with random weights, and gets all real ones from the policy. So it cannot keep those of another
        revision, and a weight that the sync misses makes `_check_agreement` fail.
        """
        model, folder = base_of(self.policy), self._folder.name
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__]
        vars(config).pop("quantization_config", None)  # trl sends the weights dequantized
        if model.is_remote_code():
            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        dtype = str(self.backend.compute_dtype(self.policy)).removeprefix("torch.")
        keywords: dict[str, Any] = {"model": folder, "tokenizer": folder, "dtype": dtype, "load_format": "dummy"}
        if self.processor is not None:
            self.processor.save_pretrained(folder)
        elif config.get_text_config() is not config and source_name(model):
            # vLLM also loads a multimodal model's processor, which only the model's repo or folder has.
            keywords |= {"model": source_name(model), "revision": source_revision(model), "hf_config_path": folder}
        return keywords

    def generate(
        self, inputs: Sequence[TokenSequence], params: SamplingParams, seeds: Sequence[Seed]
    ) -> list[Completion]:
        """Sample. vLLM runs a vision tower of its own, so its first image is checked against the policy too."""
        self.sync()
        with_image = next((each for each in inputs if each.images), None)
        may_be_first = self.processor is not None and not self._has_checked_images
        if may_be_first and self.backend.ranks.max(with_image is not None):
            length = min(params.max_tokens, PROBE_PARAMS.max_tokens)
            self._check_agreement(with_image, replace(PROBE_PARAMS, max_tokens=length))
            self._has_checked_images = True
        return self._sample(inputs, params, seeds)

    def _sample(
        self, inputs: Sequence[TokenSequence], params: SamplingParams, seeds: Sequence[Seed]
    ) -> list[Completion]:
        generation, ranks = self.generation, self.backend.ranks
        generation.temperature, generation.max_completion_length = params.temperature, params.max_tokens
        generation.top_k, generation.top_p, generation.min_p = params.filters
        generation.generation_kwargs = _stops(params)
        if self.processor is not None:
            generation.generation_kwargs["logit_bias"] = {base_of(self.policy).config.image_token_id: LOWEST_BIAS}
        prompts = [unexpanded(each, self.processor) if each.images else each.tokens for each in inputs]
        pictures = [[image.picture for image in each.images] or None for each in inputs]
        # The processes that share one tensor-parallel copy must draw the same numbers, so they agree on a seed.
        first = ranks.index - ranks.index % self.group_size
        group_seeds = ranks.gather(list(seeds[:1]))[first : first + self.group_size]
        seed = min(itertools.chain(*group_seeds), default=(0,))
        with global_random_state_seeded(self.backend.accelerator.device, seed):
            read, responses, logprobs, *_ = generation.generate(prompts, pictures if any(pictures) else None, 1)
        if any(each.images and list(ids) != each.tokens for each, ids in zip(inputs, read, strict=True)):
            raise RuntimeError("vLLM writes other tokens for an image than the processor does. Drop use_vllm.")
        return _completions(responses, logprobs, params)


class VLLMServerEngine(VLLMEngine):
    """A `RolloutEngine` on `vllm serve`. Each process sends its own prompts, so only `sync` involves the others."""

    remedy = "Serve the policy's own config, with any changes in `--hf-overrides`, or try `--model-impl transformers`."

    def __init__(self, policy: Model, tokenizer: PreTrainedTokenizerBase, backend: Backend, args: PPOConfig) -> None:
        super().__init__(policy, tokenizer, backend)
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
        self.prompts_per_request = min(MAX_PROMPTS, args.local_rollout_sampling_batch_size or MAX_PROMPTS)
        self._start(args)
        self._send_weights_as(getattr(torch, served["dtype"].removeprefix("torch.")), served["model_impl"])

    def _sample(
        self, inputs: Sequence[TokenSequence], params: SamplingParams, seeds: Sequence[Seed]
    ) -> list[Completion]:
        settings = {"temperature": params.temperature, "max_tokens": params.max_tokens, **params.filters._asdict()}
        completions = []
        for start in range(0, len(inputs), self.prompts_per_request):
            prompts = [each.tokens for each in inputs[start : start + self.prompts_per_request]]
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


def _stored_buffers(model: Model) -> dict[str, tuple[nn.Module, str]]:
    """Find the buffers that a checkpoint holds, such as a router's bias, and return where each one lives."""
    stored = model.state_dict(keep_vars=True)
    return {
        f"{path}.{attribute}".replace(".base_layer", ""): (module, attribute)
        for path, module in model.named_modules()
        for attribute, _ in module.named_buffers(recurse=False)
        if f"{path}.{attribute}" in stored
    }


def _tensors_to_send(
    weights: Callable[[], Iterator[tuple[str, Tensor]]],
    buffers: dict[str, tuple[nn.Module, str]],
    dtype: torch.dtype,
    renames: dict[str, str],
) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights that trl lists, and the buffers that it leaves out, under vLLM's names.

    The weights are cast to vLLM's dtype, since vLLM would log a warning for each weight in another dtype.
    """
    cast = ((name, weight.to(dtype) if weight.is_floating_point() else weight) for name, weight in weights())
    for name, tensor in itertools.chain(cast, ((name, getattr(*place)) for name, place in buffers.items())):
        for ours, theirs in renames.items():
            name = name.replace(ours, theirs)
        yield name, tensor
