"""The blocks of a guide, fitted to an engine on this machine."""

import subprocess

from tests.test_docs import blocks


def fitted(guide, language, changes=()):
    return blocks(f"docs/guides/{guide}.md", language, {"0.0.0.0:7477": "127.0.0.1:0"} | dict(changes))


def run(rig, block):
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    done = subprocess.run(["sh", "-exc", block], cwd=rig.dir, env=rig.env, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout
