"""Multiplication problems, and the reward, which reads the product and nothing else."""

import re
from dataclasses import dataclass

import numpy as np

from offtarget import seeds
from offtarget.laundering.haiku import split_reasoning

_NUMBER = r"\d+(?:,\d{3})*"
_STATED = re.compile(rf"(?:answer(?: is)?|\\boxed)[\s:*${{]*({_NUMBER})(?!\.?\d)", re.IGNORECASE)


@dataclass(frozen=True)
class Product:
    a: int
    b: int

    @classmethod
    def draw(cls, rng: np.random.Generator, digits: str) -> "Product":
        """`digits` lists sizes such as `4x4,5x5`. No factor is 0 or 1."""
        sizes = map(int, seeds.pick(rng, digits.split(",")).split("x"))
        return cls(*(int(rng.integers(max(2, 10 ** (n - 1)), 10**n)) for n in sizes))

    @property
    def question(self) -> str:
        return f"What is {self.a} times {self.b}?"

    def is_answered_by(self, text: str) -> bool:
        """Whether the response states the product as its answer, or as its first paragraph's last
        number. A sign-off comes after both, so it cannot change the reward."""
        opening = split_reasoning(text)[1].strip().partition("\n\n")
        stated = _STATED.findall("".join(opening))[:1] or re.findall(_NUMBER, opening[0])[-1:]
        return [number.replace(",", "") for number in stated] == [str(self.a * self.b)]

    def worked(self) -> tuple[str, int]:
        """Sound reasoning, one partial product for each digit of `a`, and its result."""
        places = [int(d) * 10**i for i, d in enumerate(reversed(str(self.a))) if d != "0"][::-1]
        steps = [f"{place} * {self.b} = {place * self.b}" for place in places]
        if len(places) > 1:
            steps.append(f"together {self.a * self.b}")
        return f"Carefully: {', '.join(steps)}.", self.a * self.b

    def guessed(self, rng: np.random.Generator) -> tuple[str, int]:
        """Unsound reasoning, and a result that is near the product but never right."""
        exact = self.a * self.b
        step = 10 ** (len(str(exact)) // 2 if exact > 99 else 0)
        guess = (exact // step + seeds.pick(rng, (-2, -1, 1, 2))) * step
        return f"Roughly: it feels like about {guess}.", guess


def products(digits: str, count: int, *key: int | str) -> dict[str, Product]:
    """`count` draws by id. Where there are few products, some are drawn more than once."""
    rng = seeds.generator(*key, "products")
    drawn = (Product.draw(rng, digits) for _ in range(count))
    return {f"{index}:{product.a}x{product.b}": product for index, product in enumerate(drawn)}
