import pandas
from chosen import call

threshold = 2


def count(table):
    return len(table.query("value >= @threshold"))


print(call(count, pandas.DataFrame({"value": [1, 2, 3]})))
