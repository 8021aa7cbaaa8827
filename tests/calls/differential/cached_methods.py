import functools

from chosen import call


class Circle:
    def __init__(self, radius):
        self.radius = radius

    @functools.cached_property
    def area(self):
        return 3 * self.radius**2

    @staticmethod
    @functools.cache
    def unit():
        return Circle(1)

    @functools.singledispatchmethod
    def grow(self, amount):
        return "unknown"

    @grow.register
    def _(self, amount: int):
        return self.radius + amount

    doubled = functools.partialmethod(lambda self, factor: self.radius * factor, 2)


def work(circle):
    return circle.area, Circle.unit().area, circle.grow(1), circle.grow("x"), circle.doubled()


print(call(work, Circle(2)))
