import gc
from typing import NoReturn


def main() -> NoReturn:
    gc.set_threshold(100_000)  # importing makes no garbage, and looking for it is a tenth of a small job
    from .cli.main import main as run_command

    run_command()


if __name__ == "__main__":
    main()
