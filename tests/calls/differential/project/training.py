from project.config import settings


def epochs():
    return settings.epochs
