"""Clients for which nothing happens wait in one request, and still hear at once when something does."""

from concurrent.futures import ThreadPoolExecutor, wait

from taskyard.model.api import OutputQuery


def test_a_follower_that_has_seen_the_counts_gets_no_page_until_they_change(shared):
    job = shared.submit(["true"], hold=True)
    pages = shared.client.output(job, OutputQuery(wait=0.001, seen=""), follow=True)
    assert next(pages).progress.counts == {"held": 1}
    with ThreadPoolExecutor() as threads:
        second = threads.submit(next, pages)
        has_come = bool(wait([second], timeout=0.3).done)
        job.cancel()
    assert (has_come, second.result().progress.counts) == (False, {"cancelled": 1})
