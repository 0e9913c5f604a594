import argparse
from pathlib import Path

from turnstream.schemas import generate

parser = argparse.ArgumentParser(prog="python -m turnstream.schemas", description="Write the protocol's schemas.")
parser.add_argument("folder", type=Path)
folder = parser.parse_args().folder
try:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in generate().items():
        (folder / name).write_bytes(text.encode())
except OSError as error:
    parser.exit(1, f"Cannot write to {folder}: {error.strerror}. Name a folder that you may write to.\n")
