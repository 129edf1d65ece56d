"""A push sends only what the user expects, and no secret."""

import json
import pickle

import pytest
from transformers import TrainerCallback

from hf_ppo_ext import Critic, classic
from tests.support import tiny, tools

KEY = "sk-" + "a1" * 16


def test_hidden_files_and_secrets_stay_at_home_at_any_depth(tmp_path, hub, repo_id):
    names = ("job/.env", ".git/config", "job/_notes/a.txt", "sweep/checkpoint-1/x", "sweep/wandb/x", "job/plot.txt")
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("text")
    (tmp_path / "run.sh").write_text(f"export KEY={KEY}")
    with pytest.warns(UserWarning, match=r"run\.sh holds a token"):
        tiny.trainer(tmp_path, hub_model_id=repo_id).push_to_hub()
    assert hub.repos[repo_id].files.keys() & {*names, "run.sh"} == {"job/plot.txt"}


def test_a_fit_uploads_the_critic_and_nothing_beside_it(tmp_path, hub, repo_id):
    tiny.fit(policy := tiny.store(tiny.policy(), tmp_path / "policy"), tmp_path / "clean")
    (tmp_path / "used").mkdir()
    (tmp_path / "used/scored.csv").write_text("prompt,completion,score")
    tiny.fit(policy, tmp_path / "used", push_to_hub=True, hub_model_id=repo_id)
    assert hub.repos[repo_id].files.keys() == {path.name for path in (tmp_path / "clean").iterdir()}


def test_a_password_in_a_setting_reaches_no_file_callback_or_pickle(tmp_path):
    seen, url = [], "http://me:hunter2pass@localhost:8000"

    class Tracker(TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            seen.extend([args.to_json_string(), args.vllm_server_base_url, repr(args.model_init_kwargs)])

    keywords = {"proxies": {"https": url}}
    config = tiny.settings(tmp_path, use_vllm=True, vllm_mode="server", vllm_server_base_url=url)
    seen += [str(config), config.to_json_string()]
    config.use_vllm, config.model_init_kwargs, config.save_value_model = False, keywords, True  # there is no server
    base = tiny.store(tiny.policy(), tmp_path / "base")
    trainer = tiny.PPOTrainer(config, model=base, reward_funcs=tiny.high_tokens, train_dataset=tiny.prompts())
    trainer.add_callback(Tracker)
    trainer.create_model_card(dataset_name=f"{url}/prompts.csv?token=hunter2pass")
    trainer.train()
    trainer.save_model()
    seen += [repr(config), str(pickle.dumps(config)), str(classic.PPOConfig(tracker_kwargs={"uri": url}).to_dict())]
    seen += [str(path.read_bytes()) for path in tmp_path.rglob("*") if path.is_file()]
    assert not [text for text in seen if "hunter2" in text]
    assert config.vllm_server_base_url == url and "localhost" not in (tmp_path / "README.md").read_text()


def test_a_secret_in_a_tools_output_or_a_logged_column_is_redacted(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DB_PASSWORD", "opensesame")

    def reward(completions, log_extra):
        log_extra("trace", [{"error": RuntimeError(f"bad key {KEY}")}] * len(completions))
        return [0.0] * len(completions)

    leaky = tools.named_add(lambda a, b: "opensesame")
    trainer = tools.trainer(tmp_path, [f"{tools.ADD} <eos>", "3 <eos>"], tools=[leaky], reward_funcs=reward)
    [record] = trainer.generate_completions()
    assert "tool: <REDACTED>" in record["model response"] and record["trace"] == {"error": "bad key <REDACTED>"}
    assert json.loads((tmp_path / "_completions/step-000000.jsonl").read_text()) == record
    assert "opensesame" not in capsys.readouterr().out


@pytest.mark.parametrize("name", ["author_name", "authors", "secret_word"])
def test_a_template_keyword_that_is_no_secret_reaches_the_published_critic_unchanged(name, tmp_path):
    tokenizer = tiny.tokenizer(chat_template=f"{{{{ {name} }}}} {tiny.CHAT_TEMPLATE}")
    chat = [{"role": "user", "content": "w7"}]
    parts = {"processing_class": tokenizer, "train_dataset": [{"prompt": chat}] * 4, "save_value_model": True}
    tiny.trained(tmp_path, chat_template_kwargs={name: "w20 w21 w22"}, max_steps=1, **parts).save_model()
    [(tokens, _)] = Critic.from_pretrained(tmp_path).token_values(chat)
    assert "".join(tokens) == "w20 w21 w22 user w7 <eos> assistant"
    assert "REDACTED" not in (tmp_path / "README.md").read_text()


def test_a_secret_that_the_critic_would_need_is_refused(tmp_path):
    for keywords in ({"note": f"use {KEY}"}, {"api_key": "opensesame"}):
        with pytest.raises(ValueError, match=r"in chat_template_kwargs.* looks like a token") as raised:
            tiny.trainer(tmp_path, chat_template_kwargs=keywords)
        assert KEY not in str(raised.value) and "opensesame" not in str(raised.value)
