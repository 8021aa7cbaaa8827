"""The entry point. It imports the rest only once a Ctrl-C can be caught."""


def main() -> None:
    import gc

    gc.set_threshold(50_000)  # most commands end before they have made this many objects, nearly all by importing
    try:
        from taskyard.cli import main as command_line

        command_line.main()
    except KeyboardInterrupt:
        import signal

        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)


if __name__ == "__main__":
    main()
