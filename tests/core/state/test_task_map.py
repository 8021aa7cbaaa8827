from hypothesis import given
from hypothesis import strategies as st

from taskyard.core.state.task_map import TaskMap
from taskyard.model.task_status import Queued

SIZE = 12
edits = st.tuples(st.integers(0, SIZE - 1), st.integers(1, SIZE), st.integers(0, 2), st.booleans())


@given(st.lists(edits))
def test_it_agrees_with_a_plain_list_and_so_do_its_saved_rows(edits):
    first = Queued()
    tasks, plain, rows = TaskMap(SIZE, [(0, first)], saved=False), [first] * SIZE, {}
    for start, length, attempts, save in [*edits, (0, 1, 0, True)]:
        stop, status = min(start + length, SIZE), Queued(attempts=attempts)
        tasks.set(start, stop, status)
        plain[start:stop] = [status] * (stop - start)
        assert [tasks.at(position) for position in range(SIZE)] == plain
        for position, saved in tasks.take_changes() if save else ():
            rows.pop(position) if saved is None else rows.update({position: saved})
    assert rows == {at: status for at, status in enumerate(plain) if at == 0 or plain[at - 1] != status}


def test_a_million_tasks_are_one_run_until_they_start(desk):
    job = desk.submit(1_000_000)
    desk.add_worker("a", cpus=2)
    desk.finish(job)
    assert len(desk.store.runs[job]) == 4  # succeeded, two assignments, waiting
