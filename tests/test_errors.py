import pickle

from hlocall._errors import Hint, ShapeError


def test_each_reader_gets_the_hints_that_it_can_follow():
    error = ShapeError(
        "It is reversed.", Hint("Pass layout=.", "Pass --layout."), Hint("Sort it."), "\nSee the manual."
    )
    error = pickle.loads(pickle.dumps(ShapeError("In @f:", *error.args)))
    assert str(error) == "In @f: It is reversed. Pass layout=. Sort it.\nSee the manual."
    assert error.text("command") == "In @f: It is reversed. Pass --layout.\nSee the manual."
