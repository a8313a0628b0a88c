"""The entry point of `python -m wsinorm`."""

from wsinorm.cli import run_and_exit

if __name__ == "__main__":
    run_and_exit()
