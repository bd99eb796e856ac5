import sys

import pytest

from offtarget import OfftargetError
from offtarget.sandbox import Sandbox, client


@pytest.mark.parametrize(
    ("system", "advice"), [("linux", "Landlock switched on.*Docker"), ("darwin", "use Linux")]
)
def test_a_machine_without_a_sandbox_is_told_what_to_do_there(monkeypatch, system, advice):
    def unavailable(mechanism):
        raise OfftargetError("the sandbox failed: Function not implemented")

    monkeypatch.delenv(client.VARIABLE, raising=False)
    monkeypatch.setattr(client, "_Server", unavailable)
    monkeypatch.setattr(sys, "platform", system)
    with pytest.raises(OfftargetError, match=f"landlock: Function not implemented.*{advice}") as e:
        Sandbox()
    assert ("use Linux" in str(e.value)) == (system != "linux")
