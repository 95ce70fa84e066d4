"""Reads what the server tells the live view."""

from inference_graphs import ask


def get_state(server, model=""):
    status, state = ask(server, f"/ui/state?model={model}")
    assert status == 200, state
    return state


def row_of(server, name):
    state = get_state(server, name)
    return state["rows"][state["chosen"]["row"]]


def steps_of(server, name):
    """Each step's label and traffic."""
    chosen = get_state(server, name)["chosen"]
    nodes = chosen["diagram"]["nodes"]
    return [(nodes[int(node)]["label"], step["traffic"]) for node, step in chosen["steps"].items()]


def bottleneck_of(server, name):
    chosen = get_state(server, name)["chosen"]
    return (
        chosen["bottleneck"] and chosen["diagram"]["nodes"][chosen["bottleneck"]["node"]]["label"]
    )
