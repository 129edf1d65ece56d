import json
import sys

import datasets
import pytest
import yaml

from hf_ppo_ext import Critic, PolicyAndValueWrapper, PPOConfig
from hf_ppo_ext.cli.imports import find_reward
from hf_ppo_ext.cli.main import main
from hf_ppo_ext.cli.prompt_files import read_prompt_file
from hf_ppo_ext.cli.scored_files import scored_rows
from hf_ppo_ext.cli.train import load_held_out, parse
from tests.support import processes, tiny, tools

REWARDS = """
def holds_answer(completions, answer, **kwargs):
    return [float(expected in completion) for completion, expected in zip(completions, answer)]
"""
RECIPES = processes.ROOT / "examples" / "recipes"
FLAGS = "--model_name_or_path base --dataset_name prompts.csv --reward_funcs my_rewards.holds_answer"
SETTINGS = {"output_dir": "out", "max_steps": 2, "response_length": 6, "learning_rate": 0.01, "use_cpu": True}
SETTINGS |= {"per_device_train_batch_size": 4, "save_value_model": True, "num_sample_generations": 0}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for model, name in ((tiny.policy(), "base"), (tiny.classifier(), "judge")):
        model.save_pretrained(name)
        tiny.tokenizer().save_pretrained(name)
    tiny.prompts().add_column("answer", ["w2"] * 16).to_csv("prompts.csv")
    (tmp_path / "my_rewards.py").write_text(REWARDS)
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(SETTINGS))
    return tmp_path


def test_the_command_equals_the_script(project):
    main(f"train --config run.yaml {FLAGS}".split())
    rewards = {}
    exec(REWARDS, rewards)
    dataset = tiny.prompts().add_column("answer", ["w2"] * 16)
    script = tiny.trained(
        project / "script", train_dataset=dataset, reward_funcs=rewards["holds_answer"], num_ppo_epochs=4
    )
    assert tiny.distance_to_saved(script, PolicyAndValueWrapper.from_pretrained("out")) == 0


def test_an_explicit_dtype_is_what_trains(project):
    with pytest.warns(UserWarning, match="trained in bfloat16"):
        main(f"train --config run.yaml {FLAGS} --dtype bfloat16".split())
    assert json.loads((project / "out/config.json").read_text())["dtype"] == "bfloat16"


def test_adapters_a_reward_model_streaming_and_evaluation(project):
    extra = "--use_peft --value_use_peft --value_model_path judge --reward_model_path judge --dataset_streaming"
    main(f"train --config=run.yaml {FLAGS} {extra} --eval_dataset_name prompts.csv --eval_strategy steps".split())
    history = json.loads((project / "out/checkpoint-2/trainer_state.json").read_text())["log_history"]
    assert {"eval_rewards/judge/mean", "eval_rewards/holds_answer/mean"} <= history[-1].keys()
    assert (project / "out/adapter_model.safetensors").exists()
    assert (project / "out/checkpoint-2/_value_model/trained_tensors.safetensors").exists()


def test_dataset_num_proc_prepares_a_dataset_and_is_flagged_for_a_file(project, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", project / "cache")
    for shard in range(2):
        tiny.prompts(seed=shard).add_column("answer", ["w2"] * 16).to_parquet(f"shards/train-{shard}.parquet")
    command = f"train --config run.yaml {FLAGS} --dataset_num_proc 2"
    main(command.replace("prompts.csv", "shards").split())
    assert len(list((project / "cache").rglob("*.arrow"))) == 2  # one from each process
    with pytest.warns(UserWarning, match="Remove --dataset_num_proc"):
        main(f"{command} --output_dir other".split())


@pytest.mark.slow
def test_under_accelerate_launch(project):
    launcher = ["-m", "accelerate.commands.launch", "--num_processes", 1, "--cpu", "-m", "hf_ppo_ext.cli"]
    processes.python(*launcher, "train", "--config", "run.yaml", *FLAGS.split())
    assert tiny.distance(PolicyAndValueWrapper.from_pretrained("out").policy, tiny.policy()) > 0


@pytest.mark.parametrize(
    ("flags", "expected"), [("", "eos"), ("--stop_token none", "none"), ("--stop_token_id 7", None)]
)
def test_it_stops_at_eos_by_default(flags, expected):
    assert parse(flags.split())[1].stop_token == expected


@pytest.mark.parametrize("recipe", sorted(RECIPES.glob("*b.yaml")), ids=lambda path: path.stem)
def test_recipes_run(recipe, project):
    smaller = "--max_steps 4 --response_length 4 --gradient_accumulation_steps 2"
    args = parse(["--config", str(recipe), "--use_cpu"])[1]
    assert args.use_vllm == args.vllm_enable_sleep_mode == (recipe.stem == "full_1.5b")
    lines = [line for line in recipe.read_text().splitlines(keepends=True) if "vllm" not in line]
    (recipe := project / "without-vllm.yaml").write_text("".join(lines))
    main(f"train --config {recipe} {FLAGS} --output_dir out --use_cpu {smaller}".split())
    saved, wanted = json.loads((project / "out/training_args.json").read_text()), yaml.safe_load(recipe.read_text())
    assert {name for name in wanted.keys() & saved.keys() if saved[name] != wanted[name]} == {
        "response_length",
        "gradient_accumulation_steps",
    }
    policy = PolicyAndValueWrapper.from_pretrained("out").policy
    assert tiny.distance(policy.merge_and_unload() if wanted.get("use_peft") else policy, tiny.policy()) > 0


@pytest.mark.parametrize("name", ["rlhf", "verifiable", "sao", "bpco"])
def test_a_recipe_by_name_yields_to_the_config_file_and_to_flags(name, project):
    (project / "mine.yaml").write_text("response_length: 4\ngradient_accumulation_steps: 3")
    smaller = "--max_steps 2 --gradient_accumulation_steps 2 --value_warmup_steps 1"
    main(f"train --recipe {name} --config mine.yaml {FLAGS} --output_dir out --use_cpu {smaller}".split())
    saved, recipe = (
        json.loads((project / "out/training_args.json").read_text()),
        PPOConfig.from_recipe(name, use_cpu=True),
    )
    wanted = recipe.to_dict()
    own = {key for key, value in PPOConfig(use_cpu=True).to_dict().items() if value != wanted[key]}
    changed = {key: saved[key] for key in own if saved[key] != getattr(recipe, key)}
    assert len(own) >= 7 and changed.items() <= {
        ("response_length", 4),
        ("gradient_accumulation_steps", 2),
        ("value_warmup_steps", 1),
    }
    assert tiny.distance(PolicyAndValueWrapper.from_pretrained("out").policy, tiny.policy()) > 0


def test_a_config_file_may_name_a_recipe_and_an_unknown_one_is_refused(project):
    assert parse(["--config", str(RECIPES / "rlhf.yaml")])[1].kl_target == 6
    with pytest.raises(ValueError, match=r"no recipe 'grpo'\. Choose one of bpco, rlhf, sao, verifiable"):
        PPOConfig.from_recipe("grpo")
    with pytest.raises(ValueError, match="replace lam"):
        PPOConfig.from_recipe("sao", lam=0.5)


@pytest.mark.parametrize(
    ("text", "expected"), [("true", True), ("false", None), ("out/checkpoint-2", "out/checkpoint-2")]
)
def test_resuming_from_a_yaml_file(text, expected, project):
    (project / "resume.yaml").write_text(f"resume_from_checkpoint: {text}")
    assert parse(["--config", "resume.yaml"])[1].resume_from_checkpoint == expected


def test_yaml_values_are_read_like_flags(project):
    (project / "typed.yaml").write_text(
        "\ufefflearning_rate: 1e-5\r\nreward_weights: 2\r\nsave_strategy: no\r\nuse_peft: 'false'\r\n"
    )
    _, args, model = parse(["--config", "typed.yaml"])
    assert (args.learning_rate, args.reward_weights, args.save_strategy, model.use_peft) == (1e-5, [2.0], "no", False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dataset_name missing.csv --model_name_or_path tester/not-loaded-first", "no file missing.csv"),
        ("--reward_funcs my_rewards.missing", "my_rewards.missing"),
        ("--model_name_or_path tester/missing", "tester/missing"),
        ("--ppo_epochs 2", "num_ppo_epochs"),
        ("--beta 0.1", "kl_coef"),
        ("--rename_columns answer", "old=new"),
        ("--rename_columns reply=solution", "names .'reply'., but the columns are"),
        ("--rename_columns answer=prompt", "two columns one name"),
        ("--tools add", "--tools takes module.function"),
        ("--reward_funcs {get_soft_overlong_punishment:}", "factory get_soft_overlong_punishment raised"),
        ("--max_eval_samples 2", "needs held-out prompts"),
        ("--no_such_flag 2", "no_such_flag"),
        ("--max_steps many", "max_steps"),
        ("--temperature 0", "temperature"),
        ("--eval_strategy steps", "--eval_dataset_name"),
        ("--config prompts.csv", "prompts.csv"),
        ("--config missing.yaml", "missing.yaml"),
    ],
)
def test_users_errors_are_one_line(flags, message, project):
    with pytest.raises(SystemExit, match=f"^hf-ppo: error: [^\n]*{message}[^\n]*$"):
        main(f"train {FLAGS} --use_cpu {flags}".split())


def test_the_gsm8k_recipe_scores_a_right_answer_1_and_a_wrong_one_0(project):
    pytest.importorskip("math_verify")
    (project / "test.jsonl").write_text('{"prompt": "What is 9 times 2?", "answer": "18"}')
    job, args, _ = parse(f"--config {RECIPES / 'gsm8k.yaml'} --eval_dataset_name test.jsonl --use_cpu".split())
    rows, rewards = load_held_out(job, args), [*map(find_reward, job.reward_funcs)]
    assert "in \\boxed{}." in rows[0]["prompt"][0]["content"]
    tokenizer = tiny.tokenizer([*tiny.WORDS[:-2], r"\boxed{18}", r"\boxed{19}"])
    trainer = tiny.trainer(project, processing_class=tokenizer, eval_dataset=rows, reward_funcs=rewards)
    tiny.sampler(trainer).engine = tools.Script([[30, tiny.EOS], [31, tiny.EOS]])
    assert [trainer.evaluate()["eval_score"] for _ in range(2)] == [1, 0]


@pytest.mark.parametrize(
    "source", ["a.csv", "a.jsonl", "a.parquet", "a.jsonl --dataset_streaming", "hub", "hub --dataset_streaming"]
)
def test_columns_are_renamed_and_texts_become_chats(source, project):
    answer = "7" if source == "a.csv" else [7]
    rows = datasets.Dataset.from_dict({"question": ["w7", "w8", "w9"], "answer": [answer] * 3})
    rows.to_csv("a.csv"), rows.to_json("a.jsonl"), rows.to_parquet("a.parquet"), rows.to_parquet("hub/test.parquet")
    flags = f"--eval_dataset_name {source} --rename_columns question=prompt answer=solution --max_eval_samples 2"
    for flag, opening in (("--as_chat", []), ("--system_prompt w6", [{"role": "system", "content": "w6"}])):
        expected = [[*opening, {"role": "user", "content": text}] for text in ("w7", "w8")]
        loaded = load_held_out(*parse(f"{flags} {flag}".split())[:2])
        assert list(loaded) == [{"prompt": chat, "solution": answer} for chat in expected]


@pytest.mark.filterwarnings(r"ignore:\d+ of \d+ tool calls failed")
def test_tools_an_environment_and_a_reward_factory_from_a_file(project, capsys):
    tools.trainer(project).save_model("caller")
    (project / "my_world.py").write_text("class World:\n def reset(self, **row): pass\n def get_reward(self): return 2")
    factory = {"get_soft_overlong_punishment": {"max_completion_len": 0, "soft_punish_cache": 0}}
    named = {"tools": ["tests.support.tools.add"], "environment_factory": "my_world.World", "reward_funcs": [factory]}
    (project / "run.yaml").write_text(yaml.safe_dump(SETTINGS | named | {"as_chat": True, "response_length": 60}))
    data = "--dataset_name prompts.csv --do_eval --eval_dataset_name prompts.csv --max_eval_samples 1"
    main(f"train --config run.yaml --model_name_or_path caller {data} --temperature 3".split())
    assert "eval_rewards/World/mean" in capsys.readouterr().out
    history = json.loads((project / "out/checkpoint-2/trainer_state.json").read_text())["log_history"]
    assert history[0]["objective/scores"] == 2 - 1 and history[0]["tools/call_frequency"] > 0


def test_value_prints_json_or_colours(project, capsys, monkeypatch):
    main(["value", "judge", "w7 [/INST]", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert result["values"] == pytest.approx(tiny.plain_values(tiny.classifier(), [7, 5]).tolist(), abs=1e-5)
    assert [result["score"]] == pytest.approx(Critic.from_pretrained("judge").score("w7 [/INST]"))
    for name, value in {"FORCE_COLOR": "1", "COLORTERM": "truecolor", "TERM": "xterm", "NO_COLOR": ""}.items():
        monkeypatch.setenv(name, value)
    main(["value", "judge", "w7 [/INST]"])
    colours = ["244;165;130", "146;197;222"][:: 1 if result["values"][0] < result["values"][1] else -1]
    printed = capsys.readouterr().out
    assert f"{colours[0]}mw7" in printed and f"{colours[1]}m [/INST]" in printed


def test_fit_critic_equals_the_method(project, capsys):
    tiny.prompts(24).add_column("answer", ["w2"] * 24).to_csv("prompts.csv")
    flags = "--output_dir critic --episodes 64 --response_length 4 --stop_token NONE --value_use_peft --lora_r 2"
    main(f"fit-critic {FLAGS} {flags} --lora_target_modules q_proj --lora_dropout 0 --use_cpu".split())
    assert "middle (2 tokens)" in capsys.readouterr().out
    rewards = {}
    exec(REWARDS, rewards)
    settings = {"episodes": 64, "response_length": 4, "stop_token": "none", "reward_funcs": rewards["holds_answer"]}
    adapter = tiny.lora(r=2, lora_alpha=32, target_modules=["q_proj"])
    script = Critic.fit(
        "base", datasets.Dataset.from_csv("prompts.csv"), "script", value_peft_config=adapter, **settings
    )
    assert (
        tiny.distance(script.model, Critic.from_pretrained("critic").model) == 0 < script.model.score.weight.abs().max()
    )
    for flag, message in (("--kl_coef 0.1", "Unknown settings: --kl_coef"), ("--use_peft", "--value_use_peft")):
        with pytest.raises(SystemExit, match=message):
            main(f"fit-critic {FLAGS} {flags} {flag}".split())


def test_fit_critic_reads_scored_responses_as_people_save_them(project):
    rows = [{"prompt": f"w{n}", "completion": f" w{n + 1}", "score": n / 4} for n in range(6, 30)]
    (project / "clean.jsonl").write_text("\n".join(map(json.dumps, rows)))
    lines = [f"{row['prompt']};{row['completion']}; {row['score']}".replace(".", ",") for row in rows]
    (project / "typed.csv").write_text("\r\n".join(["My ratings", "Prompt;RESPONSE;Reward", ";;", *lines]), "utf-8-sig")
    assert scored_rows(read_prompt_file(project / "typed.csv"), "typed.csv") == rows
    main(["fit-critic", "--model_name_or_path", "base", "--dataset_name", "clean.jsonl", "--output_dir", "critic"])
    assert "on 22 episodes" in (project / "critic/README.md").read_text()
    for score, message in (("1,000", "thousands or decimals"), ("", "Give a finite number"), ("nan", "finite")):
        with pytest.raises(ValueError, match=f"row 0 of x.csv .*{message}"):
            scored_rows([{"prompt": "w7", "completion": "w8", "score": score}], "x.csv")
    with pytest.raises(ValueError, match="like a row of totals"):
        scored_rows([*rows, {"prompt": "Total", "completion": "", "score": "12"}], "x.csv")


def parsed(project, text):
    (project / "typed.yaml").write_text(text)
    return parse(["--config", "typed.yaml"])


def test_yaml_texts_arrive_as_typed(project):
    text = "stop_strings: [No, 007, 12:30, 1e3, '####']  # a comment\nrun_name: 2024-01-02\nrename_columns: {no: on}\n"
    job, args, _ = parsed(project, text + "chat_template_kwargs: {think: false, rate: 1e-5, name: 'No', n: 10}")
    assert (args.stop_strings, args.run_name) == (["No", "007", "12:30", "1e3", "####"], "2024-01-02")
    assert args.chat_template_kwargs == {"think": False, "rate": 1e-5, "name": "No", "n": 10}
    assert job.rename_columns == {"no": "on"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stop_strings: ####", "`stop_strings` in line 1 is cut off"),
        ("stop_strings:\n  - a\n  - ####", "`stop_strings` in line 3 is cut off"),
        ("system_prompt: Answer after #### only", "`system_prompt` in line 1 is cut off"),
        ("seed: 1\nseed: 2", "`seed` is given twice, again in line 2"),
        ("max-steps: 1\nmax_steps: 2", "given twice"),
        ("chat_template_kwargs: {answer: No}", "`answer` in line 1 is No"),
        ("reward_funcs:\n  - my.factory: {code: 007}", "`code` in line 2 is 007"),
    ],
)
def test_yaml_that_would_be_misread_is_refused_by_name(text, message, project):
    with pytest.raises(ValueError, match=message):
        parsed(project, text)


def test_an_error_about_a_row_names_its_line(project):
    lines = [f"w{6 + n % 20} w{6 + n // 20},w8,{n}" for n in range(40)]
    lines[30] = f"{'w7 ' * 99},w8,1"
    (project / "long.csv").write_text("\n".join(["Title", "prompt,completion,score", "", *lines]))
    for command in (f"train {FLAGS} --as_chat", "fit-critic --model_name_or_path base --output_dir critic"):
        with pytest.raises(SystemExit, match=r"line 34 of long\.csv"):
            main(f"{command} --dataset_name long.csv --response_length 4 --use_cpu".split())


def test_ctrl_c_says_in_one_line_how_to_resume(project, capsys):
    (project / "stopping.py").write_text(
        "import signal\n"
        "def reward(completions, trainer_state):\n"
        "    if trainer_state.global_step == 1:\n"
        "        signal.raise_signal(signal.SIGINT)\n"
        "    return [0.0] * len(completions)\n"
    )
    command = f"train --config run.yaml {FLAGS} --save_steps 1 --resume_from_checkpoint auto"
    with pytest.raises(SystemExit, match="130"):
        main(f"{command} --reward_funcs stopping.reward".split())
    expected = "hf-ppo: interrupted. The newest checkpoint is out/checkpoint-1. To go on from it, add --resume"
    assert expected in capsys.readouterr().err.splitlines()[-1]
    main(f"{command} --resume_from_checkpoint true".split())
    assert not (project / "out/_earlier").exists() and (project / "out/checkpoint-2").exists()


def test_a_jobs_own_input_files_are_not_pushed(project, hub, repo_id):
    (project / "out").mkdir()
    (project / "prompts.csv").rename("out/prompts.csv")
    main(
        f"train --config run.yaml {FLAGS} --dataset_name out/prompts.csv --push_to_hub --hub_model_id {repo_id}".split()
    )
    assert "config.json" in hub.repos[repo_id].files and "prompts.csv" not in hub.repos[repo_id].files


@pytest.mark.filterwarnings("ignore:A new run starts beside")
def test_a_job_that_fails_leaves_the_earlier_models_cards_alone(project):
    main(f"train --config run.yaml {FLAGS}".split())
    cards = {path: path.read_text() for path in (project / "out").rglob("README.md")}
    (project / "broken.py").write_text("def reward(completions):\n    return 1 / 0\n")
    for more, message in (("", "ZeroDivisionError"), ("--resume_from_checkpoint auto", "belongs to another job")):
        with pytest.raises(SystemExit, match=message):
            main(f"train --config run.yaml {FLAGS} --reward_funcs broken.reward {more}".split())
        assert {path: path.read_text() for path in cards} == cards
    assert "prompts.csv" in cards[project / "out/README.md"]
