"""`hf-ppo view`: what it reads, and its page in a real browser."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from hf_ppo_ext import PPOTrainer
from hf_ppo_ext.cli.main import main
from hf_ppo_ext.reporting import viewer
from tests.support import gyms, tiny, tools, vision

MARKUP = "</script><img/src=x/onerror=alert(1)><!--<script>$script&amp;"  # one word, so that it can be a token


def view(capsys, *arguments):
    capsys.readouterr()
    main(["view", *map(str, arguments)])
    return Path(capsys.readouterr().out.strip())


def data(path):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', path.read_text("utf-8"))[1])


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, tiny.trained(folder, max_steps=5, num_ppo_epochs=1)


@pytest.fixture
def run(finished, tmp_path):
    return Path(shutil.copytree(finished[0], tmp_path / "run"))


def test_the_page_has_the_curves_and_the_episodes_of_a_run_that_is_still_writing(run, finished, capsys):
    for name in ("metrics.jsonl", "train-000005.jsonl"):
        with (run / "_episodes" / name).open("ab") as file:
            file.write('{"step": 6, "text": "é'.encode()[:-1])
    (run / "_episodes/_writing-train-000006.jsonl").write_text("{\n")
    page = view(capsys, run)
    assert page == run / "_episodes/episodes.html" == view(capsys, run / "_episodes")
    curves = {curve["title"]: [value for _, value in curve["points"]] for curve in data(page)["curves"]}
    assert [*curves] == ["Score", "Reward: high_tokens", "Length", "KL", "Entropy", "Critic's skill"]
    assert curves["Score"] == tiny.column(finished[1], "objective/scores") and len(data(page)["episodes"]) == 20


@pytest.mark.parametrize(("flag", "steps"), [("2", {2}), ("2-3", {2, 3}), ("4-", {4, 5})])
def test_a_flag_picks_the_steps(flag, steps, run, capsys):
    assert {each["step"] for each in data(view(capsys, run, "--steps", flag))["episodes"]} == steps


def test_a_large_run_is_thinned_evenly(run, capsys, monkeypatch):
    size = sum(path.stat().st_size for path in run.glob("_episodes/train-*"))
    monkeypatch.setattr(viewer, "MAX_BYTES", size * 0.7)
    assert [each["step"] for each in data(view(capsys, run))["episodes"]] == [1] * 4 + [3] * 4 + [5] * 4
    monkeypatch.setattr(viewer, "MAX_BYTES", size * 0.2)
    assert [each["step"] for each in data(view(capsys, run))["episodes"]] == [1, 1, 5, 5]


@pytest.mark.parametrize(
    ("arguments", "line", "message"),
    [
        (["missing"], "", "missing is not a folder"),
        (["."], "", "There are no episodes in"),
        (["run", "--steps", "9"], "", "The run has the steps 1 to 5"),
        (["run"], "oops\n", r"line 1 of \S+train-000009.jsonl as UTF-8 JSON"),
        (["run"], '{"step": 9}\n', r"line 1 of \S+train-000009.jsonl: it has no 'ending'"),
    ],
)
def test_what_cannot_be_shown_is_explained(arguments, line, message, run, monkeypatch):
    monkeypatch.chdir(run.parent)
    if line:
        (run / "_episodes/train-000009.jsonl").write_text(line)
    with pytest.raises(SystemExit, match=message):
        main(["view", *arguments])


@pytest.fixture(scope="module")
def browser():
    """The Chromium that CHROMIUM names, as in CI, or else one on the PATH."""
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if not (path := os.environ.get("CHROMIUM") or next(found, None)):
        pytest.skip("needs Chromium on the PATH, or its path in CHROMIUM")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def opened(browser, capsys):
    """Open the page of a run. The test fails if the page raises, opens a dialog or fetches anything."""
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.url.endswith("episodes.html") or faults.append(request.url))
    yield lambda *arguments: page.goto(view(capsys, *arguments).as_uri()) and page
    page.close()
    assert not faults


def numbers(locator):
    return [float(text.replace("−", "-")) for text in locator.all_inner_texts()]


@pytest.mark.slow
def test_a_reader_clicks_a_step_filters_and_sees_the_trainers_numbers(opened, tmp_path):
    seen = []

    class Watched(PPOTrainer):
        def compute_advantages(self, rollout, rewards, old):
            advantages, returns = super().compute_advantages(rollout, rewards, old)
            seen.append((rollout.episodes, [advantages, old.values, old.logprobs, old.kl]))
            return advantages, returns

    prompts = [{"prompt": f"w{number} w7"} for number in range(10, 18)]
    args = tiny.settings(tmp_path, max_steps=5, per_device_train_batch_size=8, response_length=12, temperature=3.0)
    Watched(args, tiny.tokenizer(), tiny.policy(), reward_funcs=tiny.high_tokens, train_dataset=prompts).train()
    page, (episodes, per_token) = opened(tmp_path), seen[2]
    assert page.locator("#left-out").is_hidden()

    page.locator("#curves svg").first.click()  # in its middle
    assert page.inner_text("#scope") == "Step 3 · 8 episodes"
    scores = sorted(tiny.high_tokens([each.response for each in episodes]))
    assert numbers(page.locator(".row b")) == pytest.approx(scores[::-1], abs=1e-3)
    page.select_option("#order", "Shortest")
    lengths = [int(re.search(r"(\d+) token", text)[1]) for text in page.locator(".row b + span").all_inner_texts()]
    assert lengths == sorted(len(each.response) for each in episodes)
    page.select_option("#ending", "finished")
    assert 0 < page.locator(".row").count() == sum(each.stopped for each in episodes) < 8
    page.select_option("#ending", "")

    row = max(range(8), key=lambda row: len(episodes[row].response))
    prompt, response = episodes[row].prompt.content, episodes[row].response
    page.fill("#search", prompt.upper())
    page.keyboard.press("Escape")  # which leaves the field, and keeps its text
    assert page.input_value("#search") == prompt.upper()
    page.locator(".row").filter(has=page.get_by_text(prompt, exact=True)).click()
    assert page.locator(".row").count() < 8 and page.inner_text(".turn").split() == tiny.text(response).split()
    page.locator(".token").nth(2).hover()
    assert page.locator("#tip dt").all_inner_texts() == ["Advantage", "Value", "Log-probability", "KL"]
    assert numbers(page.locator("#tip dd")) == pytest.approx([each[row, 2].item() for each in per_token], rel=1e-3)

    page.mouse.move(0, 0)
    page.keyboard.press("f")
    assert page.inner_text("#scope") == "One prompt · 5 episodes"
    page.keyboard.press("k")
    assert page.inner_text("#title").startswith("Step 2") and page.inner_text(".message .text") == prompt
    page.keyboard.press("ArrowLeft")
    assert page.inner_text("#scope") == "Step 1 · 8 episodes"
    assert (
        opened(tmp_path, "--steps", "2-3").inner_text("#left-out").startswith("This page has the episodes of 2 steps")
    )


@pytest.mark.slow
def test_markup_stays_text(opened, tmp_path):
    def reward(completions, log_metric, log_extra):
        log_metric(MARKUP, 1)
        log_extra(MARKUP, [MARKUP] * len(completions))
        return [1.0] * len(completions)

    reward.__name__, words = MARKUP, [MARKUP if word == "5" else word for word in tools.WORDS]
    tokenizer = tiny.tokenizer(words, chat_template=tools.CHAT_TEMPLATE, response_template=tools.RESPONSE_TEMPLATE)
    parts = {"tools": [tools.named_add(lambda a, b: MARKUP)], "reward_funcs": reward, "processing_class": tokenizer}
    rows, folder = [{"prompt": [{"role": "user", "content": MARKUP}]}], tmp_path / "<img src=x>"
    tools.played(folder, [f"{tools.ADD} <eos>", "5 <eos>"], train_dataset=rows, **parts)
    page = opened(folder)
    texts = [text.strip() for text in page.locator("#chat .text").all_inner_texts()]
    assert texts == [MARKUP, f"{tools.ADD} <eos>", 'add({"a":1,"b":2})', MARKUP, f"{MARKUP} <eos>"]
    assert {MARKUP, f"Reward: {MARKUP}"} <= {*page.locator("figcaption span").all_inner_texts()}
    assert page.inner_text("#facts").count(MARKUP) == 3 and page.inner_text("h1") == folder.name
    page.check("#raw")
    page.locator(".token").nth(2).hover()
    assert MARKUP in page.inner_text("#tip") and MARKUP in page.inner_text(".row")
    assert page.locator("img").count() == 0 and page.locator("script").count() == 2


@pytest.mark.slow
def test_a_gyms_episode_shows_each_turn_with_its_reward_in_a_narrow_window(opened, tmp_path):
    gyms.trainer(tmp_path, max_steps=1).train()
    best = json.loads((tmp_path / "_episodes/train-000001.jsonl").read_text().splitlines()[0])
    page = opened(tmp_path)
    page.set_viewport_size({"width": 360, "height": 700})
    rewards = [float(text.split("reward")[1]) for text in page.locator(".policy > .quiet").all_inner_texts()]
    assert rewards == pytest.approx(best["turn_rewards"], rel=1e-2)
    assert page.get_by_text("observation", exact=True).count() == len(rewards) - 1
    assert page.locator("html").evaluate("html => html.scrollWidth") == 360


@pytest.mark.slow
def test_the_page_shows_thumbnails_and_follows_a_prompt_with_its_image(opened, tmp_path):
    rows = [{"prompt": vision.chat(vision.picture(seed, (400, 200)), "w7")} for seed in range(4)]
    vision.trained(tmp_path, train_dataset=rows)
    page = opened(tmp_path)
    image = page.locator("#chat img")
    assert image.evaluate("async (img) => (await img.decode(), [img.naturalWidth, img.naturalHeight])") == [192, 96]
    page.click("#follow")
    assert page.inner_text("#scope") == "One prompt · 2 episodes" and page.locator("#list img").count() == 2
