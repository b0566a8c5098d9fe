import gzip
import os
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from harness import tiny
from harness.chat import CHATML, write_tokenizer
from harness.commands import command, read_safetensors
from harness.ranks import on_one_rank, on_ranks
from mcore_qwen35.trainer.config.schema import sections

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_configuration_page_is_what_make_docs_writes():
    page = runpy.run_path(str(ROOT / "scripts" / "configuration_page.py"))["page"]()
    assert (ROOT / "docs" / "configuration.md").read_text() == page + "\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_each_headline_figure_is_in_the_table_that_it_links_to():
    rows = re.findall(r"^\| \[.*?\]\((\S+)#(\S+)\).*?\|(.*?)\|", PAGES[0].read_text(), re.MULTILINE)
    for page, anchor, figures in rows:
        parts = (ROOT / page).read_text().split("\n## ")
        (section,) = (
            text for text in parts if re.sub(r"[^\w\n -]", "", text).lower().replace(" ", "-").startswith(anchor)
        )
        table = "".join(line for line in section.splitlines() if line.startswith("|"))
        numbers = re.findall(r"\d+\.\d+", figures)
        assert numbers and all(number in table for number in numbers), figures
    assert len(rows) > 3


def test_the_keys_that_other_trainers_flags_become_exist():
    section = (ROOT / "docs" / "ms-swift.md").read_text().partition("## Translating flags")[2]
    ours = "".join(line.split("|")[3] for line in section.splitlines() if line[:2] == "| ")
    keys = [(section, key) for section, key in re.findall(r"`(\w+)\.(\w+)", ours) if section not in ("megatron", "ddp")]
    assert len(keys) > 30 and not [key for section, key in keys if key not in sections()[section].model_fields]


def test_the_files_that_the_contributors_guide_names_exist():
    named = re.findall(r"`([\w/]+/[\w/]*(?:\.py|\.txt|/))`", (ROOT / "CONTRIBUTING.md").read_text())
    missing = [name for name in named if not ((ROOT / name).exists() or (ROOT / "mcore_qwen35" / name).exists())]
    assert len(named) > 20 and not missing


def test_readmes_run_passes_check():
    document = yaml.safe_load(re.search(r"```yaml\n(.*?)```", PAGES[0].read_text(), re.DOTALL)[1])
    preset = document["model"]["path"].removeprefix("Qwen/")
    assert "on 32 ranks" in command("check", document, {"model": {"path": preset}}).succeeded().out


def _run_code(folder, code):
    from harness.host import join

    join()
    os.chdir(folder)
    exec(code.replace("torch.distributed.init_process_group()", ""), {})


def test_the_library_pages_code_runs(tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "library.md").read_text(), re.DOTALL)[1]
    model = tiny.write_model(tmp_path / "Qwen" / "Qwen3.5-0.8B", moe=False, layers=(tiny.GDN, tiny.ATTENTION) * 12)
    on_ranks(3, _run_code, tmp_path, code)
    assert read_safetensors(tmp_path / "out" / "hf").keys() == read_safetensors(model).keys()


def shown_commands(page):
    """Those of one process. Other tests run torchrun, the tutorial, `gpu-check`, and `check` on configs/."""
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    lines = [shlex.split(line, comments=True) for block in blocks for line in block.replace("\\\n", "").splitlines()]
    ours = [words[1:] for words in lines if words[:1] == ["mcore-qwen35"]]
    ours = [words for words in ours if words[0] != "gpu-check"]
    return [words for words in ours if not (words[0] == "check" and words[1].startswith("configs/"))]


def test_the_options_that_pages_give_gpu_check_exist():
    from mcore_qwen35.cli.main import _parser

    lines = [
        line for page in PAGES for line in re.findall(r"^mcore-qwen35 (gpu-check.*)", page.read_text(), re.MULTILINE)
    ]
    assert len([_parser().parse_args(shlex.split(line, comments=True)) for line in lines]) > 3


def _run_in(folder, words):
    from mcore_qwen35.cli.main import run_command

    del os.environ["RANK"]
    os.chdir(folder)
    return run_command(words)


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    """What the pages take for granted: a run.yaml with its model and data, trained into runs/example."""
    folder, texts = tmp_path_factory.mktemp("docs"), [{"text": f"Line {number} of a text."} for number in range(200)]
    model = tiny.write_model(folder / "model", vocab_size=300, moe=False)
    write_tokenizer(model, [row["text"] for row in texts], 300, CHATML)
    (folder / "web").mkdir()
    (folder / "web" / "a.jsonl.gz").write_bytes(gzip.compress(tiny.write_rows(folder / "a.jsonl", texts).read_bytes()))
    tiny.write_rows(folder / "held_out.jsonl", texts[-2:])
    (folder / "configs").symlink_to(ROOT / "configs")
    document = {
        "model": {"path": "model"},
        "cluster": {"device": "h100"},
        "data": {"train": "a.jsonl", "seq_length": 64},
        "train": {"train_iters": 1, "global_batch_size": 1},
        "generate": {"prompts": "a.jsonl", "limit": 2, "max_new_tokens": 4},
        "output": {"dir": "runs/example"},
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(document))
    assert on_one_rank(_run_in, folder, ["train", "run.yaml"]) == 0
    return folder


@pytest.mark.parametrize(
    "page", [page for page in PAGES if shown_commands(page) and page.stem != "tutorial"], ids=lambda page: page.name
)
def test_the_commands_that_a_page_shows_run(page, workplace, tmp_path):
    shutil.copytree(workplace, tmp_path, symlinks=True, dirs_exist_ok=True)
    for words in shown_commands(page):
        if words[0] == "train" and not any(word.startswith("output.dir=") for word in words):
            shutil.rmtree(tmp_path / "runs" / "example")  # the page shows a first run
        # No untrained head reaches a page's threshold.
        expected = int(any(word.startswith("eval.min_") for word in words))
        assert on_one_rank(_run_in, tmp_path, words) == expected, words
