"""What is written is what is read, under the real chat templates."""

import json
import random

import pytest

from tests.support import templates, tiny, tools
from tests.support.tools import CHAT

AWKWARD = ["    y += 1", "\n\tx\n", 'it\'s "q" \\n \\', "007", "null", "{a: [1, 2]}, f(x)", "é 😀", "a</parameter>b"]
# Their parsers change arguments, or take prose for a call.
LOSSY = ("lfm2", "minicpm5")


def recording(seen):
    def note(text):
        seen.append(text)
        return text

    note.__doc__, note.__annotations__ = templates.note.__doc__, templates.note.__annotations__
    return note


def written(trainer, message):
    """The turn as the template writes it, up to its stop token."""
    tokenizer, keywords = trainer.processing_class, trainer._run.rollouts.encoder.chat_format.keywords
    turn = {"role": "assistant", "content": "", **message}
    following = [{"role": "tool", "name": "note", "content": "?"}] if "tool_calls" in turn else []
    prompt = tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True, **keywords)
    whole = tokenizer.apply_chat_template([*CHAT, turn, *following], tokenize=False, **keywords)
    start = next((at for at, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b), len(prompt))
    start = whole.rfind("<", 0, start) if whole[:start].count("<") > whole[:start].count(">") else start
    closing = "</think>" if prompt.rstrip().endswith("<think>") and "</think>" not in whole[start:] else ""
    ids, stops = tokenizer.encode(closing + whole[start:] + "<eos>"), tokenizer.convert_tokens_to_ids(templates.STOPS)
    return ids[: next(at for at, token in enumerate(ids) if token in stops) + 1]


def noting(text):
    return {"tool_calls": [{"type": "function", "function": {"name": "note", "arguments": {"text": text}}}]}


def play(trainer, *turns):
    tiny.sampler(trainer).engine = tools.Script(turns)
    [episode], _ = templates.sampled(trainer)
    return episode


def sweep(name, folder):
    seen = []
    try:
        trainer = templates.trainer(folder, name, tools=[recording(seen)])
    except ValueError as error:
        assert f"The chat template of {name} " in str(error)
        assert name.startswith(LOSSY) or "cannot call tools" in str(error) or "unknown to trl" in str(error)
        return False
    prose = "Well, f(x) is {1, 2}, so print(y)."
    for text in AWKWARD:
        episode = play(trainer, written(trainer, noting(text)), written(trainer, {"content": prose}))
        assert episode.transcript.calls == 1 and episode.stopped
        assert episode.transcript.messages[-1]["content"].strip() == prose
    assert seen == AWKWARD
    return True


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_coder", "glm4moe", "llama3_1", "gptoss", "gemma4"])
def test_arguments_arrive_as_they_were_written(name, tmp_path):
    assert sweep(name, tmp_path)


@pytest.mark.slow
def test_every_template_is_right_or_refused_by_name(tmp_path):
    assert sum(sweep(name, tmp_path) for name in templates.NAMES) >= 50


def test_a_lossy_parser_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"template of lfm2_2_5 and its parser turn the argument"):
        templates.trainer(tmp_path, "lfm2_2_5", tools=[templates.note])


GOOD = '<tool_call>\n{"name": "note", "arguments": {"text": "a"}}\n</tool_call>'
HARMONY = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
HARMONY += '<|channel|>commentary to=functions.note {}<|message|>{{"text": "a"}}<|call|>'


@pytest.mark.parametrize(
    ("name", "turn", "results"),
    [
        ("gptoss", HARMONY.format("<|constrain|>json"), ["a"]),
        ("gptoss", HARMONY.format("json"), ["a"]),
        ("llama3_1", '<|python_tag|>{"name": "note", "parameters": {"text": "a"}}<|eom_id|>', ["a"]),
        ("qwen3", f"<tool_call>\n{{oops\n</tool_call>\n{GOOD}<|im_end|>", ["malformed", "a"]),
        ("qwen3", f'{GOOD}<tool_call>{{"name": "note", "arguments": 3}}</tool_call><|im_end|>', ["a", "malformed"]),
        ("qwen3", GOOD.replace('"a"', '"\\ud83d"') + "<|im_end|>", ["malformed"]),
        ("qwen3", GOOD.replace("note", "\\ud83d") + "<|im_end|>", ["malformed"]),
    ],
)
def test_calls_as_models_write_them(name, turn, results, tmp_path):
    [episode], _ = templates.sampled(templates.trainer(tmp_path, name, [turn, "<eos>"], tools=[templates.note]))
    answers = [message["content"] for message in episode.transcript.messages if message["role"] == "tool"]
    assert ["malformed" if "malformed" in answer else answer for answer in answers] == results


@pytest.mark.parametrize("judge", ["llama3_1", "gemma", "smollm2"])
def test_a_reward_model_reads_turns_that_its_template_cannot_write(judge, tmp_path):
    tokenizer = templates.tokenizer(judge)
    model, turns = templates.model(tokenizer, tiny.classifier), [GOOD * 2 + "<|im_end|>", "b<|im_end|>"]
    parts = {"tools": [templates.note], "reward_funcs": model, "reward_processing_classes": tokenizer}
    trainer = templates.trainer(tmp_path, "qwen3", turns, **parts)
    [episode], scores = templates.sampled(trainer)
    text = "\n".join(['call: note({"text": "a"})'] * 2 + ["tool: a"] * 2 + ["assistant: b"])
    chat, schemas = [*CHAT, {"role": "assistant", "content": text}], episode.prompt.columns["tools"]
    ids = tokenizer.apply_chat_template(chat, tools=schemas, return_tensors="pt")["input_ids"]
    assert scores.totals.item() == pytest.approx(model(ids).logits.item(), abs=1e-5)


@pytest.mark.slow
def test_a_huge_result_ends_its_episode_without_being_tokenized(tmp_path):
    huge = tools.named_add(lambda a, b: "3 " * 25_000_000)
    [episode, *_], _ = tools.played(tmp_path, [f"{tools.ADD} <eos>"], tools=[huge], per_device_train_batch_size=16)
    assert episode.response == tools.ids(f"{tools.ADD} <eos>") and not episode.stopped


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_nothink", "glm4moe", "llama3_1", "gptoss"])
def test_any_text_comes_out_as_it_went_in(name, tmp_path):
    """As a message, an argument and a result. Templates may trim a text, and some write a result as JSON."""
    seen, rng, result = [], random.Random(0), None

    def note(text):
        seen.append(text)
        return result

    note.__doc__, note.__annotations__ = templates.note.__doc__, templates.note.__annotations__
    trainer = templates.trainer(tmp_path, name, tools=[note])
    tokenizer, ordinary = (
        trainer.processing_class,
        [" ", "\n", "\t", *"a\"'\\{}<>|é😀\x00\U000f0000", "{{ x }}", "user"],
    )
    added = {token.content: index for index, token in tokenizer.added_tokens_decoder.items()}
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]

    def control_tokens(episode):
        return [token for token in episode.prompt.ids + episode.response if token in added.values()]

    def run(message, argument):
        tiny.sampler(trainer).engine = tools.Script([written(trainer, noting(argument)), [tokenizer.eos_token_id]])
        return templates.sampled(trainer, [{"prompt": [{"role": "user", "content": message}]}])[0][0]

    result = "a"
    plain = control_tokens(run("a", "a"))
    for _ in range(25):
        message, result = (f"a{''.join(rng.choices(ordinary * 3 + tokens, k=12))}a" for tokens in (special, [*added]))
        episode = run(message, argument := "".join(rng.choices(ordinary, k=12)))
        shown = tokenizer.decode([token for token, own in zip(episode.response, episode.mask, strict=True) if not own])
        assert message in tokenizer.decode(episode.prompt.ids) and seen[-1] == argument
        assert result in shown or json.dumps(result, ensure_ascii=False) in shown
        assert control_tokens(episode) == plain


def test_a_turn_that_ends_at_an_ordinary_stop_token_is_closed(tmp_path):
    [mark] = templates.tokenizer("qwen3").encode("!")
    settings = {"tools": [templates.note], "stop_token": None, "stop_token_id": mark}
    trainer = templates.trainer(tmp_path, "qwen3", [f"{GOOD}!", "!"], **settings)
    assert trainer.processing_class.decode(templates.sampled(trainer)[0][0].response).startswith(f"{GOOD}!<|im_end|>\n")
