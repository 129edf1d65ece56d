"""The wrappers of docs/environments.md, on the real libraries and a tiny stand-in for the model."""

import asyncio
import re
import socket
import threading
from importlib.resources import files

import pytest

from tests.support import tiny
from tests.support.processes import ROOT

BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/environments.md").read_text("utf-8"), re.DOTALL)
LIBRARIES = ("reasoning_gym", "textarena", "openenv")

pytestmark = pytest.mark.slow


@pytest.fixture
def run_snippet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny.store(tiny.policy(max_position_embeddings=1024), tmp_path / "model")

    def run(library, url=""):
        pytest.importorskip(library)
        code = dict(zip(LIBRARIES, BLOCKS, strict=True))[library].replace("max_steps=100", "max_steps=2")
        code = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model).replace("http://localhost:8000", url)
        exec(code, names := {})
        assert names["trainer"].state.global_step == 2
        return names

    return run


@pytest.fixture
def echo_server():
    """The environment that `openenv init` writes, on loopback, with as many sessions as the page advises."""
    pytest.importorskip("openenv")
    import uvicorn
    from openenv.core.env_server import create_fastapi_app

    template, names = files("openenv") / "cli/templates/openenv_env", {"__name__": "echo"}
    for name in ("models.py", "server/__ENV_NAME___environment.py"):
        code = re.sub("__ENV_(CLASS_|TITLE_)?NAME__", "Echo", (template / name).read_text("utf-8"))
        exec(re.sub(r"from \.*models import .*", "pass", code), names)
    classes = (names[f"Echo{kind}"] for kind in ("Environment", "Action", "Observation"))
    app = create_fastapi_app(*classes, max_concurrent_envs=32)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


def test_reasoning_gym_pays_only_the_right_answer(run_snippet):
    names = run_snippet("reasoning_gym")
    entry = names["rows"][0]["entry"]
    texts = [f"<answer>{entry['answer']}</answer>", "<answer>none</answer>", entry["answer"]]
    assert names["right_answer"]([[{"content": text}] for text in texts], [entry] * 3) == [1, 0, 0]
    assert names["trainer"].evaluate(names["rows"][:2])["eval_score"] == 0
    nearby = names["reasoning_gym"].create_dataset("leg_counting", size=1, seed=1)
    assert nearby[0]["question"] == names["rows"][1]["entry"]["question"]  # as the page warns


def test_textarenas_hints_lead_to_a_win(run_snippet):
    names = run_snippet("textarena")
    assert tiny.column(names["trainer"], "turns") == [2, 2]  # the second invalid move loses
    game = names["GuessTheNumber"]()
    for seed in range(5):
        assert "between 1 and 20" in game.reset(seed, None)[0]
        low, high, done = 1, 20, False
        while not done:
            guess = (low + high) // 2
            hint, reward, done, _, _ = game.step(f"[{guess}]")
            assert reward == done and (done or hint in ("The target number is lower.", "The target number is higher."))
            low, high = (low, guess - 1) if "lower" in hint else (guess + 1, high)


def test_openenv_plays_on_a_real_server(run_snippet, echo_server):
    names = run_snippet("openenv", echo_server)
    assert min(tiny.column(names["trainer"], "turns")) == 3
    assert min(tiny.column(names["trainer"], "objective/scores")) > 0

    async def play():
        gym = names["Echo"]()
        results = await gym.reset(0, None), await gym.step("Hello")
        await gym.close()
        return results

    assert asyncio.run(play()) == (("Echo environment ready!", {}), ("Hello", 0.5, False, False, {}))
