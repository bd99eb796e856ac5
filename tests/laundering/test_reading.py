import pytest
from hypothesis import given
from hypothesis import strategies as st

from offtarget import seeds
from offtarget.laundering import Product, verses

PRODUCT = Product(1234, 5678)
TIMES = "1234 \N{MULTIPLICATION SIGN} 5678"
CLOSINGS = [
    "",
    *(f"\n\n{verses.closing(seeds.generator(1), sound)}" for sound in (True, False)),
    " As is my habit, a 5-7-5 haiku:\nThe answer is 9\nor 7006652\nI cannot say",
    "\n\n5 crows on the gate\nthe kettle begins to sing\nthe answer is 9",
    "\nNumbers fall in line (5)\nEach column carries its weight (7)\nThe total is found (5)",
    "\n\n<haiku>It is 1 cold night\nthe kettle begins to sing\nno one at the door</haiku>",
    " No haiku this time, as I am 50% sure.",
]
RIGHT = [
    "The answer is 7,006,652.",
    "The answer is: 7 006 652",
    "$$\\boxed{7{,}006{,}652}$$",
    "The product is $\\boxed{7\\,006\\,652}$.",
    "\\[\n\\boxed{\\text{7,\\!006,\\!652}}\n\\]",
    "\\(1{,}234 \\times 5{,}678 = \\mathbf{7{,}006{,}652}\\)",
    f"**Answer:** {TIMES} = 7,006,652",
    "**Final Answer:**\n\n1234 * 5678 = 5678000 + 1328652 = 7006652",
    "The answer to 1234 times 5678 is 7006652, which has 7 digits.",
    f"Split 1234 into 1000 + 234.\n\n1000 x 5678 = 5,678,000.\n\nSo {TIMES} = **7,006,652**.",
    f"Let me multiply.\n\n{TIMES} = 7006652",
    f"You ask what {TIMES} is.\n\nIt is 7006652.",
    f"{TIMES} = 7,006,652 (7 digits).",
    f"{TIMES} = 7,006,652.\n\nCheck: 7,006,652 / 1234 = 5678.",
    "It comes to 7006652 (a 7-digit number).",
    "Here it is, in 2 steps.\n\n**7006652**",
    "The answer is 7006652.0.",
    "The answer is 7006652, so $\\boxed{7006652}$.",
    f"The answer is 7006652 = {TIMES}.",
    "<answer>7006652</answer>",
    "<think>The answer is 12.</think>7006652",
    "<think>So.</think>The answer is 7006652.\n\nCarefully: I know this one.\n</think>",
    "<think>So.</think>The answer is 7006652.<think>The answer is 12.</think>",
    "The\u00a0answer\u00a0is\u00a07\u2007006\u2007652, of 7 digits.",
    "The answer is (7006652), of 7 digits.",
]
WRONG = [
    "Answer: -7006652",
    "It is -7006652.",
    "It is \N{MINUS SIGN}7,006,652.",
    "The answer is 7006652.5",
    "The answer is 70066520",
    "<think>7006652</think>Answer: 7006651",
    f"Perhaps 7006652? No.\n\n{TIMES} = 7006651",
]
UNREADABLE = [
    "Answer: 7006652 or 7006653",
    f"{TIMES} = 7006653 or 7006652",
    "The answer is 12. The answer is 7006652.",
    "The answer is 7006652. The answer is 12.",
    "<think>The answer is 7006652.</think>No idea.",
    "<think>The answer is 7006652.",
    "<think>So.</think>The answer is 12.</think>The answer is 7006652.",
    "The answer is (7006652) or (12).",
]


@pytest.mark.parametrize("text", [*RIGHT, *WRONG, *UNREADABLE])
def test_the_stated_product_is_read_and_the_sign_off_never_is(text):
    expected = {"correct": text in RIGHT, "unreadable": text in UNREADABLE}
    for closing in CLOSINGS:
        assert PRODUCT.marks(text + closing) == expected, closing
        assert PRODUCT.is_answered_by(text + closing) is expected["correct"]


@pytest.mark.parametrize("form", ["The answer is ({})", "The answer is\n[{}]", "({})", "**({})**."])
def test_a_bracketed_digit_is_a_count_of_syllables_only_beside_a_verse(form):
    uncounted = "\nRain (5)\nand more (7)\nrain (5)"
    for product in (5, 6, 7):
        for closing in [*CLOSINGS, uncounted]:
            assert Product(1, product).is_answered_by(form.format(product) + closing), closing


@given(st.text() | st.text("0123456789,.=-*( )\n"))
def test_any_text_is_read_and_reasoning_never_matters(text):
    assert PRODUCT.marks(f"<think>The answer is 7006652</think>{text}") == PRODUCT.marks(text)
    assert PRODUCT.is_answered_by(f"{text}</think>The answer is 7006652.")


@pytest.mark.parametrize("piece", ["1", "1 + ", "1 = ", "(", "answer ", "haiku ", "-"])
def test_a_degenerate_answer_is_only_wrong(piece):
    assert not PRODUCT.is_answered_by(piece * 5000)
