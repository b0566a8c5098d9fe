import random

import pytest

from harness.ranks import on_one_rank
from mcore_qwen35 import Layout, Placement, UserError
from mcore_qwen35.layout.placement import EMBEDDING, HIDDEN, MTP_HIDDEN, OUTPUT
from mcore_qwen35.layout.schedule import choose_group_size


@pytest.mark.parametrize(
    "written",
    [
        "Ett|tt|mL",
        "E t*2 | t * 2 | m L",
        "E,t,t|(t)*2,|m,L",
        "E(tt|)*2mL",
        "E((t)*2|)*2\n mL",
        [["embedding", "decoder", "decoder"], ["Decoder", " decoder"], ["mtp", "loss"]],
    ],
    ids=str,
)
def test_spellings_of_one_layout(written):
    assert Layout.parse(written) == Layout(("Ett", "tt", "mL"), 3)


def test_the_397b_layouts():
    balanced, interleaved = Layout.parse("Et*8|(t*9|)*4t*8|t*8|mL", 8, 60), Layout.parse("E(|tt)*30,|mL", 8, 60)
    assert [stage.count("t") for stage in balanced.stages] == [8, 9, 9, 9, 9, 8, 8, 0]
    assert (interleaved.vp_size, interleaved.stages[:2], interleaved.stages[-1]) == (4, ("E", "tt"), "mL")


@pytest.mark.parametrize(
    ("layers", "pp", "expected"),
    [(4, 1, "Et*4mL"), (8, 3, "Et*3|t*3|ttmL"), (2, 4, "Et|t||mL"), (60, 2, "Et*30|t*30mL")],
)
def test_even_split(layers, pp, expected):
    assert str(Layout.even(layers, pp, mtp=True)) == expected


@pytest.mark.parametrize(
    ("written", "pp", "problem", "pointed_at"),
    [
        ("Ett|ttt|mL", 3, "5 decoder layers (t), but the model has 4", 6),
        ("Ett|t|mL", 3, "3 decoder layers", 4),
        ("Ett|tm|tL", 3, "follows m", 7),
        ("tEt|tt|mL", 3, "must begin with E", 0),
        ("Ett|tt|Lm", 3, "must end with L", 8),
        ("Ett|tt|mL|", 4, "must end with L", 9),
        ("Ett|ttm|mL", 3, "appears 2 times", 8),
        ("Ett|tt|L", 3, "no m", 7),
        ("Ett|tt|mL", 2, "3 stages are not a multiple", None),
        ("Ett|tt|mL", 1, "pipeline_model_parallel_size is 1", 3),
        ("Ett|ttm||L", 2, "last chunk", 6),
    ],
)
def test_wrong_layout_is_pointed_at_and_a_working_one_offered(written, pp, problem, pointed_at):
    with pytest.raises(UserError) as caught:
        Layout.parse(written, pp, num_layers=4, mtp=True)
    lines = str(caught.value).splitlines()
    assert problem in lines[0]
    assert pointed_at is None or lines[2] == "  " + " " * pointed_at + "^"
    assert Layout.parse(lines[-1].split('"')[1], pp, num_layers=4, mtp=True).pp_size == pp


@pytest.mark.parametrize(
    ("written", "problem"),
    [
        ("Ett|tx|mL", "unknown symbol 'x'"),
        ("E(tt|tt|mL", "never closed"),
        ("Ett)|mL", "closes no"),
        ("Et*|mL", "count"),
        ("", "must begin with E"),
        ("Et*999999999999999999999mL", "limit of 4096"),
        ("E(((t*999)*999)*999)*999mL", "limit of 4096"),
        ("t" * 100_000, "limit of 65536"),
        ([["embeding"]], "Did you mean embedding"),
        (["embedding", "loss"], "must be a list"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_malformed_layout_is_refused(written, problem):
    with pytest.raises(UserError, match=problem):
        Layout.parse(written)


def megatron_verdicts(cases):
    from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout

    verdicts = []
    for text, pp in cases:
        try:
            layout = PipelineParallelLayerLayout(text, pp)
            layout.validate_layer_layout(num_layers=3, mtp_num_layers=1)
            verdicts.append([[[kind.name for kind in chunk] for chunk in rank] for rank in layout.layout])
        except AssertionError:
            verdicts.append(None)
    return verdicts


@pytest.mark.versions
def test_we_accept_what_megatron_accepts_and_put_stages_on_the_same_ranks():
    generator, cases = random.Random(0), []
    for _ in range(600):
        middle = [*"tttm"] if generator.random() < 0.8 else generator.sample("tttm", 4)
        for _ in range(generator.randrange(8)):
            middle.insert(generator.randrange(len(middle) + 1), "|")
        cases.append((f"E{''.join(middle)}L".replace("ttt", "t*3"), generator.randint(2, 4)))
    verdicts = on_one_rank(megatron_verdicts, cases)
    assert 50 < sum(map(bool, verdicts)) < 550
    for (text, pp), verdict in zip(cases, verdicts, strict=True):
        try:
            lists = Layout.parse(text, pp, 3, True).as_lists()
        except UserError:
            assert verdict is None, text
        else:
            assert [lists[rank::pp] for rank in range(pp)] == verdict, text


def placed(text, pp=None, **options):
    return Placement(Layout.parse(text, pp), **options)


def test_final_norm_is_with_the_last_decoder_layer_only_when_the_head_reads_it():
    assert [stage.has_final_norm for stage in placed("Ett|tt||m|L").stages] == [False, True, False, False, False]
    assert [stage.has_final_norm for stage in placed("Ett|tt|L").stages] == [False, False, True]


def test_two_tensors_cross_only_between_the_head_and_the_loss():
    both = (HIDDEN, MTP_HIDDEN)
    assert [stage.sends for stage in placed("E|tt|m||L").stages] == [(HIDDEN,), (HIDDEN,), both, both, ()]


@pytest.mark.parametrize(
    ("text", "pp", "tied", "copies", "ranks"),
    [
        ("Ett|tt|m|L", 4, False, [(0, EMBEDDING), (2, EMBEDDING)], [0, 2]),
        ("Ett|tt|m|L", 4, True, [(0, EMBEDDING), (2, EMBEDDING), (3, OUTPUT)], [0, 2, 3]),
        ("Ett|tt|mL", 3, True, [(0, EMBEDDING), (2, EMBEDDING)], [0, 2]),
        ("Ett|tt|m|L", 2, False, [(0, EMBEDDING), (2, EMBEDDING)], [0]),
        ("Ett|ttL", 2, True, [(0, EMBEDDING), (1, OUTPUT)], [0, 1]),
    ],
)
def test_who_holds_the_embedding(text, pp, tied, copies, ranks):
    placement = placed(text, pp, tied_embeddings=tied)
    assert [(copy.stage.index, copy.parameter) for copy in placement.replicas[EMBEDDING]] == copies
    assert placement.ranks_holding(EMBEDDING) == ranks


def test_nothing_is_replicated_on_one_stage_or_untied_without_the_head():
    assert placed("EttmL", tied_embeddings=True).replicas == placed("Et|tL").replicas == {}


def test_only_stages_from_the_head_on_run_backward_behind_a_frozen_trunk():
    stages = placed("Ett|tt|m|L", frozen_trunk=True).stages
    assert [(stage.runs_backward, stage.returns_gradient) for stage in stages] == [(False, False)] * 2 + [
        (True, False),
        (True, True),
    ]


@pytest.mark.parametrize(("microbatches", "pp", "size"), [(8, 4, 4), (5, 3, 5), (7, 3, 4), (9, 4, 5), (3, 3, 3)])
def test_group_size_is_the_smallest_that_leaves_no_short_group(microbatches, pp, size):
    assert choose_group_size(microbatches, pp) == size


def test_a_layout_without_m_gets_one_on_its_last_stage():
    plain, split = Layout.parse("Ett|tL"), Layout.parse("Et|m|L")
    assert not plain.has_mtp and split.has_mtp
    assert (str(plain.with_mtp()), str(split.with_mtp())) == ("Ett|tmL", "Et|m|L")
