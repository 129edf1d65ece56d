import pytest
from transformers import PrinterCallback

from tests.support import tiny


@pytest.mark.parametrize("disable_tqdm", [True, False])
def test_an_update_prints_one_line_and_keeps_every_key(disable_tqdm, tmp_path, capsys):
    trainer = tiny.trained(tmp_path, disable_tqdm=disable_tqdm, reward_funcs=lambda prompts: [0.25] * 4)
    first, second, summary = capsys.readouterr().out.splitlines()
    assert first.startswith("update 1 | episodes 4 | score 0.25 | spread 0 | KL ") and second.startswith(
        "update 2 | episodes 8"
    )
    assert "train_runtime" in summary and len(trainer.state.log_history[0]) > 30


def test_removing_the_stock_printer_silences_it(tmp_path, capsys):
    trainer = tiny.trainer(tmp_path, max_steps=1)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    assert capsys.readouterr().out == ""
