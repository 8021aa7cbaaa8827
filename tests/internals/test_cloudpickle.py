"""A failure here means that cloudpickle has changed the layout on which `taskyard/internals` relies."""

import copyreg
import enum
import io
import typing

import cloudpickle
import pytest

from taskyard.internals import cloudpickle as layout

SCALE = 3


@pytest.fixture
def pickler():
    return cloudpickle.Pickler(io.BytesIO())


def test_a_function_can_be_rebuilt_with_other_globals(pickler):
    whole = layout.by_value(pickler.reducer_override(lambda number=2: number * SCALE))
    assert layout.take_globals(whole) == {"SCALE": 3}
    function = whole.make(*layout.parts_with_namespace(whole, {"SCALE": 5}))
    whole.fill(function, whole.state)
    assert function() == 10


def test_what_is_importable_is_left_to_pickle(pickler):
    assert layout.by_value(pickler.reducer_override(io.StringIO)) is None
    assert layout.by_value(pickler.reducer_override(cloudpickle.dumps)) is None
    assert layout.type_variable(typing.AnyStr) is None


def test_a_class_can_be_rebuilt_with_another_body_and_other_attributes(pickler):
    class Original:
        size = 1

    whole = layout.by_value(pickler.reducer_override(Original))
    copy = whole.make(*layout.class_parts(whole, None, {"__slots__": ()}))
    layout.class_attributes(whole.state)["size"] += 1
    whole.fill(copy, whole.state)
    assert copy is not Original and (copy.__name__, copy.size, hasattr(copy(), "__dict__")) == ("Original", 2, False)


def test_an_enum_can_be_rebuilt_with_other_members(pickler):
    whole = layout.by_value(pickler.reducer_override(enum.Enum("Colour", "RED")))
    copy = whole.make(*layout.class_parts(whole, {"RED": 1, "CRIMSON": 1}, {}))
    assert copy.CRIMSON is copy.RED


def test_a_type_variable_can_be_rebuilt_as_a_new_one():
    Bounded = typing.TypeVar("Bounded", bound=int)
    make, parts = layout.type_variable(Bounded)
    copy = make(*parts)
    assert copy is not Bounded and (copy.__name__, copy.__bound__) == ("Bounded", int)


def test_code_keeps_the_name_of_its_file():
    make, parts = layout.code_with_its_file((lambda: None).__code__)
    assert make(*parts).co_filename == __file__


def test_its_table_of_reducers_is_its_own_and_that_of_copyreg():
    assert dict(cloudpickle.Pickler.dispatch_table) == copyreg.dispatch_table | layout.own_reducers()
    assert not any(issubclass(kind, type) for kind in layout.own_reducers() if isinstance(kind, type))
