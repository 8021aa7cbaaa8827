import logging

log = logging.getLogger(__name__)
log.addHandler(logging.FileHandler("module.log"))


def work():
    log.info("from the module")
