import json

import pytest
from datasets import Dataset

from hf_ppo_ext.cli.prompt_files import RowStream, read_prompt_file

ROWS = [
    {"prompt": "NA", "answer": "007"},
    {"prompt": "007", "answer": "1.50"},
    {"prompt": 'é, "x"; y', "answer": "null"},
]
CSV = 'prompt,answer\nNA,007\n007,1.50\n"é, ""x""; y",null\n'
SEMICOLONS = 'Prompt ;answer\nNA;007\n;\n007;1.50\n\n"é, ""x""; y";null\n;\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_prompt_file(tmp_path / name))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CSV),
        ("spreadsheet.CSV", "\ufeff" + SEMICOLONS.replace("\n", "\r\n")),
        ("title.csv", "sep=;\nMy prompts, 2026;\n\n" + SEMICOLONS),
        ("trailing.csv", CSV.replace("\n", ",,\n")),
        ("pasted.csv", "```csv\n" + CSV.replace("NA,007", "NA , 007 ") + "```\n"),
        ("old-mac.csv", CSV.replace("\n", "\r")),
        ("tabs.tsv", 'PROMPT\tanswer\nNA\t007\n007\t1.50\né, "x"; y\tnull'),
        ("clean.jsonl", JSONL),
        ("windows.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n\r\n").replace('"prompt"', '"Prompt"')),
        ("list.json", "\ufeff" + json.dumps(ROWS, indent=2)),
    ],
)
def test_files_read_like_a_clean_one(name, content, tmp_path):
    assert read(tmp_path, name, content) == ROWS


def test_text_parquet_chats_and_dates(tmp_path):
    assert read(tmp_path, "a.txt", "\ufeffNA \r\n\r\n  \r\n007, x\r\n") == [{"prompt": "NA"}, {"prompt": "007, x"}]
    Dataset.from_list(ROWS).to_parquet(tmp_path / "a.parquet")
    assert read_prompt_file(tmp_path / "a.parquet") == ROWS
    for row in (
        {"prompt": [{"role": "user", "content": "NA"}], "answer": 3},
        {"prompt": "2024-01-02", "answer": "2024-01-03"},
    ):
        assert read(tmp_path, "a.jsonl", json.dumps(row)) == [row]


def test_late_keys_and_rows_that_mention_prompts(tmp_path):
    late = {"prompt": "y", "answer": 2.5, "hint": "z"}
    assert read(tmp_path, "a.jsonl", '{"prompt": "x", "answer": 1}\n' * 1500 + json.dumps(late))[-1] == late
    assert read(tmp_path, "a.tsv", "prompt\nmodel, prompt, seed\n") == [{"prompt": "model, prompt, seed"}]


def test_json_values_arrive_as_written(tmp_path):
    answers = [4, 0.5, {"a": 1}, {"b": 2}, "007", "[1]", "", 2**70, 0.1 + 0.2, False, None, [1, "x"]]
    chat = [{"role": "user", "content": "x"}, {"role": "tool", "content": "y", "name": "z"}]
    rows = [{"prompt": chat if row % 2 else "x", "answer": answer} for row, answer in enumerate(answers)]
    lines = [json.dumps(row) for row in rows]
    assert list(map(json.dumps, read(tmp_path, "a.jsonl", "\n".join(lines).replace("prompt", "Prompt")))) == lines
    assert list(RowStream(read_prompt_file(tmp_path / "a.jsonl"))) == rows


@pytest.mark.parametrize("suffix", [".txt", ".parquet"])
def test_a_files_name_is_no_pattern(suffix, tmp_path):
    names = ["p1", "p[1]", "prompts [v2]", "p*"]
    for name in names:
        if suffix == ".txt":
            (tmp_path / f"{name}.txt").write_text(name)
        else:
            with (tmp_path / f"{name}.parquet").open("wb") as file:
                Dataset.from_dict({"prompt": [name]}).to_parquet(file)
    assert [list(read_prompt_file(tmp_path / (name + suffix))) for name in names] == [[{"prompt": n}] for n in names]


def test_a_changed_file_is_read_again(tmp_path):
    assert [read(tmp_path, "a.csv", f"prompt\n{text}\n")[0]["prompt"] for text in "ab"] == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "question,answer\nx,y\n", "`prompt` column"),
        ("a.csv", "prompt\nHello, world\n", "line 2 has 2 cells.*double quotes"),
        ("a.csv", 'prompt,answer\n"open,1\nnext,2\n', "quote"),
        ("a.csv", "prompt,\nHello, world\n", "line 2 has 2 cells"),
        ("a.csv", "prompt,Prompt\nx,y\n", "twice"),
        ("a.csv", "prompt,answer\n,3\n", "no prompt"),
        ("a.csv", "prompt\n", "no prompts"),
        ("a.csv", CSV.encode("cp1252"), "UTF-8"),
        ("a.txt", "x\n".encode("utf-16"), "UTF-8"),
        ("a.txt", "", "empty"),
        ("a.jsonl", '{"prompt": "x"}\n{"prompt": x}\n', "line 2"),
        ("a.jsonl", '{"prompt": 7}\n', "text"),
        ("a.jsonl", '{"text": "x"}\n', "`prompt` column"),
        ("a.xlsx", "x", "not one of"),
    ],
)
def test_ambiguous_files_name_the_file_and_cause(name, content, cause, tmp_path):
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        read(tmp_path, name, content)


def test_a_quoted_cell_keeps_its_spaces(tmp_path):
    text = 'prompt,answer\r\n"def f():\r\n    ", " 4"\r\n  plain ,"say ""a"" "\r\n'
    expected = [{"prompt": "def f():\n    ", "answer": " 4"}, {"prompt": "plain", "answer": 'say "a" '}]
    assert read(tmp_path, "a.csv", text) == expected


@pytest.mark.parametrize("text", ['prompt\n"Hi\nb\nc 5"\nd\n', 'prompt\tanswer\n"Hi\t1\nb\t2\nc 5"\t3\nd\t4\n'])
def test_quotes_that_may_swallow_rows_of_a_tsv_are_refused(text, tmp_path):
    with pytest.raises(ValueError, match="the quote in line 2 may open one cell"):
        read(tmp_path, "a.tsv", text)
    assert read(tmp_path, "a.tsv", 'prompt\tanswer\n"two\nlines"\t1\n') == [{"prompt": "two\nlines", "answer": "1"}]


def test_an_error_names_the_line_and_stays_short(tmp_path):
    with pytest.raises(ValueError, match="line 7 has no prompt") as raised:
        read(tmp_path, "a.csv", f'Title\n\nprompt,answer\n"two\nlines",1\n\n,{"x" * 5000}\n')
    assert len(str(raised.value)) < 500
