import csv
import gzip
import io
import json
import re

import pytest

from harness.tiny import write_rows
from mcore_qwen35 import UserError
from mcore_qwen35.trainer.config.loading import load_config, validate_config
from mcore_qwen35.trainer.data.readers import json_records, streams

ROWS = [
    {"question": 'Say "a, b; c"', "answer": "Zwölf\n\nlines 猫"},
    {"question": "007", "answer": "1.50"},
    {"question": "NA", "answer": "[null]"},
]
EXPECTED = [
    f"<|im_start|>user\n{row['question']}<|im_end|>\n<|im_start|>assistant\n«{row['answer']}<|im_end|>»\n"
    for row in ROWS
]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


def table(delimiter=",", header=("question", "answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


SAVED = {
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2, ensure_ascii=False).encode("utf-16"),
    "lines.json": JSONL,
    "array.jsonl": json.dumps(ROWS, indent=1),
    "packed.jsonl.gz": gzip.compress(JSONL.encode("utf-8-sig")),
    "plain.csv": table(),
    "excel.CSV": ("sep=;\n" + table(";", (" Question", "ANSWER")) + ";\n\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "titled.tsv": ("Questions, with answers\n\n" + table("\t")).encode("utf-16"),
    "packed.csv.gz": gzip.compress(table().encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_kind_of_file_gives_the_same_samples(data, marked, tmp_path, name):
    assert marked(data(train=write(tmp_path / name, SAVED[name])).train) == EXPECTED


def test_glob_reads_its_files_in_order_and_sees_a_new_one(data, marked, tmp_path):
    write_rows(tmp_path / "part-b.jsonl", ROWS[1:2])
    write_rows(tmp_path / "part-a.jsonl", ROWS[:1])
    assert marked(data(train=tmp_path / "part-*").train) == EXPECTED[:2]
    write(tmp_path / "part-c.json", json.dumps(ROWS[2:]))
    assert marked(data(train=tmp_path / "part-*").train) == EXPECTED
    write(tmp_path / "part-d.txt", "Plain text")
    with pytest.raises(UserError, match="part-d.txt: this file holds text, and those before it conversations"):
        data(train=tmp_path / "part-*")


def test_parquet_adds_no_argument_of_one_tool_call_to_another(data, tmp_path, shared_data):
    import pyarrow
    from pyarrow import parquet

    def row(arguments):
        reply = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
        return {"messages": [{"role": "user", "content": "Go"}, reply]}

    rows, template = [row({"city": "Oslo"}), row({"days": 2})], shared_data / "templates" / "qwen3_5_think.jinja"
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    files = (tmp_path / "rows.parquet", write_rows(tmp_path / "rows.jsonl", rows))
    assert len({data(train=path, chat_template=template).digest for path in files}) == 1


def test_hugging_face_datasets_are_read_by_subset_and_split(data, marked, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    splits = {"train": datasets.Dataset.from_list(ROWS[:2]), "test": datasets.Dataset.from_list(ROWS[2:])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    for name, split in splits.items():
        split.to_parquet(tmp_path / "clone" / "main" / f"{name}.parquet")
        splits["test"].to_parquet(tmp_path / "clone" / "other" / f"{name}.parquet")
    card = "---\nconfigs:\n- config_name: main\n  data_dir: main\n- config_name: other\n  data_dir: other\n---\n"
    (tmp_path / "clone" / "README.md").write_text(card)
    load, asked = datasets.load_dataset, []

    def from_clone(name, subset, **options):
        asked.append((name, options))
        return load(str(tmp_path / "clone"), subset)

    def check(source):
        made = data(train=source, valid=source | {"split": "test"})
        assert (marked(made.train), marked(made.valid["valid"])) == (EXPECTED[:2], EXPECTED[2:])

    check({"path": tmp_path / "saved"})
    check({"path": tmp_path / "clone", "subset": "main"})
    with pytest.raises(UserError, match="has no split validation. Set its `split` to one of train, test"):
        data(train=tmp_path / "saved", valid=tmp_path / "saved")
    monkeypatch.setattr(datasets, "load_dataset", from_clone)
    for _ in range(2):
        check({"path": "hf://owner/name@v1", "subset": "main"})
    assert asked == [("owner/name", {"revision": "v1"})] * 2  # a split each, and then from the cache


BROKEN = {
    "comma.json": ('[\n{"text": "a"},\n{"text": "b"}\n{"text": "c"}]', "line 4: not valid JSON"),
    "inner.json": ('[\n{"text": "a"},\n{\n"text" "b"}\n]', "line 4: not valid JSON"),
    "cut.json": ('[{"text": "a"},\n', "line 2: not valid JSON"),
    "strings.json": ('[{"text": "a"},\n"a"]', "row 2: each row must be one JSON object"),
    "long.json": ('[{"text": "a"},\n{"text": "' + "b" * 3000 + '"}]', "past the limit"),
    "long.jsonl": ('{"text": "a"}\n{"text": "' + "b" * 300 + '"}', "line 2: the row is longer than the limit"),
    "ragged.csv": ('question,answer\n"a\nb",c\nd,e,f\n', "line 4: the row has 3 cells and the header names 2"),
    "quote.csv": ('question,answer\na,b\nc,"d\ne,f\n', "line 3: not valid CSV"),
    "twice.csv": ("question,answer,answer\na,b,c\n", "line 1: two columns are named answer"),
    "windows.csv": ("question,answer\na,b\nc,café\n".encode("cp1252"), "line 3: this is not UTF-8"),
    "header.csv": ("question,answer\n", "is empty"),
    "both.csv": ("question,answer,text\na,b,c\n", "line 2: the row has both"),
    "first.jsonl": (
        '{"input": "a", "output": "b"}\n{"instruction": "c", "input": "a", "output": "b"}',
        "line 2: the row is alpaca",
    ),
    "bare.jsonl": (JSONL.encode("utf-16-le"), "line 1: .*Save it as UTF-8"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "ended before"),
    "text.parquet": (JSONL, "as Parquet"),
    "sheet.xlsx": ("PK", "must end in one of"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_file_is_named_with_its_line(data, tmp_path, monkeypatch, name):
    monkeypatch.setattr(streams, "MAX_ROW_CHARACTERS", 200)
    monkeypatch.setattr(json_records, "MAX_WHOLE_CHARACTERS", 2000)
    with pytest.raises(UserError, match=f"{name}.*{BROKEN[name][1]}"):
        data(train=write(tmp_path / name, BROKEN[name][0]))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"wieght": 1}, "Unknown key data.train[0].wieght. Did you mean weight?"),
        ({"columns": {"promt": "q"}}, "Unknown key data.train[0].columns.promt. Did you mean prompt?"),
        ({"weight": 0}, "data.train[0].weight is 0: it must be greater than 0"),
        ({"format": "text"}, "line 1: the row doesn't fit the source's format: text; it has question, answer"),
        ({"columns": {"system": "sytem"}}, "no row has the column sytem"),
        ({"split": "train"}, "is no Hugging Face dataset"),
        ({"path": "nowhere/*.jsonl"}, "nowhere/*.jsonl matches no file"),
        ({"path": None}, "data.train[0].path is missing"),
    ],
)
def test_mistake_in_a_source_is_named(data, tmp_path, source, message):
    with pytest.raises(UserError, match=re.escape(message)):
        data(train=[{"path": write(tmp_path / "rows.jsonl", JSONL), **source}])


def test_sources_are_overridden_whole_and_written_back_as_given(tmp_path):
    path = write(tmp_path / "run.yaml", "model: {path: qwen3.5-0.8b}\n")
    config = load_config(
        path, ["data.train=[{path: a, weight: 2}, 'hf://b/c']", "data.valid=d/*.csv", "data.split=9,1"]
    )
    written = config.model_dump(mode="json")
    assert written["data"]["train"] == [{"path": "a", "weight": 2}, {"path": "hf://b/c"}]
    assert written["data"]["valid"] == "d/*.csv" and validate_config(written) == config
    with pytest.raises(UserError, match="sources are replaced whole"):
        load_config(path, ["data.train.0.weight=2"])
