"""The blocks of a guide, fitted to an engine on this machine."""

import re
import subprocess

from tests.test_docs import read


def blocks(guide, language, changes=()):
    text = read(f"docs/guides/{guide}.md").replace("0.0.0.0:7477", "127.0.0.1:0")
    for old, new in dict(changes).items():
        assert old in text
        text = text.replace(old, new)
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run(rig, block):
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    done = subprocess.run(["sh", "-exc", block], cwd=rig.dir, env=rig.env, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout
