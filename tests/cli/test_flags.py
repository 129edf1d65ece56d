"""The command's messages name flags."""

import pytest

from hf_ppo_ext.cli.flags import with_flags
from hf_ppo_ext.cli.main import main


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Raise response_length, or set stop_token='none'.", "Raise --response_length, or set --stop_token none."),
        ("Set use_vllm=True. Or kl_coef=0.05.", "Set --use_vllm. Or --kl_coef 0.05."),
        ("Pass value_peft_config, or lower `temperature`.", "Pass --value_use_peft, or lower --temperature."),
        ("temperature must be above 0", "--temperature must be above 0"),
        ("The policy's seed and the critic's max_steps", "The policy's seed and the critic's --max_steps"),
        *((text, text) for text in ("the prompt 'set max_steps=3'", "out/max_steps and max_steps.csv", "--max_steps")),
    ],
)
def test_settings_become_flags_and_nothing_else_changes(message, expected):
    assert with_flags(message) == expected


def test_an_error_of_the_library_reaches_the_command_with_flags():
    with pytest.raises(SystemExit, match=r"--kl_horizon only acts on an adaptive coefficient\. Set --kl_target too"):
        main(["train", "--use_cpu", "--kl_horizon", "5"])
