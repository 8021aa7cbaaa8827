import pandas
from chosen import call


def show(table):
    return str(table.query("value > 0"))


pandas.options.display.float_format = "{:.1f}".format
print(call(show, pandas.DataFrame({"value": [0, 1 / 3]})))
