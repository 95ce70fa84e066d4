"""The state machine of one version of a model. The index and readiness are derived from it.

The rules:

1. A version takes requests only while it is READY or PINNED. PINNED means that the model's
   `version_policy` no longer selects it, but an ensemble calls it by its number.
2. A failed load never takes down a version that is serving.
3. A withdrawn version is UNLOADING until its requests have ended and its workers have stopped.
   It may be served again, by new workers, before that.
4. A failure is reported until the model's next switch or failure. UNLOADED lasts until a load.
5. A load begins, and may fail, before its versions are known. So each model has one more machine,
   with no number, for its latest load. Only that one is ever LOADING.
6. An event that is missing from a state's row in the table changes nothing.
"""

import enum
from dataclasses import dataclass


class VersionState(enum.Enum):
    ABSENT = enum.auto()  # there is nothing to report
    LOADING = enum.auto()
    READY = enum.auto()
    PINNED = enum.auto()
    UNLOADING = enum.auto()
    UNLOADED = enum.auto()
    FAILED = enum.auto()


class Event(enum.Enum):
    LOAD = enum.auto()  # a load began
    FAIL = enum.auto()  # a load failed, or was refused
    SERVE = enum.auto()  # requests were switched to it, and the policy selects it
    PIN = enum.auto()  # it stays only for an ensemble
    WITHDRAW = enum.auto()  # new requests no longer reach it
    STOP = enum.auto()  # the last of its withdrawn or replaced workers has stopped
    CLEAR = enum.auto()  # there is a newer outcome of a load


_S, _E = VersionState, Event
_TRANSITIONS: dict[VersionState, dict[Event, VersionState]] = {
    _S.ABSENT: {_E.SERVE: _S.READY, _E.FAIL: _S.FAILED, _E.LOAD: _S.LOADING},
    _S.LOADING: {_E.FAIL: _S.FAILED, _E.CLEAR: _S.ABSENT},
    _S.READY: {_E.PIN: _S.PINNED, _E.WITHDRAW: _S.UNLOADING},
    _S.PINNED: {_E.SERVE: _S.READY, _E.WITHDRAW: _S.UNLOADING},
    _S.UNLOADING: {_E.SERVE: _S.READY, _E.FAIL: _S.FAILED, _E.STOP: _S.UNLOADED},
    _S.UNLOADED: {_E.SERVE: _S.READY, _E.FAIL: _S.FAILED},
    _S.FAILED: {_E.SERVE: _S.READY, _E.FAIL: _S.FAILED, _E.LOAD: _S.LOADING, _E.CLEAR: _S.ABSENT},
}


@dataclass(slots=True)
class StateMachine:
    state: VersionState = VersionState.ABSENT
    reason: str = ""  # why it is FAILED

    def handle(self, event: Event, reason: str = "") -> None:
        if following := _TRANSITIONS[self.state].get(event):
            self.state, self.reason = following, reason
