import csv
import decimal
import socket

from chosen import call


def work():
    return decimal.Decimal(1) / 3, csv.field_size_limit(), socket.getdefaulttimeout()


decimal.getcontext().prec = 5
csv.field_size_limit(7)
socket.setdefaulttimeout(90)
print(call(work))
