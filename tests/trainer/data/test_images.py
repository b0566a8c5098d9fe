"""Images in data: each way to write and to save one, and each way to get it wrong."""

import base64
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from harness.chat import CHATML, documents, opened, write_tokenizer
from harness.pictures import picture, write_seeing_model
from harness.tiny import write_rows
from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.data.images import files as image_files

MARKS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
START, PAD, END = 300, 301, 302


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from tokenizers import Tokenizer

    folder = write_seeing_model(tmp_path_factory.mktemp("model"), "qwen3.5-dense", PAD, vocab_size=304)
    write_tokenizer(folder, ["What is this? A cat, and a dog beside it. Which is larger? The second one."], 300, CHATML)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(MARKS)
    assert [tokenizer.token_to_id(mark) for mark in MARKS] == [START, PAD, END]
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def read(model, tmp_path):
    """`read(*rows)`: each document's tokens and labels, and each image's start, grid and patches."""
    picture(12, 8).save(tmp_path / "a.png")
    picture(4, 8, seed=1).save(tmp_path / "b.png")

    def read(*rows, train=None, **data):
        samples = opened(model, tmp_path, train=str(train or write_rows(tmp_path / "rows.jsonl", rows)), **data).train
        images = [image for row in samples.batch(range(len(samples))).images for image in row]
        return documents(samples), [(image.start, image.grid, image.patches().tolist()) for image in images]

    return read


def asking(content, **columns):
    return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "A cat"}], **columns}


def with_part(**part):
    return asking([part, {"type": "text", "text": "What is this?"}])


def test_tokens_and_patches_are_those_of_the_template_and_the_processor(read, model, tmp_path, shared_data):
    from transformers import AutoTokenizer, Qwen2VLImageProcessorPil

    template, options = shared_data / "templates" / "qwen3_5_think.jinja", {"add_vision_id": True}
    parts = [{"type": "image", "image": "a.png"}, {"type": "text", "text": " or "}, {"type": "image", "image": "b.png"}]
    row = asking(parts, chat_template_kwargs=options)
    ((tokens, labels),), images = read(row, chat_template=str(template))
    tokenizer = AutoTokenizer.from_pretrained(model)
    text = tokenizer.apply_chat_template(row["messages"], chat_template=template.read_text(), tokenize=False, **options)
    before, between, after = text.split(MARKS[1])
    assert "Picture 2" in between
    assert tokens == tokenizer(before + MARKS[1] * 6 + between + MARKS[1] * 2 + after)["input_ids"]
    assert tokenizer.decode([label for label in labels if label != -100]).endswith("A cat<|im_end|>")
    files = [Image.open(tmp_path / name) for name in ("a.png", "b.png")]
    theirs = Qwen2VLImageProcessorPil.from_pretrained(model)(files, return_tensors="np")["pixel_values"]
    assert images[0][2] + images[1][2] == theirs.tolist()
    assert [(tokens[start - 1], grid) for start, grid, _ in images] == [(START, (2, 3)), (START, (2, 1))]


def test_every_way_to_name_an_image_gives_the_same_sample(read, tmp_path, monkeypatch):
    import pyarrow
    from pyarrow import parquet

    expected, path = read(with_part(type="image", image="a.png")), tmp_path / "a.png"
    (tmp_path / "other" / "a b").mkdir(parents=True)
    shutil.copy(path, tmp_path / "other" / "a b" / "é.png")
    monkeypatch.chdir(tmp_path / "other")
    encoded = "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
    for row in (
        with_part(image=str(path)),
        with_part(type="image", path="a b/é.png"),
        with_part(type="image", url="other\\a b\\é.png"),
        with_part(type="image_url", image_url={"url": (tmp_path / "other" / "a b" / "é.png").as_uri()}),
        with_part(type="input_image", image_url=encoded),
        with_part(type="image") | {"images": ["a.png"]},
        asking("<image>What is this?", images=[{"path": "a.png", "bytes": None}]),
        asking("".join(MARKS) + "What is this?", Image="a.png"),
        {"question": "What is this?", "answer": "A cat", "image_path": "a.png"},
        {"messages": [{"role": "user", "content": "What is this?", "images": ["a.png"]}, asking("")["messages"][1]]},
        {"input_ids": expected[0][0][0], "labels": expected[0][0][1], "images": '["a.png"]'},
    ):
        assert read(row) == expected, row
    assert read(asking("<image>What is this?", images="é.png"), image_dir="a b") == expected
    held = asking("<image>What is this?", images=[{"bytes": path.read_bytes(), "path": "gone.png"}])
    parquet.write_table(pyarrow.Table.from_pylist([held]), tmp_path / "rows.parquet")
    assert read(train=tmp_path / "rows.parquet") == expected


@pytest.mark.parametrize("listed", [False, True])
def test_a_datasets_images_are_read_and_refused_as_files_are(read, tmp_path, listed):
    datasets = pytest.importorskip("datasets")

    def dataset(name, content):
        image, feature = {"bytes": content, "path": None}, datasets.Image()
        rows = datasets.Dataset.from_list(
            [{"question": "What is this?", "answer": "A cat", "image": [image] if listed else image}]
        )
        rows.cast_column("image", datasets.List(feature) if listed else feature).save_to_disk(tmp_path / name)
        return tmp_path / name

    assert read(train=dataset("whole", (tmp_path / "a.png").read_bytes())) == read(with_part(image="a.png"))
    with pytest.raises(UserError, match="row 1: the image that the row holds is damaged"):
        read(train=dataset("cut", saved(picture(64, 64), "JPEG")[:1500]))


def test_a_text_row_is_refused_only_if_it_marks_a_place_for_its_image(read):
    assert read({"text": "A cat", "image": "a.png"}) == read({"text": "A cat"})
    with pytest.raises(UserError, match="line 1: .*`image`, and text rows take no image"):
        read({"text": "<image>A cat", "image": "a.png"})
    assert read({"text": "<image>A cat", "image": "a.png"}, images=False)[1] == []


def saved(image, kind, **options):
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


def test_every_way_to_save_an_image_gives_the_same_pixels():
    def seen(content):
        return np.asarray(image_files.ImageFile("here", content).decoded(content))

    colours = np.array(picture(12, 8))
    colours[:2] = 255
    plain, grey, turned = Image.fromarray(colours), Image.fromarray(colours).convert("L"), Image.Exif()
    turned[0x0112] = 6  # to be shown a quarter turn clockwise
    clear = np.dstack([colours, np.full((8, 12), 255, np.uint8)])
    clear[:2] = 0
    for content in (
        saved(plain.rotate(90, expand=True), "PNG", exif=turned),
        saved(plain.rotate(90, expand=True), "TIFF", exif=turned),
        saved(plain.convert("CMYK"), "TIFF"),
        saved(Image.fromarray(clear), "PNG"),
        saved(plain.quantize(256), "PNG"),
        saved(plain.quantize(256), "GIF", save_all=True, append_images=[grey]),
        saved(plain, "WEBP", lossless=True),
        saved(plain, "BMP"),
    ):
        assert (seen(content) == colours).all()
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    for content in (saved(deep, "PNG"), saved(deep, "TIFF"), saved(grey.convert("LA"), "PNG")):
        assert (seen(content) == np.asarray(grey)[..., None]).all()


def test_a_tag_in_a_row_with_no_images_stays_text(read, model):
    from transformers import AutoTokenizer

    samples, images = read(asking("<image>", images=["a.png"]), asking("What is <image> in SVG?"))
    assert len(images) == 1 and "What is <image> in SVG?" in AutoTokenizer.from_pretrained(model).decode(samples[1][0])


def test_each_turns_sample_has_the_images_so_far(read):
    row = {"messages": asking("<image>")["messages"] * 2, "images": ["a.png", "b.png"]}
    assert [grid for _, grid, _ in read(row, supervised_turns="each")[1]] == [(2, 3), (2, 3), (2, 1)]


def test_truncation_never_cuts_an_image_and_packing_moves_it(read):
    rows = [{"input_ids": [1, 2, 3]}, {"input_ids": [4, PAD, 5, 6, PAD, 7], "images": ["b.png", "a.png"]}]
    samples, images = read(*rows, seq_length=8, packing=True, too_long="truncate")
    assert samples[1] == ([4, PAD, PAD, 5, 6], [4, -100, -100, 5, 6])
    assert [image[:2] for image in images] == [(4, (2, 1))]


def test_max_pixels_scales_down_and_false_reads_the_text_alone(read):
    assert read(with_part(image="a.png"), image_max_pixels=32)[1][0][1] == (1, 1)
    assert read(asking("A", image="https://example.invalid/a.png"), images=False) == read(asking("A"))


def test_an_image_that_changes_after_the_cache_is_made_is_named(read, tmp_path):
    read(with_part(image="a.png"))
    picture(8, 8).save(tmp_path / "a.png")
    with pytest.raises(UserError, match="line 1: the image .*a.png has changed since the data was prepared"):
        read(train=tmp_path / "rows.jsonl")


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (with_part(image="gone.png"), "gone.png is no file in .* set data.image_dir"),
        (with_part(image="."), "is no file"),
        (with_part(image="https://example.invalid/a.png"), "is a URL, and nothing is fetched"),
        (with_part(image="rows.jsonl"), "is none of JPEG, PNG"),
        (with_part(image="cut.jpg"), "cut.jpg is damaged"),
        (with_part(image="huge.png"), "is 9000 x 9000, more than the limit of 80,000,000 pixels"),
        (with_part(image="long.png"), "is 402 x 2, past the limit of 200 to 1"),
        (with_part(image="floats.tif"), "holds floats"),
        (with_part(image="integers.tif"), "32-bit integers"),
        (with_part(image="file://[a.png"), "is no file"),
        (with_part(image="iVBORw0KGgoAAAANSUhEUg"), "is no file"),
        (asking("<video>", videos=["a.mp4"]), "`videos`"),
        (
            {"messages": [{"role": "user", "content": "<image>", "images": ["a.png", "b.png"]}]},
            "message 1 has 2 images",
        ),
        (with_part(image="heavy.png"), "larger than the limit of 256 MiB"),
        (with_part(image=7), "must be given by its path"),
        (with_part(type="image"), "has 0 images but 1 placeholder"),
        (with_part(image="a.png") | {"images": ["b.png"]}, "or all of them in `images`"),
        (asking("<image><image>", images=["a.png"]), "has 1 image but 2 placeholders"),
        (asking("Which?", images=["a.png", "b.png"]), "has 2 images but 0 placeholders"),
        (asking("<image>", images=[]), "has 0 images but 1 placeholder"),
        (asking("<|image_pad|>"), "has no image but 1 placeholder"),
        ({"input_ids": [1, PAD, PAD, 2], "images": ["a.png"]}, "has 1 image, of 6 tokens, but 2 placeholders"),
        ({"input_ids": [PAD, 1, PAD], "images": ["b.png"]}, "an unbroken run"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_image_is_named_with_its_row(read, tmp_path, row, words):
    (tmp_path / "cut.jpg").write_bytes(saved(picture(64, 64), "JPEG")[:1500])
    picture(402, 2).save(tmp_path / "long.png")
    picture(4, 4).convert("F").save(tmp_path / "floats.tif")
    picture(4, 4).convert("I").save(tmp_path / "integers.tif")
    with (tmp_path / "heavy.png").open("wb") as sparse:
        sparse.truncate(2**28 + 1)
    if "huge" in json.dumps(row):
        Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: .*{words}"):
        read({"input_ids": [1, 2]} if "input_ids" in row else asking("A"), row)


def test_a_model_with_no_tower_is_named(model_folder, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1, 2], "images": ["a.png"]}])
    with pytest.raises(UserError, match="line 1: the row has an image, but the model has no vision tower"):
        opened(model_folder(), tmp_path, train=str(rows))
