"""Two servers on one PostgreSQL database, each with a home of its own."""

from taskyard.client.daemon import local
from tests.access.site import Site
from tests.rig import until


class Pair:
    """`first` and `second` are the servers' owners. `site` makes tokens at the first."""

    def __init__(self, rig, url):
        self.site, self.url, self.files = Site(rig), url, rig.dir.parent / "files"
        self.first, self.second = rig, self.site.machine("second")

    def start_first(self, *arguments, **settings):
        self.site.start("--store", self.url, "--files", self.files, *arguments, **settings)
        return self

    def start_second(self, *arguments):
        shared = "--store", self.url, "--files", self.files
        return self.second.cli("server", "start", "--no-worker", "--listen", "127.0.0.1:0", *shared, *arguments)

    def add_box(self):
        """A machine with a worker that has joined the first server."""
        box = self.site.machine("box")
        box.client = self.first.client
        join = self.site.token("box", "worker")
        box.add_worker("box", "--shared", "--cpus", 2, "--gpus", "none", env={"TASKYARD_JOIN": join})
        until(lambda: "attached as" in box.logs())
        return box


def status(rig):
    return local.status(rig.home)
