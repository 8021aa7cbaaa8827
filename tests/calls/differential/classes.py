import abc
import typing

from chosen import call

T = typing.TypeVar("T")


class Shape(abc.ABC, typing.Generic[T]):
    @abc.abstractmethod
    def area(self): ...

    class Unit:
        pass


class Square(Shape[int]):
    __slots__ = ("__side",)

    def __init__(self, side):
        super().__init__()
        self.__side = side

    def area(self):
        return self.__side**2


class Bare:
    __slots__ = ("value",)


def work(square):
    refusals = []
    for attempt in (Shape, lambda: setattr(Bare(), "other", 1)):
        try:
            attempt()
        except (TypeError, AttributeError) as error:
            refusals.append(type(error).__name__)
    return square.area(), Square(3), Shape.Unit.__qualname__, refusals


area, square, *rest = call(work, Square(2))
print(area, square.area(), type(square) is Square, rest)
