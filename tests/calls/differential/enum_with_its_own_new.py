import enum

from chosen import call


class Status(int, enum.Enum):
    OK = 200, "fine"
    GONE = 410, "gone"

    def __new__(cls, code, phrase):
        member = int.__new__(cls, code)
        member._value_, member.phrase = code, phrase
        return member


def work(status):
    return status.phrase, Status(410), Status.GONE + 1


print(call(work, Status.OK))
