# ruff: noqa: RUF001 (characters that look like others are the point)
import random
from fractions import Fraction

import pytest

from treadle.errors import UserError
from treadle.tasks.data.examples import Example
from treadle.tasks.data.rows import Row
from treadle.tasks.rewards.builtin import math
from treadle.tasks.rewards.mathematics.grading import read_references
from treadle.tasks.rewards.row_checks import check_math_answers

# Each line holds spellings of one answer, and no two lines hold the same answer.
ANSWERS = [
    [
        "3",
        "3.0",
        "three",
        r"\frac{6}{2}",
        r"\sqrt{9}",
        "３",
        "3 apples",
        "x = 3",
        r"\text{3}",
        r"\log_2 8",
        "+3",
    ],
    ["-3", "−3", "negative 3", "minus three", r"-\$3", r"\frac{-6}{2}"],
    [
        "3 million",
        "3,000,000",
        "3e6",
        r"3 \times 10^6",
        "3 x 10^6",
        "three million",
        r"3\text{ million}",
        "300万",
    ],
    [
        "3.5 billion",
        "3 500 000 000",
        r"3{,}500{,}000{,}000",
        "$3.5B",
        "3.5bn",
        "3.500.000.000",
        "3 1/2 billion",
    ],
    [
        "3 sqrt(5)",
        r"3\sqrt{5}",
        "3√5",
        "3*sqrt(5)",
        r"\sqrt{45}",
        "3 times the square root of 5",
        "3 root 5",
    ],
    ["3 pi", r"3\pi", "3π", "3*pi", r"\pi \cdot 3", "3pi"],
    ["3 dozen", "36", "thirty-six", "6 squared", "6²", "6**2", "6^2", "4(9)"],
    ["3 1/4", "3¼", r"3\frac{1}{4}", "13/4", "3.25", "three and a quarter", r"\dfrac{13}4"],
    ["-3 1/4", "-3.25", r"-3\tfrac14"],
    [
        "3/4",
        ".75",
        "three quarters",
        "75%",
        r"75\%",
        "75 percent",
        "3 out of 4",
        "0,75",
        "3 fourths",
    ],
    ["0.75%", "0.0075"],
    ["3e-9", "0.000000003", r"3 \cdot 10^{-9}", "3×10⁻⁹", "3*10^-9", "3E-09"],
    ["4e-9", r"\frac{1}{250000000}"],
    ["0", "zero", "0.0", "-0"],
    ["2^{-400}"],
    ["3^{-400}"],
    [r"\sqrt{2} \cdot 10^{-200}"],
    ["10^{30}", "1e30", "1" + "0" * 30],
    ["10^{30} + 1", "1" + "0" * 29 + "1"],
    ["0.12345671"],
    ["0.12345672"],
    ["1/3", r"0.\overline{3}", "one third", r"\frac13"],
    ["0.33"],
    ["3 theta", r"3\theta", "3θ"],
    ["3 xy", "3xy", "3yx"],
    ["7 km", "7000 m", r"7\,\text{km}", "7 kilometres", "7km"],
    ["7 cm^2", "7 cm²", "7 square centimeters", r"7 \text{ cm}^2"],
    ["7 cm", "70 mm"],
    ["7 km/h", "7 kph", "7 kilometers per hour"],
    ["$8.50", "8.5 dollars", r"\$8.50", "850 cents"],
    ["€8.50", "8,50 €", "8.50 euros"],
    ["2 hours 15 minutes", "135 minutes", "2.25 h"],
    ["40°", r"40^\circ", "40 degrees"],
    ["4:40", "04:40"],
    ["1:10"],
    ["101_2", "101_{2}"],
    ["101_3"],
    ["9 N", r"9\text{ N}", "9 newtons"],
    ["9 J", "9 joules"],
    [r"16\pi", r"16\pi \text{ cm}^2", "16π in²", r"16\pi \text{ m}"],
    [r"\pi r^2 h", r"h \pi r^2"],
    [r"\pi r^2"],
    [r"2\pi rh", r"2\pi h r"],
    [r"2\pi"],
    ["m^2 + 2mn + n^2", "(m+n)^2"],
    ["3x", "x*3", "x + 2x"],
    ["x^2 - 1", "(x-1)(x+1)", "x**2 - 1", "x² − 1"],
    ["2xy + 1", "1 + 2yx"],
    ["0.5x", r"\frac{x}{2}"],
    ["y = 2x + 5", "y = 5 + 2x"],
    ["x < 9", "9 > x"],
    [r"x \le 9", "x <= 9", "x ≤ 9"],
    ["(5, 6)", r"\left(5,6\right)"],
    ["(6, 5)"],
    ["[5, 6)"],
    ["11, 12", "12 and 11", r"\{11, 12\}"],
    [r"1 \pm \sqrt{2}", r"1 + \sqrt{2}, 1 - \sqrt{2}"],
    ["3 + 4i", "4i + 3"],
    [r"\infty", "∞", "infinity"],
    [r"\begin{pmatrix} 1 \\ 0.5 \end{pmatrix}", r"\begin{pmatrix} 1 \\ 1/2 \end{pmatrix}"],
    [r"\text{even}", "Even"],
    ["no solution", r"\text{No solution}"],
    ["B", r"\text{(B)}"],
    ["C"],
]
FRAMES = [
    r"So \boxed{%s}.",
    "We had 17 at first.\n#### %s",
    "From 17 and 19, the answer is %s.",
    "%s",
]


@pytest.mark.parametrize("spellings", ANSWERS, ids=lambda spellings: spellings[0])
def test_every_spelling_of_an_answer_is_right_on_either_side(spellings):
    first = spellings[0]
    wrong = [
        (frame % text, first)
        for text in spellings
        for frame in FRAMES
        if math(frame % text, first) != 1
    ]
    wrong += [(first, text) for text in spellings if math(FRAMES[0] % first, text) != 1]
    assert not wrong


def test_no_answer_is_taken_for_another():
    chance = random.Random(0)
    neighbours = [
        (spellings, ANSWERS[(place + step) % len(ANSWERS)])
        for place, spellings in enumerate(ANSWERS)
        for step in (1, -1, 2, -2)
    ]
    pairs = [(chance.choice(given), chance.choice(wanted)) for given, wanted in neighbours]
    pairs += [("3", text) for spellings in ANSWERS[1:10] for text in spellings]
    pairs += [(text, "3") for spellings in ANSWERS[1:10] for text in spellings]
    # A unit's "per hour" may be left out.
    distances = {
        text for spellings in ANSWERS if spellings[0] in ("7 km", "7 km/h") for text in spellings
    }
    pairs = [pair for pair in pairs if not {*pair} <= distances]
    assert not [
        (given, wanted) for given, wanted in pairs if math(chance.choice(FRAMES) % given, wanted)
    ]


def spelled(value, chance):
    """Write a fraction whose denominator divides 10**12."""
    digits = str(abs(value.numerator) * 10**12 // value.denominator).rjust(13, "0")
    whole = int(digits[:-12])
    decimals = digits[-12:].rstrip("0")
    point = f".{decimals}" if decimals else ""
    spellings = [
        f"{whole}{point}",
        f"{whole:,}{point}",
        f"{whole}.{decimals}00",
        f"{int(digits)}e-12",
        rf"{int(digits)} \times 10^{{-12}}",
        f"{abs(value.numerator)}/{value.denominator}",
        rf"\frac{{{3 * abs(value.numerator)}}}{{{3 * value.denominator}}}",
    ]
    return chance.choice("-−") * (value < 0) + chance.choice(spellings)


def test_a_numbers_value_decides_and_its_spelling_does_not():
    chance = random.Random(1)
    for _ in range(100):
        value = Fraction(
            chance.randint(1, 10 ** chance.randint(1, 18)), 10 ** chance.randint(0, 11)
        )
        value *= chance.choice([1, -1])
        other = chance.choice(
            [-value, value * 10, value / 10, value + Fraction(1, 10**12), value + 1]
        )
        frame = chance.choice([*FRAMES, "That leaves %s in all.", "It is $%s$."])
        answer = spelled(value, chance)
        right = frame % spelled(value, chance)
        wrong = frame % spelled(other, chance)
        assert (math(right, answer), math(wrong, answer)) == (1, 0), (answer, right, wrong)


@pytest.mark.parametrize(
    ("reply", "answer", "score"),
    [
        (r"It is $\boxed{4}$ million.", "4,000,000", 1),
        (r"It is $\boxed{4}$ million.", "4", 0),
        (r"First \boxed{3}. That was a slip, so \boxed{4}", "4", 1),
        (r"\boxed{3} or \boxed{4}", "4", 0),
        (r"$x = \boxed{3}$ or $x = \boxed{4}$", "4, 3", 1),
        (r"\boxed{4", "4", 0),
        ("The answer is 3 or 4.", "3", 0),
        ("The answer is 3, or maybe 4.", "3", 0),
        ("The answer is not 4.", "4", 0),
        ("The answer is 4! I hope that helps.", "4", 1),
        (r"\boxed{4!}", "24", 1),
        ("The answer is 4 (12 / 3).", "4", 1),
        ("She pays $5 and $6, so she spends **$11** a day.", "11", 1),
        ("In 2031, 15 people came.", "15", 1),
        ("Total:\n- 15 apples", "15", 1),
        ("He has 18 left (after selling 2).", "18", 1),
        ("The wall is 5m long.", "5", 1),
        ("So 3 * 4 = 12 eggs.", "12", 1),
        ("That is 25% of them.", "25", 1),
        ("0.5%", "0.5", 0),
        (r"It is \(\frac{10}{3} \approx 3.33\).", "10/3", 1),
        (r"It is \(\frac{10}{3} \approx 3.33\).", "3.33", 1),
        ("5 ≈ 9", "5", 0),
        ("0.666667", "2/3", 1),
        ("0.666666", "2/3", 0),
        ("2/3", 2 / 3, 1),
        ("0.3", 0.1 + 0.2, 1),
        ("10^{22}", 1e22, 1),
        ("0.00000002", [1e-8, 2e-8], 1),
        ("Es sind 2,5.", "2.5", 1),
        ("答案是42。", "42", 1),
        ("Cevap 5 mı?", "5", 1),
        ("It is 5 MI.", "5 km", 0),
        ("(2) mıllıon", "2000000", 0),
        ("two thırds", "2/3", 0),
        ("<answer>7</answer> of 9", "7", 1),
        ("1/0", "2/0", 0),
        ("<|begin_of_box|>7<|end_of_box|>", "7", 1),
        ("The answer is 6 7 8", "6", 0),
        (r"\boxed{6 \text{ if it rains, else } 7}", "6", 0),
        (r"\boxed{\textbf{(D)}\ 7}", "7", 1),
        (r"\boxed{D}", r"\textbf{(D)}\ 7", 1),
        (r"\boxed{C}", r"\textbf{(D)}\ 7", 0),
        (r"\boxed{\{6, 7\}}", "(6, 7)", 0),
        (r"\boxed{x > 6}", r"(6, \infty)", 1),
        (r"\boxed{7, 6}", r"$\boxed{6,7}$", 1),
        (r"\boxed{67,\! 000}", "67k", 1),
        ("67", "67k", 0),
        ("The answer is 2M", "2 million", 1),
        ("2k", "2000", 1),
        ("2k", "2", 0),
        ("The floor has 9m².", "2", 0),
        ("6:45 PM", "6:45 p.m.", 1),
        ("6:45 AM", "6:45 p.m.", 0),
        ("The answer is 6 to 8.", "6", 0),
        ("The answer is 6.25 to 2 decimal places.", "6.25", 1),
        ("No one can tell.", "1", 0),
        (r"\boxed{6 \text{ in}^2}", "6", 1),
        (r"\boxed{6 \text{ units}^2}", "6", 1),
        (r"\boxed{x + 6 h}", "x + 6", 0),
        ("Answer: D) 7", "D", 1),
        pytest.param("Add 1 and 2.\n" * 3000 + "That gives 7.", "7", 1, id="a long reply"),
    ],
)
def test_what_counts_as_the_final_answer(reply, answer, score):
    assert math(reply, answer) == score


@pytest.mark.parametrize(
    "reply",
    [
        "To get the final answer, multiply 7 by 6.\nSo she earns $42.",
        "To find the answer, we must be careful. She has 7 jars. She earns $42.",
        "The answer is found in steps.\nShe has 7 jars.\nShe earns $42.",
        "Answer: She has 10 - 3 = 7 jars. She earns 7 * 6 = 42 dollars.",
        "Answer:\n7. She counts her jars.\n8. She earns $42.",
        "Answer: The number of jars is 7.\nShe earns $42.",
        "Final answer: If she has 7 jars, she gets for them 7 * 6 = $42 of the $50.",
        "Answer: about 42. She sold 7 jars.",
        "Answer: She earns $42.\n\nExplanation: she sold 7 jars.",
        "42\n\n**Explanation:** she sold 7 jars.",
        "**Final Answer:** She sells 7 jars and earns **$42**.",
        "Answer: She earns $42 from 7 jars.",
        "Answer: The price of 7 jars is $42, since each costs $6.",
        "The answer is clearly 42, and she sold 7 jars.",
        "The answer is not 7, it is 42.",
        "The answer is:\n- 42",
        "The final answer is 7. No, those are the jars. The answer is 42.",
        "The answer is 42.\nAnd 42 / 6 = 7, so the answer is correct.",
        "#### Day 7\nShe earns $42.",
        "<answer>She has 7 jars.\nShe earns $42.</answer>",
        '{"answer": "42", "jars": 7}',
        "Jars - 7\nEarnings - $42",
        r"\boxed{42} is in a \boxed{} as asked, for 7 jars.",
    ],
)
def test_a_step_on_the_way_is_not_taken_for_the_result(reply):
    assert (math(reply, "42"), math(reply, "7")) == (1, 0)


@pytest.mark.parametrize(
    "answer",
    [
        *("5 tens", "5 per thousand", "5 in a million", "5 K"),
        *(
            "3 cats and 4 dogs",
            "more than 5",
            "5 or more",
            "at least 5",
            "5 less than n",
            "5 point two",
        ),
        *(
            "5 zillion",
            "5 miljoen",
            "5 ribu",
            "5 тысяч",
            "5 हज़ार",
            "5 M",
            "5 sevenths and a bit",
            "5 nineteenths",
        ),
        *("3,5", "5m", "5 +", "(5", "?", {"a": 1}, r"\boxed{5} cats and \boxed{6} dogs"),
    ],
)
def test_an_answer_that_cannot_be_read_whole_is_refused(answer):
    with pytest.raises(ValueError, match="the answer"):
        math("5", answer)
    assert math("5", answer, skip_unreadable=True) is None


@pytest.mark.parametrize(
    "answer", ["5 red apples", "5 children", "5 years old", "5个", "She has 5 left.", "5 per day"]
)
def test_words_that_say_what_was_counted_leave_the_number_as_it_is(answer):
    assert (math("5", answer), math("6", answer)) == (1, 0)


def test_unreadable_answers_are_refused_before_training_with_their_places():
    answers = ["5", *["5 zillion"] * 7]
    examples = [
        Example(f"row {place}", Row(), "?", answer) for place, answer in enumerate(answers, start=1)
    ]
    with pytest.raises(UserError, match=r"(?s)^row 2: the answer '5 zillion'.*2 more such rows"):
        check_math_answers({}, examples)
    check_math_answers({"skip_unreadable": True}, examples)


@pytest.mark.parametrize(
    "answer", ["10-15", "2-3 million", "10–15 km", "$5 - $10", "5%-10%", "1.5-2k"]
)
def test_a_range_is_not_taken_for_a_difference(answer):
    with pytest.raises(ValueError, match="may be a range"):
        read_references(answer)
