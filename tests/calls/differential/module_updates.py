from chosen import call
from project import config

config.OUTPUTS.update({"folder": "given"})
print(call(config.outputs))
