"""Images from gyms, tools and environments."""

import json

import pytest
from torch.testing import assert_close

from hf_ppo_ext import Critic
from tests.support import tiny, tools, vision
from tests.support.vision import Slideshow, chat, picture

GYM = {
    "gym_factory": Slideshow,
    "train_dataset": None,
    "reward_funcs": None,
    "max_turn_length": 3,
    "response_length": 60,
}


def plain_inputs(trainer, episode):
    """The processor's inputs for the episode's pictures, around the ids that were really sampled."""
    processor, messages = trainer.processing_class, [*episode.prompt.content, *episode.transcript.messages]
    inputs, ids = vision.plain_inputs(processor, messages), episode.prompt.ids + episode.response
    ids = inputs["input_ids"].new_tensor([ids])
    assert (ids == vision.IMAGE).sum() == (inputs["input_ids"] == vision.IMAGE).sum()
    types = {name: (ids == vision.IMAGE).long() for name in inputs if "token_type" in name}
    return inputs | {"input_ids": ids, "attention_mask": 1 + 0 * ids} | types


@pytest.mark.parametrize("critic", [{}, tiny.NETWORK], ids=["probe", "network"])
@pytest.mark.parametrize("family", vision.MAIN)
def test_a_gyms_pictures_reach_the_policy_and_the_critic(family, critic, tmp_path):
    trainer = vision.trained(tmp_path, family, save_value_model=True, **GYM, **critic)
    assert max(tiny.column(trainer, "val/ratio_deviation")) < 1e-4
    trainer.save_model()
    saved, seen = Critic.from_pretrained(tmp_path).model, vision.observing(trainer)
    trainer.evaluate([{}] * 2)
    [(rollout, old)] = seen
    for row, episode in enumerate(rollout.episodes):
        inputs, length, chosen = plain_inputs(trainer, episode), len(episode.response), episode.mask
        assert episode.transcript.ending == "finished" and len(episode.images) == 2
        logprobs = vision.plain_logprobs(trainer.policy_model, inputs, length, trainer.args.temperature)
        assert_close(old.logprobs[row, :length][chosen], logprobs[chosen], atol=1e-4, rtol=0)
        values = vision.plain_values(saved, inputs)[-length - 1 : -1]
        assert_close(old.values[row, :length][chosen], values[chosen], atol=1e-4, rtol=0)
    record = json.loads(next((tmp_path / "_episodes").glob("train-*")).read_text().splitlines()[0])
    assert [len(each["images"].split()) for each in record["prompt"] + record["messages"]] == [1, 0, 2, 0, 0, 0]


@pytest.mark.filterwarnings("ignore:.*response_length")
def test_an_observation_that_does_not_fit_ends_the_episode(tmp_path):
    trainer = vision.trainer(tmp_path, max_steps=1, **GYM | {"response_length": 12})
    seen = vision.observing(trainer)
    trainer.train()
    for episode in seen[0][0].episodes:
        assert episode.transcript.ending == "response_length" and episode.transcript.turns == 1
        assert vision.IMAGE not in episode.response and not episode.images


def test_a_checkpoint_remembers_that_a_gym_showed_pictures(tmp_path):
    settings = {"save_value_model": True, "save_steps": 1, "max_steps": 1, **GYM}
    vision.trained(tmp_path, **settings)
    vision.trained(tmp_path, resume_from_checkpoint=True, **settings).save_model()  # no update is left
    first, second = (
        Critic.from_pretrained(each).score(chat(picture(0))) for each in (tmp_path, tmp_path / "checkpoint-1")
    )
    assert first == second != [0.0]


def test_a_truncated_episode_is_valued_with_its_last_picture(tmp_path):
    class Truncated(Slideshow):
        def step(self, action):
            return picture(self.first + 1), len(action) / 10, False, True, {}

    trainer = vision.trained(tmp_path, gamma=0.9, save_value_model=True, **GYM | {"gym_factory": Truncated})
    trainer.save_model()
    seen = vision.observing(trainer)
    trainer.evaluate([{}])
    [(rollout, old)] = seen
    [episode] = rollout.episodes
    inputs = vision.plain_inputs(trainer.processing_class, episode.prompt.content + chat(episode.images[0].picture))
    ids = inputs["input_ids"].new_tensor([episode.prompt.ids + episode.response + episode.transcript.last_reply])
    inputs |= {"input_ids": ids, "attention_mask": 1 + 0 * ids}
    assert_close(
        old.last_values[0], vision.plain_values(Critic.from_pretrained(tmp_path).model, inputs)[-1], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ([picture(0), {"type": "image", "path": "gone.png"}], "'gone.png', which cannot be read"),
        (b"", "or lists of parts"),
    ],
)
def test_a_bad_observation_names_its_call(observation, message, tmp_path):
    class Faulty(Slideshow):
        def step(self, action):
            return observation, 0.0, False, False, {}

    with pytest.raises(ValueError, match=f"Faulty.step.*turn 1 of episode 0.*{message}"):
        vision.trained(tmp_path, **GYM | {"gym_factory": Faulty})


def with_tools(folder, **parts):
    """A run in which the policy calls `add` once, and then stops."""
    processor = vision.processor("smolvlm")
    words = [*tools.WORDS, *tiny.WORDS[len(tools.WORDS) : vision.IMAGE], *vision.SPECIAL]
    processor.tokenizer = tiny.tokenizer(words, response_template=tools.RESPONSE_TEMPLATE)
    processor.tokenizer.add_special_tokens({"extra_special_tokens": vision.SPECIAL})
    content = (
        "{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ part.text or '<image>' }} {% endfor %}{% endif %}"
    )
    processor.chat_template = tools.CHAT_TEMPLATE.replace("{{ m.content }}", content)
    parts |= {"processing_class": processor, "model": vision.policy("smolvlm")}
    return tools.played(folder, [f"{tools.ADD} <eos>", "3 <eos>"], **parts)


@pytest.mark.parametrize(
    "result",
    [picture(0), [{"type": "text", "text": "5"}, {"type": "image", "image": picture(0)}]],
    ids=["image", "parts"],
)
def test_a_tool_may_return_an_image(result, tmp_path):
    completions = []

    def reward(**keywords):
        completions.extend(keywords["completions"])
        return [0.0, 1.0] * 2

    [episode, *_], metrics = with_tools(tmp_path, tools=[tools.named_add(lambda a, b: result)], reward_funcs=reward)
    assert episode.response.count(vision.IMAGE) == episode.images[0].placeholders == 5
    assert not any(
        chosen for token, chosen in zip(episode.response, episode.mask, strict=True) if token >= vision.IMAGE
    )
    assert completions[0][1]["content"][-1] == {"type": "image", "image": picture(0)}
    assert metrics["tools/failure_frequency"] == 0


@pytest.mark.filterwarnings("ignore:.* tool calls failed")
@pytest.mark.parametrize(
    ("result", "message"), [(picture(0).crop((1, 2, 1, 2)), "0 × 0 pixels"), ({"plot": picture(0)}, "among other data")]
)
def test_a_tools_bad_image_is_a_failure_that_the_policy_reads(result, message, tmp_path):
    [episode, *_], _ = with_tools(tmp_path, tools=[tools.named_add(lambda a, b: result)], response_length=80)
    assert message in episode.transcript.errors[0] and episode.transcript.ending == "finished"


def test_a_tools_image_stops_a_run_that_reads_only_text(tmp_path):
    with pytest.raises(ValueError, match="add's result has an image, but the model reads only text"):
        tools.played(tmp_path, [f"{tools.ADD} <eos>"], tools=[tools.named_add(lambda a, b: picture(0))])


def test_an_environments_reset_may_return_an_image(tmp_path):
    class Album:
        def reset(self, **row):
            return [{"type": "text", "text": " w8"}, {"type": "image", "image": picture(1)}]

    trainer = vision.trainer(tmp_path, environment_factory=Album, train_dataset=[{"prompt": chat(picture(0), "w7")}])
    seen = vision.observing(trainer)
    trainer.train()
    assert seen[0][0].episodes[0].prompt.content == chat(picture(0), "w7 w8", picture(1))


def test_a_tools_data_about_images_stays_text(tmp_path):
    found = [{"type": "image", "url": "cat.png", "title": "A cat"}]
    [episode, *_], _ = with_tools(tmp_path, tools=[tools.named_add(lambda a, b: found)])
    assert episode.transcript.messages[1]["content"] == str(found)
