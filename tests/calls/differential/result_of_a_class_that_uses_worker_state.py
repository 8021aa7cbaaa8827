from chosen import call

resource = None


class Report:
    def refresh(self):
        return resource


def start():
    global resource
    resource = (number for number in range(3))


def work():
    return Report()


print(call(work, initializer=start).refresh())
