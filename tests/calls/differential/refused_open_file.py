from chosen import call

with open("out", "w", buffering=1) as out:

    def work():
        print("line", file=out)

    call(work)
with open("out") as written:
    print(written.read())
