"""What a user's functions do to their arguments or to the process does not reach the run."""

import asyncio
import copy
import sys

import pytest

from tests.support import tiny


def exits(prompts):
    sys.exit(0)


async def exits_in_a_task(prompts):
    async def run_generated_code():
        sys.exit(0)

    await asyncio.gather(run_generated_code())


@pytest.mark.parametrize(
    ("parts", "name"),
    [
        ({"reward_funcs": exits}, "exits"),
        ({"reward_funcs": exits_in_a_task}, "exits_in_a_task"),
        ({"rollout_func": lambda prompts, trainer: exits(prompts)}, "rollout_func"),
    ],
)
def test_exit_is_an_error_with_a_name(parts, name, tmp_path):
    with pytest.raises(RuntimeError, match=rf"{name} raised SystemExit\(0\)"):
        tiny.trained(tmp_path, **parts)


def test_edits_in_place_reach_neither_the_next_function_nor_the_dataset(tmp_path):
    rows, seen = [{"prompt": [{"role": "user", "content": "w7"}], "answer": {"steps": [1]}}], {}
    original = copy.deepcopy(rows)

    def rollout(prompts, trainer):
        prompts[0].append({"role": "assistant", "content": "w9"})
        return {"prompt_ids": [[7]], "completion_ids": [[8, 9]], "logprobs": None}

    def collator(batch):
        batch[0].pop("answer")
        return {"input_ids": [[7]]}

    def vandal(prompts, completions, completion_ids, answer):
        for edited in (prompts[0][0], completions[0][0], completion_ids[0], answer[0]["steps"]):
            edited.clear()
        return [0.0]

    def witness(prompts, completions, completion_ids, answer):
        seen.update(prompt=prompts[0], answer=answer[0], response=(completions[0][0]["content"], completion_ids[0]))
        return [0.0]

    parts = {"reward_funcs": [vandal, witness], "rollout_func": rollout, "data_collator": collator}
    tiny.trained(tmp_path, train_dataset=rows, per_device_train_batch_size=1, **parts)
    assert rows == original and seen == {**original[0], "response": ("w8 w9", [8, 9])}
