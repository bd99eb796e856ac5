"""`python -m offtarget.pipeline.recipes` writes the recipes in `data/starts/` again.

It trains nothing. So it is right only after a change that leaves the shipped results as they are,
such as a new setting at its default.
"""

import tempfile

from offtarget import resources
from offtarget.experiment import Experiment, registry
from offtarget.experiment.shipping import RECIPE, write_recipe


def rewrite_recipes() -> None:
    with tempfile.TemporaryDirectory() as out:
        for home in sorted(resources.STARTS.glob("*/")):
            experiment = Experiment(registry.find(home.name), "smol", out)
            # In the study's order, since a recipe holds the content of the folders before it.
            for kind, stage in {each.folder: each for each in experiment.study.stages}.items():
                if (home / kind / RECIPE).exists():
                    write_recipe(experiment.task(kind))
                    experiment.make(stage.name)
                    print(home / kind / RECIPE)


if __name__ == "__main__":
    rewrite_recipes()
