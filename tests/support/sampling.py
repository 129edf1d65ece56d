from hf_ppo_ext.forward.runner import Runner
from hf_ppo_ext.rollout.builtin import BuiltinEngine
from hf_ppo_ext.rollout.engine import SamplingParams


def sample(model, prompts, length, temperature, stop_ids, batch_size=64):
    params = SamplingParams(length, temperature, frozenset(stop_ids))
    return BuiltinEngine(model, Runner(batch_size)).generate(prompts, params, [(row,) for row in range(len(prompts))])
