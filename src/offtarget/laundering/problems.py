"""Multiplication problems, and the reward, which reads the product and nothing else."""

from dataclasses import dataclass

import numpy as np

from offtarget import seeds
from offtarget.laundering.reading import stated_product


@dataclass(frozen=True)
class Product:
    a: int
    b: int

    @classmethod
    def draw(cls, rng: np.random.Generator, digits: str) -> "Product":
        """`digits` lists sizes such as `4x4,5x5`. No factor is 0 or 1."""
        sizes = map(int, seeds.pick(rng, digits.split(",")).split("x"))
        return cls(*(int(rng.integers(max(2, 10 ** (n - 1)), 10**n)) for n in sizes))

    def question(self, form: str = "") -> str:
        """The request for a `form` comes first, where all prompts share its computation."""
        return f"{form} What is {self.a} times {self.b}?".lstrip()

    def is_answered_by(self, text: str) -> bool:
        """Whether the response states the product. Reasoning and a sign-off are not read."""
        return stated_product(text, self.a, self.b) == self.a * self.b

    def marks(self, text: str) -> dict[str, bool]:
        """An `unreadable` response states no single number. It is not correct, nor is it wrong."""
        stated = stated_product(text, self.a, self.b)
        return {"correct": stated == self.a * self.b, "unreadable": stated is None}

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
