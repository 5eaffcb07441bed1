"""Every error that onnxjit raises: what went wrong, then what the user can do about it."""


class OnnxJitError(Exception):
    """The base of all errors. Its text ends with "To fix:" and an action."""

    def __init__(self, problem: str, fix: str, node: str = "") -> None:
        super().__init__(problem, fix)
        self.problem = problem
        self.fix = fix
        self.node = node

    def __str__(self) -> str:
        place = f"{self.node}: " if self.node else ""
        return f"{place}{self.problem}\nTo fix: {self.fix}"


class ModelError(OnnxJitError):
    """The model cannot be read, or breaks ONNX's rules."""


class UnsupportedError(ModelError):
    """The model uses something that onnxjit does not implement."""


class OptionError(OnnxJitError, ValueError):
    """An argument or an environment variable has a value that onnxjit does not accept."""


class InputError(OnnxJitError, ValueError):
    """The feeds do not match the model's inputs."""


class RunError(OnnxJitError):
    """A node cannot work on the sizes or the values that reach it."""


class SequenceError(RunError):
    """A sequence was misused. It is raised by `run`, even when loading could foresee it."""


class ModelWarning(UserWarning):
    """The model bends ONNX's rules in a way that has one sensible reading."""
