"""Run the tutorials, and save their pictures: python docs/draw.py"""

import doctest
from pathlib import Path

import matplotlib.pyplot as plt

if __name__ == "__main__":
    here, flags = Path(__file__).parent, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    doctest.testfile(str(here / "tutorials.md"), module_relative=False, optionflags=flags)
    for number in plt.get_fignums():
        plt.figure(number).savefig(here / f"images/tutorial-{number}.png", dpi=80)
