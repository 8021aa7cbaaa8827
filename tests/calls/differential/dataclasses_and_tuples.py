import collections
import dataclasses
import typing

from chosen import call

Pair = collections.namedtuple("Pair", "left right")
Id = typing.NewType("Id", int)


class Row(typing.NamedTuple):
    id: Id
    name: str = "none"


@dataclasses.dataclass(frozen=True, order=True, slots=True)
class Point:
    x: int
    tags: tuple = dataclasses.field(default_factory=tuple)


def work(point):
    return (
        dataclasses.replace(point, x=2),
        dataclasses.asdict(point),
        Pair(1, 2),
        Row(Id(3)),
        hasattr(point, "__dict__"),
    )


result = call(work, Point(1))
print(result, result[0] == Point(2), type(result[3]) is Row)
