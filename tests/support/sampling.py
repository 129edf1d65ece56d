from hf_ppo_ext.forward.runner import Runner
from hf_ppo_ext.sampling.builtin import BuiltinEngine
from hf_ppo_ext.sampling.engine import SamplingParams
from hf_ppo_ext.types import TokenSequence


def sample(model, prompts, length, temperature, stop_ids, batch_size=64):
    params = SamplingParams(length, temperature, frozenset(stop_ids))
    inputs = [TokenSequence.after(ids) for ids in prompts]
    return BuiltinEngine(model, Runner(batch_size)).generate(inputs, params, [(row,) for row in range(len(prompts))])
