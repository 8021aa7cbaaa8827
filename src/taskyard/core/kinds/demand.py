def request_on_a_new_worker(group):
    return group.job.kind.request_on_new_worker(group.request)
