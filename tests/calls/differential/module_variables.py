from chosen import call
from project import config

config.RATE = 0.5
config.FOLDER = "elsewhere"
config.PATHS["input"] = "given"
del config.PATHS["obsolete"]
config.Limits.most = 3
print(call(config.describe))
