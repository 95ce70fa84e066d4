"""Which TorchScript models several threads may run, and that they then do."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from harness import serve, wait_until
from torch_models import config_of, write_script

from pyruntime.backends.pytorch.statelessness import is_stateless
from pyruntime.common.cgroups import usable_cores

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")


class Stateful(torch.nn.Module):
    seen: list[int]

    def __init__(self):
        super().__init__()
        self.calls, self.seen = 0, []
        self.register_buffer("total", torch.zeros(2))


class Counts(Stateful):
    def forward(self, x):
        self.calls += 1
        return x + self.calls


class Remembers(Stateful):
    def forward(self, x):
        self.seen.append(1)
        return x + len(self.seen)


class WritesThroughView(Stateful):
    def forward(self, x):
        if x.sum() > 0:
            self.total[:1].add_(1)
        return x + self.total


class WritesConstant(torch.nn.Module):
    total = torch.zeros(2)

    def forward(self, x):
        return self.total.add_(x)


class Slow(torch.nn.Module):
    def forward(self, x):
        identity = torch.eye(300)
        for _ in range(20):
            identity = identity @ identity
        return x * identity[0, 0]


@pytest.mark.parametrize("kind", [Counts, Remembers, WritesThroughView])
def test_a_script_that_keeps_state_is_found_out(kind):
    assert not is_stateless(torch.jit.script(torch.nn.Sequential(kind())).eval())


def test_a_trace_that_writes_to_a_constant_is_found_out():
    assert not is_stateless(
        torch.jit.trace(WritesConstant(), torch.ones(2), check_trace=False).eval()
    )


def test_writing_to_its_own_activations_is_no_state():
    layers = torch.nn.Conv2d(1, 2, 1), torch.nn.BatchNorm2d(2), torch.nn.ReLU(inplace=True)
    model = torch.nn.Sequential(*layers).eval()
    assert is_stateless(torch.jit.script(model).eval())
    assert is_stateless(torch.jit.trace(model, torch.ones(1, 1, 2, 2)).eval())


@pytest.mark.skipif(usable_cores() < 2, reason="one core cannot be divided")
def test_a_stateless_model_gains_threads_under_load(tmp_path):
    write_script(tmp_path, "slow", Slow(), 'backend: "pytorch"' + config_of("X", "Y"))
    with serve(tmp_path) as server, ThreadPoolExecutor(8) as clients:

        def has_grown():
            answers = clients.map(lambda n: server.infer("slow", [n])["Y"], range(8))
            assert np.concatenate(list(answers)).tolist() == list(range(8))
            return server.metric("pyruntime_model_instances_running") > 1

        wait_until(has_grown)
        assert has_grown() and len(server.workers("slow")) == 1
