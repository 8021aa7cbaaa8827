import logging.config

from chosen import call


class Tagged(logging.Filter):
    def filter(self, record):
        record.tag = "tag"
        return True


def work():
    log = logging.getLogger("app")
    log.debug("shown", extra={"step": 1})
    log.debug("secret", extra={"step": 2})


handler = {"class": "logging.StreamHandler", "stream": "ext://sys.stdout", "formatter": "own", "filters": [Tagged()]}
logging.config.dictConfig(
    {
        "version": 1,
        "formatters": {"own": {"format": "%(tag)s %(step)d %(message)s"}},
        "handlers": {"out": handler},
        "loggers": {"app": {"level": "DEBUG", "handlers": ["out"], "filters": [lambda record: record.msg != "secret"]}},
    }
)
call(work)
