import dataclasses
import functools
import typing

from chosen import call


@typing.runtime_checkable
class Sized(typing.Protocol):
    def size(self): ...


class Options(typing.TypedDict, total=False):
    rate: float


class Positive:
    def __set_name__(self, owner, name):
        self.name = f"_{name}"

    def __get__(self, instance, owner):
        return getattr(instance, self.name) if instance else self

    def __set__(self, instance, value):
        setattr(instance, self.name, abs(value))


@functools.total_ordering
class Box:
    width = Positive()

    def __init__(self, width):
        self.width = width

    def size(self):
        return self.width

    def __eq__(self, other):
        return self.width == other.width

    def __lt__(self, other):
        return self.width < other.width


@dataclasses.dataclass
class Node:
    child: "Node | None" = None
    scale: dataclasses.InitVar[int] = 1
    options: Options = dataclasses.field(default_factory=Options)


def work(box, node):
    match node:
        case Node(Node()):
            hints = typing.get_type_hints(Node)
            return isinstance(box, Sized), box >= Box(-1), Box.__hash__, sorted(hints), Options.__optional_keys__, node


print(call(work, Box(-2), Node(Node())))
