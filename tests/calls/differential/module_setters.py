from chosen import call
from project import config, training

config.set_rate(2)
for name, value in {"epochs": 7, "name": "long"}.items():
    setattr(config.settings, name, value)
print(call(config.describe), call(training.epochs))
