"""What runs where."""

from collections.abc import Iterable
from dataclasses import dataclass

from onnxjit.api.runner import Runner
from onnxjit.native.target import host_target
from onnxjit.runtime.executable import Executable
from onnxjit.runtime.image import HostCall


@dataclass(frozen=True)
class Placement:
    """Nodes are named as errors name them.

    A node in neither list has no work of its own: it is a constant, a size, a view or unused.
    """

    device: str
    instructions: str
    """The instruction set of the machine code, or "" if there is none."""
    kernels: int
    compiled: tuple[str, ...]
    """The nodes that run as machine code on `device`."""
    host: tuple[str, ...]
    """The nodes that run in Python, in whole or in part."""

    def __str__(self) -> str:
        device = f"{self.device} ({self.instructions})" if self.instructions else self.device
        kernels = _count(self.kernels, "kernel")
        return "\n".join(
            [
                f"device    {device}",
                f"compiled  {_count(len(self.compiled), 'node')} in {kernels}",
                f"host      {_count(len(self.host), 'node')}",
                *(f"          {node}" for node in self.host),
            ]
        )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _distinct(origins: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, origins)))


def placement_of(runner: Runner) -> Placement:
    if not isinstance(runner, Executable):
        from onnxjit.api.pipeline import Interpreted

        assert isinstance(runner, Interpreted)
        return Placement("cpu", "", 0, (), _distinct(runner.origins()))
    launches, requests = runner.launches, runner.image.requests
    host = _distinct(x.origin for x in requests if isinstance(x, HostCall))
    compiled = _distinct(x for launch in launches for x in launch.origins if x not in host)
    return Placement("cpu", host_target().isa, len(launches), compiled, host)
