"""How an ensemble's steps connect, judged from its own configuration alone."""

import graphlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from pyruntime.config.errors import Problem, at, choices, closest
from pyruntime.config.schema import ModelConfig


@dataclass(frozen=True, eq=False)
class Step:
    number: int  # its position in the file, from 1
    model: str
    version: int
    # Both map the model's name for a tensor to the ensemble's.
    inputs: dict[str, str]
    outputs: dict[str, str]

    def __str__(self) -> str:
        return f"step {self.number} (model {self.model!r})"

    def problem(self, text: str, *field: str | tuple[str]) -> Problem:
        """A problem with this step, or with one of its fields."""
        return at(text, "ensemble_scheduling", "step", self.number - 1, *field)

    def output_problem(self, text: str, tensor: str) -> Problem:
        name = next(name for name, written in self.outputs.items() if written == tensor)
        return self.problem(text, "output_map", (name,))


class Wiring:
    def __init__(self, config: ModelConfig) -> None:
        self.steps = [
            Step(
                number,
                step.model_name,
                step.model_version,
                dict(sorted(step.input_map.items())),
                dict(sorted(step.output_map.items())),
            )
            for number, step in enumerate(config.ensemble_scheduling.step, 1)
        ]
        self._uses = Counter(step.model for step in self.steps)
        # Each with its position in the file.
        self._inputs = {tensor.name: index for index, tensor in enumerate(config.input)}
        self._outputs = {tensor.name: index for index, tensor in enumerate(config.output)}
        self._read = {tensor for step in self.steps for tensor in step.inputs.values()}
        self._writers: dict[str, list[Step]] = defaultdict(list)
        for step in self.steps:
            for tensor in step.outputs.values():
                self._writers[tensor].append(step)

    def label(self, step: Step) -> str:
        """The model's name, and the step's number if others call the same model."""
        return step.model if self._uses[step.model] == 1 else f"{step.model}#{step.number}"

    def run_order(self) -> list[Step]:
        """The steps, each after those that it reads from."""
        sorter: graphlib.TopologicalSorter[Step] = graphlib.TopologicalSorter()
        for step in self.steps:
            read = (tensor for tensor in step.inputs.values() if tensor not in self._inputs)
            sorter.add(step, *(writer for t in read for writer in self._writers.get(t, ())))
        return list(sorter.static_order())

    def problems(self) -> Iterator[str]:
        for step in self.steps:
            if not step.inputs:
                yield step.problem(f"{step} needs an input_map")
            if not step.outputs:
                yield step.problem(f"{step} needs an output_map")
        yield from self._written_twice()
        yield from self._never_written()
        yield from self._cycle()
        yield from self._never_read()

    def _written_twice(self) -> Iterator[str]:
        for tensor, (first, *others) in self._writers.items():
            if tensor in self._inputs:
                yield first.output_problem(
                    f"{first} writes tensor {tensor!r}, which is an input of the ensemble; "
                    "give it another name in output_map",
                    tensor,
                )
            elif others:
                second = "" if others[0] is first else f" and by {others[0]}"
                yield others[0].output_problem(
                    f"tensor {tensor!r} is written twice, by {first}{second}; "
                    "give each its own name in output_map",
                    tensor,
                )

    def _never_written(self) -> Iterator[str]:
        available = self._inputs.keys() | self._writers.keys()
        for step in self.steps:
            for name, tensor in step.inputs.items():
                if tensor not in available:
                    hint = choices(tensor, available - set(step.outputs.values()))
                    if name in available:  # the pair may be the wrong way round
                        hint += " (a key is the model's name, and a value is the ensemble's)"
                    text = f"{step}: nothing produces tensor {tensor!r}, for input {name!r}; {hint}"
                    yield step.problem(text, "input_map", (name,))
        for tensor in sorted(self._outputs.keys() - available):
            close = closest(tensor, self._writers.keys() - self._outputs.keys())
            yield at(
                f"nothing produces the ensemble's output {tensor!r}; "
                "make it a value in a step's output_map"
                + (f" (did you mean {close!r}?)" if close else ""),
                "output",
                self._outputs[tensor],
            )

    def _cycle(self) -> Iterator[str]:
        try:
            self.run_order()
        except graphlib.CycleError as error:
            cycle: list[Step] = error.args[1]  # each feeds the next, and the last is the first
            links = ", ".join(
                f"{reader} needs {min({*writer.outputs.values()} & {*reader.inputs.values()})!r} "
                f"from step {writer.number}"
                for writer, reader in itertools.pairwise(cycle)
            )
            yield cycle[0].problem(f"the steps form a cycle, so none of them can start: {links}")

    def _never_read(self) -> Iterator[str]:
        for tensor in sorted(self._inputs.keys() - self._read):
            yield at(
                f"the ensemble's input {tensor!r} is unused; "
                "make it a value in a step's input_map, or remove it",
                "input",
                self._inputs[tensor],
            )
        for tensor, (step, *_) in self._writers.items():
            if tensor not in self._read and tensor not in self._outputs:
                yield step.output_problem(
                    f"{step}: tensor {tensor!r} is unused; pass it to another step, "
                    "declare it as an output of the ensemble, or remove it from output_map",
                    tensor,
                )
