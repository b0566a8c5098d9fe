import json

import pytest

from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.decoding.answers import Choices, predicted, reference


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("3 + 4 = 7 eggs, so she has 18.", 18),
        ("It is $1,250.00 in all.", "1250"),
        ("#### Step 2\nAdd 3 and 4.\n#### 7", "3 + 4 = <<3+4=7>>7\n#### 7"),
        (r"So \boxed{\$2{,}500} after 3 days.", "#### 2,500"),
        (r"\boxed{\frac{1}{2}}", 0.5),
        ("**Answer:** 5 * 4 = 20 apples\nThat took 2 steps.", "20"),
        ("The answer is \N{MINUS SIGN}3 degrees at 6 pm.", -3),
        ("From 10-3", "3"),
        ("<think>It is 5.</think>It is 6%.", "6%"),
        ("About .5", "1/2"),
        ("**Answer:** After 3 weeks, she has **$18**.", 18),
        ("Kylar needs to pay **$64** for the 16 glasses.", 64),
        ("Here is the answer:\n\n1. She has 16 eggs.\n2. She sells 9.\n\nShe makes $18.", 18),
        ("The answer is 18 (since 16 - 7 = 9).", 18),
        (r"\boxed{3\frac12 \text{ cups}}", 3.5),
        (r"\boxed{x = 1.5 \times 10^6}", "1,500,000"),
        ("答案是-5", -5),
        ("B\n\nThat is because (A) is wrong.", "B"),
        ("The capital is Paris.\n\nB", "B"),
        ("Answer: I think it is B.", "B"),
        ("The correct option is **B**. Option C is wrong.", "B"),
        ("I think the answer is (c), not (A).", "C"),
        ("A cat can't. **Answer: B**", "b"),
        (r"\boxed{\text{D}}", "(D)"),
        ("B. Paris", "B"),
        ("The answer is a hard one: option C fits.", "C"),
        ('{"answer": "C"}', "C"),
    ],
)
def test_a_right_reply_is_found_right(reply, answer):
    assert predicted(reply, reference(answer)) == reference(answer) is not None


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("<think>It is 18.", 18),
        ("18 or so, but the answer is 19.", 18),
        ("180", 18),
        ("A dog.", "A"),
        ("", 0),
        (r"\boxed{2\sqrt{3}}", 2),
        (r"\boxed{5\pi}", 5),
    ],
)
def test_a_wrong_or_unfinished_reply_is_not(reply, answer):
    assert predicted(reply, reference(answer)) != reference(answer)


def test_a_choice_is_named_by_label_letter_index_or_text():
    listed, labelled = Choices.of(["1", "4", "red"], ""), Choices.of({"text": ["x", "y"], "label": [1, 2]}, "")
    assert [listed.letter_of(answer, "") for answer in (1, "b", "4", "red", "2")] == [*"BBBCC"]
    assert labelled.letter_of("1", "") == "A"
    for answer, words in (("1", "index of one choice and the text of another"), (3, "none of"), ("D", "none of")):
        with pytest.raises(UserError, match=words):
            listed.letter_of(answer, "")


def test_other_answers_are_not_scored():
    assert reference("Paris") is reference("between 3 and 4") is reference(r"\boxed{2^{10}}") is None


def test_gsm8ks_own_solutions_score_in_full(shared_data):
    answers = [json.loads(line)["answer"] for line in (shared_data / "chat" / "gsm8k_test.jsonl").open()]
    final = [str(int(answer.split("#### ")[1].replace(",", ""))) for answer in answers]
    assert [reference(answer) for answer in answers] == [predicted(answer, "0") for answer in answers] == final
