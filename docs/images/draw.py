"""Redraw the pictures in this folder: `python docs/images/draw.py`."""

import re
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from matplotlib import pyplot
from PIL import Image

import gym_ope
from gym_ope.evaluators import DR, FQE, IS, PDIS, SCOPE, Auto
from gym_ope.reporting import plot_estimates

FOLDER = Path(__file__).resolve().parent
ENV, GAMMA = "SparseGrid-v0", 0.98


def safe(epsilon):
    return gym_ope.reference_policy(ENV, "safe", epsilon=epsilon)


def draw_comparison():
    data = gym_ope.collect(ENV, safe(0.5), 300, seed=0)
    policies = {f"{epsilon:.0%} random": safe(epsilon) for epsilon in (0.1, 0.3, 0.6, 0.8)}
    truth = {name: gym_ope.true_value(ENV, each, gamma=GAMMA) for name, each in policies.items()}
    evaluators = IS(), PDIS(), PDIS(weighted=True), DR(), SCOPE(), FQE(), Auto()
    estimates = [each.evaluate(data, policies["30% random"], gamma=GAMMA) for each in evaluators]

    figure, (left, right) = pyplot.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    plot_estimates(gym_ope.compare(data, policies, gamma=GAMMA), truth=truth, ax=left)
    plot_estimates(estimates, truth=truth["30% random"], ax=right)
    left.set_title("Four policies, from one log of 300 episodes", pad=24, size="medium")
    right.set_title('Seven evaluators on "30% random"', pad=24, size="medium")
    figure.savefig("comparison.png", dpi=130)


def run_page(name):
    page = (FOLDER.parent / name).read_text()
    exec("".join(re.findall(r"(?ms)^```python\n(.*?)^```$", page)), {})


if __name__ == "__main__":
    with TemporaryDirectory() as scratch, chdir(scratch):
        draw_comparison()
        run_page("reports.md")
        run_page("model.md")
        for path in Path().glob("*.png"):
            small = Image.open(path).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
            small.save(FOLDER / path.name, optimize=True)
