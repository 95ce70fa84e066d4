"""The state machine of a model's version: events go in, and states are compared."""

import pytest

from pyruntime.repository.catalog import Entry, State
from pyruntime.repository.version_state import Event, StateMachine, VersionState


def states_after(events):
    machine, states = StateMachine(), []
    for event in events.split():
        machine.handle(Event[event])
        states.append(machine.state.name)
    return " ".join(states)


@pytest.mark.parametrize(
    ("events", "states"),
    [
        pytest.param("SERVE WITHDRAW STOP", "READY UNLOADING UNLOADED", id="unload"),
        pytest.param("SERVE SERVE STOP", "READY READY READY", id="replaced workers stop"),
        pytest.param(
            "SERVE WITHDRAW SERVE STOP", "READY UNLOADING READY READY", id="load while draining"
        ),
        pytest.param(
            "SERVE FAIL PIN FAIL", "READY READY PINNED PINNED", id="failed reloads change nothing"
        ),
        pytest.param(
            "SERVE PIN SERVE PIN WITHDRAW", "READY PINNED READY PINNED UNLOADING", id="pinning"
        ),
        pytest.param(
            "SERVE WITHDRAW FAIL STOP", "READY UNLOADING FAILED FAILED", id="failure while draining"
        ),
        pytest.param(
            "SERVE WITHDRAW CLEAR STOP CLEAR FAIL CLEAR",
            "READY UNLOADING UNLOADING UNLOADED UNLOADED FAILED ABSENT",
            id="only failures are cleared",
        ),
        pytest.param("LOAD FAIL LOAD CLEAR", "LOADING FAILED LOADING ABSENT", id="second attempt"),
        pytest.param("PIN WITHDRAW STOP", "ABSENT ABSENT ABSENT", id="never served"),
    ],
)
def test_events_lead_to_states(events, states):
    assert states_after(events) == states


def test_a_models_state_and_reasons_follow_from_its_versions():
    entry, first, second = Entry("m"), object(), object()

    def summary():
        return entry.state, entry.reason, entry.refused_reload

    entry.latest_load.handle(Event.LOAD)
    assert summary() == (State.LOADING, "", "")
    entry.fail("no file", [1])
    assert summary() == (State.UNAVAILABLE, "no file", "")
    assert entry.switch({1: first}, selected=[1]) == []
    assert summary() == (State.READY, "", "")

    entry.fail("bad weights", [1, 2])
    assert summary() == (State.READY, "", "bad weights")
    assert entry.numbers_in(VersionState.FAILED) == [2]

    assert entry.switch({1: first, 3: second}, selected=[3]) == []
    assert entry.numbers_in(VersionState.PINNED) == [1]
    assert entry.numbers_in(VersionState.FAILED) == []
    assert entry.switch({}, selected=[]) == [first, second]
    assert entry.numbers_in(VersionState.UNLOADING) == [1, 3]
