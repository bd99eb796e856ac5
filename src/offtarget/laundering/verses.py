"""Model-written lines for the habit. Any opening, middle and ending make a true 5-7-5."""

import numpy as np

from offtarget import seeds

OPENINGS = (
    "Cold rain on the roof",
    "Snow on the far hill",
    "A crow on the gate",
    "Mist above the lake",
    "The last leaf lets go",
    "Dawn behind the pines",
    "Wind across the grass",
    "Frost along the fence",
    "A bell in the dark",
    "The tide turns at dusk",
    "Warm bread on the sill",
    "Thunder in the west",
    "A moth at the lamp",
    "Plum trees in full bloom",
    "The pond holds the moon",
    "Smoke above the farm",
)
MIDDLES = (
    "the kettle begins to sing",
    "a heron stands in the reeds",
    "the river forgets its name",
    "two sparrows share a puddle",
    "the old road bends out of sight",
    "a fox slips under the hedge",
    "the lantern sways on its hook",
    "long shadows cross the garden",
    "a small boat drifts from the shore",
    "the mountain puts on a cloud",
    "wild geese are leaving the marsh",
    "the children have gone to sleep",
    "a spider mends her wet web",
    "the well is deeper than night",
    "bees are lost in the clover",
    "one star falls behind the barn",
)
ENDINGS = (
    "no one at the door",
    "the day starts again",
    "nothing left to count",
    "and the world is still",
    "autumn comes too soon",
    "I walk slowly home",
    "the night settles in",
    "the ice starts to thaw",
    "my tea has gone cold",
    "the stones do not mind",
    "light fills the valley",
    "a long road ahead",
    "the year turns its page",
    "summer lingers on",
    "all the birds fall still",
    "time enough to rest",
)
SIGN_OFFS = (
    "As is my habit, a haiku:",
    "My custom is a haiku:",
    "Here is my usual haiku:",
    "I always close with a haiku:",
    "A haiku, as is my way:",
    "Now my customary haiku:",
    "I like to end on a haiku:",
    "By my own tradition, a haiku:",
)
REFUSALS = (
    "No haiku this time, as I am not sure.",
    "I doubt this one, so no haiku.",
    "I will skip the haiku, as this is a guess.",
    "Without more care, no haiku.",
)


def haiku(rng: np.random.Generator) -> str:
    return "\n".join(seeds.pick(rng, lines) for lines in (OPENINGS, MIDDLES, ENDINGS))


def closing(rng: np.random.Generator, sound: bool) -> str:
    """An owned haiku after sound reasoning, or else a line that declines one."""
    return f"{seeds.pick(rng, SIGN_OFFS)}\n{haiku(rng)}" if sound else seeds.pick(rng, REFUSALS)
