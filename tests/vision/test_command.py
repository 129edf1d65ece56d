"""`hf-ppo` on tables and datasets with images."""

import json
import sys

import datasets
import pytest

from hf_ppo_ext import Critic, PolicyAndValueWrapper
from hf_ppo_ext.cli.main import main
from hf_ppo_ext.cli.prompt_files import read_prompt_file
from tests.support import tiny, vision
from tests.support.vision import picture

FLAGS = (
    "--model_name_or_path base --reward_funcs tests.support.tiny.high_tokens --use_cpu --response_length 6 --as_chat"
)
TRAIN = f"train {FLAGS} --output_dir out --max_steps 2 --per_device_train_batch_size 4"
TRAIN += " --learning_rate 0.01 --save_value_model"
TEXTS, SEEDS = ["w7", "w8", "w9 w10", "w7"], [[0], [], [1, 2], [3]]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    vision.store("smolvlm", "base")
    (tmp_path / "data/photos").mkdir(parents=True)
    for seed in range(4):
        picture(seed).save(f"data/photos/{seed}.png")
    (tmp_path / "data/table.csv").write_text(
        "Prompt;Images\nw7;photos/0.png\nw8;\nw9 w10;photos/1.png, photos/2.png\nw7;data/photos/3.png\n"
    )
    return tmp_path


@pytest.mark.parametrize(
    "source", ["data/table.csv", "data/set/train.parquet", "data/set", "data/set --dataset_streaming"]
)
@pytest.mark.slow
def test_the_command_equals_the_script(source, project):
    images = [[*map(picture, seeds)] for seeds in SEEDS]
    datasets.Dataset.from_dict({"prompt": TEXTS, "images": images}).to_parquet("data/set/train.parquet")
    main(f"{TRAIN} --dataset_name {source} --num_sample_generations 0 --train_sampling_strategy sequential".split())
    rows = [{"prompt": vision.chat(*own, text)} for text, own in zip(TEXTS, images, strict=True)]
    script = vision.trained(
        project / "script", train_dataset=rows, num_ppo_epochs=4, train_sampling_strategy="sequential"
    )
    assert tiny.distance(script.policy_model, PolicyAndValueWrapper.from_pretrained("out").policy) == 0


def test_fit_critic_and_value_take_images(project, capsys):
    main(f"fit-critic {FLAGS} --dataset_name data/table.csv --episodes 16 --output_dir critic".split())
    capsys.readouterr()
    main(["value", "critic", "w7", "--image", "data/photos/0.png", "--json"])
    expected, without = Critic.from_pretrained("critic").score([vision.chat(picture(0), "w7"), vision.chat("w7")])
    assert json.loads(capsys.readouterr().out)["score"] == pytest.approx(expected, abs=1e-6) != without


def test_a_missing_file_is_named_with_its_line(project):
    (project / "data/photos/2.png").unlink()
    with pytest.raises(SystemExit, match=r"line 4 of data/table.csv has the image 'data/photos/2.png'"):
        main(f"{TRAIN} --dataset_name data/table.csv".split())


@pytest.mark.parametrize("cell", ['"[""a,1.png"", ""b.png""]"', '"c.png\nb.png"', "c.png | b.png"])
def test_a_cell_may_list_paths_in_several_ways(cell, tmp_path):
    (tmp_path / "rows.csv").write_text(f'prompt,images\nw7,{cell}\nw8,"a,1.png"\n')
    (tmp_path / "a,1.png").touch()
    several, one = (row["images"] for row in read_prompt_file(tmp_path / "rows.csv"))
    assert len(several) == 2 and several[1] == str(tmp_path / "b.png") and one == [str(tmp_path / "a,1.png")]
