"""Runs a study on a cluster at the pace that a file asks for, and prints what it hears."""

import json
import sys
import time
from pathlib import Path

from fedprompt import api

out, pace, settings = Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3])


class Paced(api.Observer):
    def note(self, text):
        print(text, flush=True)

    def round_finished(self, record):
        print(f"round {record['round']}", flush=True)
        if pace.read_text() == "slow":
            time.sleep(record["round"])  # The slower the machine, the longer the rounds last.
        if pace.read_text() == "hold":
            print("held", flush=True)
            while pace.read_text() != "fast":
                time.sleep(0.1)
            raise KeyboardInterrupt


try:
    api.simulate(out=out, settings=settings, observer=Paced())
except KeyboardInterrupt:
    api.simulate(out=out, resume=True, observer=Paced())
