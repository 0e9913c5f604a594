"""How long the command and the import take."""

import subprocess
import sys
import time
from statistics import median


def seconds(*arguments):
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


async def main(rounds):
    for arguments in ("-c", "pass"), ("-c", "import turnstream"), ("-m", "turnstream", "--help"):
        print(f"python {' '.join(arguments)}: {median(seconds(*arguments) for _ in range(3 * rounds)):.3f} s")
