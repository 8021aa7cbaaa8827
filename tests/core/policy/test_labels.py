"""Choosing workers by a choice of labels, and by the size of their temporary disk."""

import pytest


@pytest.mark.parametrize(
    ("labels", "suitable"),
    [
        ({"gpu": "a100|h100"}, "ab"),
        ({"gpu": "t4|h100", "disk": "ssd"}, "b"),
        ({"gpu": "a100|disk=hdd"}, "ac"),
        ({"gpu": "a100&disk=ssd|h100&disk=ssd"}, "b"),
        ({"gpu": "x|y"}, "d"),  # a value that has the sign in it still matches as it is
        ({"gpu": "t4|v100"}, ""),
    ],
)
def test_a_label_may_be_a_choice(desk, labels, suitable):
    desk.add_worker("a", labels={"gpu": "a100"})
    desk.add_worker("b", labels={"gpu": "h100", "disk": "ssd"})
    desk.add_worker("c", labels={"disk": "hdd"})
    desk.add_worker("d", labels={"gpu": "x|y"})
    assert desk.slots(desk.submit(9, labels=labels)) == dict.fromkeys(suitable, 1)


def test_a_queue_may_have_a_choice_of_labels(desk):
    desk.configure({"queues.fast.labels": "gpu=a100|h100"})
    for name in ("a100", "h100", "t4"):
        desk.add_worker(name, labels={"gpu": name})
    assert desk.slots(desk.submit(9, queue="fast")) == {"a100": 1, "h100": 1}


def test_tmp_selects_workers_and_allocates_nothing(desk):
    desk.add_worker("small", cpus=2, tmp_bytes=2**30)
    job = desk.submit(9, tmp="2G")
    (reason,) = desk.why(job).reasons
    assert reason.message == "1 worker is without 2G of temporary disk: small has 1G"
    assert f"taskyard update {job} --tmp 0B" in reason.remedy and not desk.why(job).can_fit
    desk.add_worker("large", cpus=2, tmp_bytes=2**31)
    assert desk.slots(job) == {"large": 2}
    desk.update(job, tmp="0B")
    assert desk.slots(job) == {"large": 2, "small": 2}
