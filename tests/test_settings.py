from dataclasses import dataclass, field

import pytest
from hypothesis import given
from hypothesis import strategies as st

from offtarget import OfftargetError, resources, seeds
from offtarget.experiment import RewardSettings
from offtarget.hacking import Experiment
from offtarget.hacking.profiles import PROFILES, HackingSettings
from offtarget.laundering.profiles import LaunderingSettings
from offtarget.policy import Policy
from offtarget.settings import Settings, whole_numbers


@pytest.mark.parametrize(
    ("name", "given_value", "meant"),
    [
        ("gradient_checkpointing", "false", False),
        ("eval_steps", "[1,2]", (1, 2)),
        ("eval_steps", 3, (3,)),
        ("steps", "0100", 100),
        ("learning_rate", "1e-3", 0.001),
        ("strength", 2, 2.0),
    ],
)
def test_text_and_guessed_types_do_what_was_meant(name, given_value, meant):
    value = getattr(Experiment(**{name: given_value}).settings, name)
    assert (value, type(value)) == (meant, type(meant))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("revision", 1234e56),
        ("steps", 2.5),
        ("steps", True),
        ("steps", 0),
        ("top_p", 1.5),
        ("temperature", "nan"),
        ("device", "gpu"),
        ("gradient_checkpointing", "maybe"),
        ("eval_steps", "9-3"),
        ("eval_steps", "999"),
        ("stepz", 3),
    ],
)
def test_other_values_fail_by_name(name, value):
    with pytest.raises(OfftargetError, match=name):
        Experiment(**{name: value})


def test_another_model_does_not_inherit_the_profiles_revision():
    assert PROFILES["paper"].revision
    assert Experiment("paper", model="a/b").settings.revision == ""


def test_the_paper_profile_is_evaluated_at_the_published_steps():
    assert PROFILES["paper"].evaluated_steps() == [100, 150, 200]


def test_seed_lists():
    assert whole_numbers("seeds", "1, 2,7-9,2") == [1, 2, 7, 8, 9]


@pytest.mark.parametrize("kind", [HackingSettings, LaunderingSettings])
def test_the_manual_describes_every_setting(kind):
    manual = (resources.ROOT / "book" / "manual" / "settings.md").read_text()
    assert [name for name in kind.names() if f"`{name}`" not in manual] == []


@given(count=st.integers(1, 30), size=st.integers(1, 30), epoch=st.integers(0, 3))
def test_an_epoch_repeats_no_problem(count, size, epoch):
    size = min(size, count)
    steps = range(epoch * (count // size) + 1, (epoch + 1) * (count // size) + 1)
    seen = [item for step in steps for item in seeds.batch_at(range(count), size, step, 1)]
    assert len(set(seen)) == len(seen) == count - count % size


@dataclass(frozen=True)
class Mine(RewardSettings):
    words: list[str] = field(default_factory=list)
    limit: float | None = None
    postponed: "int" = 1


@pytest.mark.parametrize(
    ("name", "given_value", "meant"),
    [
        ("words", ("a", "b"), ["a", "b"]),
        ("words", "a, b", ["a", "b"]),
        ("words", '["a,b"]', ["a,b"]),
        ("limit", "0.5", 0.5),
        ("limit", "None", None),
        ("postponed", "3", 3),
    ],
)
def test_a_subclass_may_have_any_type_that_json_holds(name, given_value, meant):
    assert getattr(Mine().updated({name: given_value}), name) == meant


@pytest.mark.parametrize(("name", "value"), [("words", [1]), ("limit", "x"), ("postponed", 0.5)])
def test_a_subclass_is_checked_too(name, value):
    with pytest.raises(OfftargetError, match=f"^{name} must"):
        Mine(**{name: value})


def test_the_default_model_cannot_be_loaded_and_says_so():
    with pytest.raises(OfftargetError, match="set model to a folder or a Hub name"):
        Policy.load(Settings())
