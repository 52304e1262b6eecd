"""`exact`, `f1` and `json`: a change of meaning lowers the score, and one of spelling alone does not."""

import json
import random
import unicodedata

import pytest

from treadle.tasks.rewards.builtin import exact, f1, json_reward

# Within each line, every answer differs from every other.
LOOKALIKES = [
    ["8", "-8", "8%", "$8", "€8", "-$8", "0.8", "80", "8²", "008", "8+"],
    ["2.71", "71.2", "271", "2/71", "2:71", "-2.71"],
    ["F", "F#", "F*", "F++"],
    ["B", "B+", "B-"],
    ["g(n)", "g'(n)", "g''(n)", "g(n!)"],
    ["x < 4", "x > 4", "x <= 4", "x != 4", "x = 4", "x = -4"],
    ["Python 3.1", "Python 3.10"],
    ["1.2.3", "1.2.30", "3.2.1"],
    ["98765432109876543210", "98765432109876543211"],
    ["दिन", "दान", "दीन"],
    ["ข้าว", "ข่าว", "ขาว"],
    ["かき", "かぎ", "きか"],
    ["中国", "国中"],
    ["мой", "мои"],
    ["año", "ano"],
    ["عَلَم", "عِلْم"],
    ["🙂", "🙁"],
]
WORDS = ["harbour", "Café", "naïve", "Straße", "озеро", "Ωμέγα", "नदी", "it's", "C++", "A-"]


@pytest.mark.parametrize("answers", LOOKALIKES, ids=lambda answers: answers[0])
@pytest.mark.parametrize("reward", [exact, f1])
def test_answers_that_look_alike_are_told_apart(reward, answers):
    full_marks = [
        (given, wanted) for given in answers for wanted in answers if reward(given, wanted) == 1
    ]
    assert full_marks == [(answer, answer) for answer in answers]


def number_text(hundredths, chance):
    value = hundredths / 100
    return chance.choice(
        [f"{value:.2f}", f"{value:,.2f}", f"{value:.4f}", f"{hundredths}e-2", repr(value)]
    )


def respelled(text, chance):
    changes = [
        str.upper,
        str.lower,
        lambda text: unicodedata.normalize("NFD", text),
        lambda text: text.replace(" ", chance.choice(["  ", "\u00a0", "\t"])),
        lambda text: text.replace("'", "\u2019").replace(" -", " \u2212"),
        lambda text: text.translate(
            {ord("0") + digit: 0xFF10 + digit for digit in range(10)}
        ),  # full-width digits
        lambda text: f"\ufeff{text}",
    ]
    for change in chance.sample(changes, 3):
        text = change(text)
    return chance.choice(["", " ", "\n"]) + text + chance.choice(["", ".", "!", "。", "\r\n"])


@pytest.mark.parametrize("reward", [exact, f1])
def test_meaning_decides_and_spelling_does_not(reward):
    chance = random.Random(0)
    for _ in range(300):
        first, second, other = chance.sample(WORDS, 3)
        hundredths = chance.randint(1, 10 ** chance.randint(1, 10)) * chance.choice([1, -1])
        answer = f"{first} {second} is {number_text(hundredths, chance)}"
        same = f"{first} {second} is {number_text(hundredths, chance)}"
        assert reward(respelled(same, chance), answer) == 1, (same, answer)

        changed = [
            f"{first} {other} is {number_text(hundredths, chance)}",
            f"{first} is {number_text(hundredths, chance)}",
            f"{first} {second} is not {number_text(hundredths, chance)}",
            f"{first} {second} is {number_text(chance.choice([-hundredths, 10 * hundredths, hundredths + 1]), chance)}",
        ]
        wrong = chance.choice(changed)
        assert reward(respelled(wrong, chance), answer) < 1, (wrong, answer)


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("8", 8.0),
        ("8.0", 8),
        ("0.3", 0.1 + 0.2),
        ("0.1", 0.10000000149011612),  # from a column of 32-bit floats
        ("0.00002", 2e-05),
        ("true", True),
        ("Total 2.5", "Total 2.50"),
        ("<answer>\n8\n</answer>", 8),
        ('{"b": "X", "a": 1.0}', {"a": 1, "b": "x"}),
        ('["a", "b"]', ["a", "b"]),
        ("['a', 'b']", ["a", "b"]),  # as a table's cell spelled it
        ("{'a': None}", {"a": None}),
    ],
)
@pytest.mark.parametrize("reward", [exact, f1])
def test_the_type_that_a_file_gave_an_answer_does_not_matter(reward, reply, answer):
    assert reward(reply, answer) == 1


def test_an_exclamation_is_no_factorial():
    assert (exact("6!", "6"), exact("6", "6!"), f1("6", "6!")) == (1, 0, pytest.approx(2 / 3))


def test_scripts_without_spaces_get_partial_credit():
    # 京, 都 and 京都 are shared. The reply has four characters and three pairs.
    assert f1("京都大学", "京都") == pytest.approx(2 * 3 / (7 + 3))
    assert 0 == f1("หมู", "น้ำแข็ง") < f1("น้ำ", "น้ำแข็ง") < f1("น้ำแข็ง", "น้ำแข็ง") == 1


def test_f1_counts_a_json_value_only_under_its_own_key():
    assert f1('{"from": "Oslo", "to": "Rome"}', {"from": "Rome", "to": "Oslo"}) == 0
    assert f1('{"from": "Rome", "to": "Bern"}', {"from": "Rome", "to": "Oslo"}) == 0.5


def test_json_is_compared_by_value():
    chance = random.Random(1)
    for _ in range(200):
        answer = {
            "name": chance.choice(WORDS),
            "size": chance.randint(2, 10**20),
            "tags": [1, 0],
            "done": True,
        }
        shuffled = dict(chance.sample(list(answer.items()), len(answer)))
        layout = {"indent": chance.choice([None, 2]), "ensure_ascii": chance.random() < 0.5}
        frame = chance.choice(["%s", "```json\n%s\n```"])
        assert json_reward(frame % json.dumps(shuffled, **layout), answer) == 1

        changes = [
            {"name": "other"},
            {"size": answer["size"] + 1},
            {"tags": [0, 1]},
            {"done": 1},
            {"more": None},
        ]
        assert (
            json_reward(frame % json.dumps(shuffled | chance.choice(changes), **layout), answer)
            == 0
        )


def test_a_key_cannot_be_given_twice():
    assert json_reward('{"a": 2, "a": 1}', {"a": 1}) == 0
