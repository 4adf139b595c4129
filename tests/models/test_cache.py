"""A folder of fits is only a cache: whatever is in it, the answer is that of a new fit."""

import json
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import Ridge

import gym_ope
from gym_ope.dynamics import fitting
from gym_ope.evaluators import Auto
from tests.models.kinds import case


def answer(folder, kind="delay", data=None, **options):
    own, policy, _, known = case(kind)
    found = Auto(cache=folder, **known | options).evaluate(replace(data or own), policy)
    return found.value, found.interval, found.diagnostics["method"]


@pytest.fixture
def fits(monkeypatch):
    """A list that grows with each search for a model."""
    calls, choose = [], fitting.chosen_traces
    monkeypatch.setattr(fitting, "chosen_traces", lambda *x: calls.append(1) or choose(*x))
    return calls


@pytest.mark.parametrize("kind", ["thin table", "delay", "networks", "records", "exogenous"])
def test_the_second_answer_is_the_same_and_fits_nothing(kind, tmp_path, fits):
    assert answer(tmp_path, kind) == answer(tmp_path, kind)
    assert len(fits) == 1
    (entry,) = tmp_path.iterdir()
    assert entry.stat().st_mode & 0o077 == 0 or sys.platform == "win32"


def test_the_key_is_the_content_the_options_and_the_release(tmp_path, fits, monkeypatch):
    data, policy, *_ = case("exact law")
    data.save(tmp_path / "log")
    gym_ope.fit(replace(data), cache=(folder := tmp_path / "fits"))
    Auto(cache=folder).evaluate(tmp_path / "log", policy, gamma=0.5)
    assert len(fits) == 1
    gym_ope.fit(replace(data, rewards=data.rewards + 1), cache=folder)
    gym_ope.fit(data[1:], cache=folder)
    gym_ope.fit(replace(data), cache=folder, effort=2)
    gym_ope.fit(replace(data), cache=folder, seed=1)
    monkeypatch.setattr("gym_ope.dynamics.fitted._release", lambda: "another")
    gym_ope.fit(replace(data), cache=folder)
    assert len(fits) == len(list(folder.iterdir())) == 6


def test_a_users_code_is_neither_stored_nor_answered_for(tmp_path):
    answer(tmp_path, "exact law")
    assert "Ridge" in answer(tmp_path, "exact law", learner=Ridge())[2]
    assert len(list(tmp_path.iterdir())) == 1


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_damaged_or_foreign_entry_means_a_refit_and_runs_nothing(tmp_path, fits):
    folder, sign = tmp_path / "fits", tmp_path / "ran"
    gym_ope.fit(case("exact law").data[1:], cache=tmp_path / "other")
    right, (entry,), (other,) = (
        answer(folder, "exact law"),
        folder.iterdir(),
        (tmp_path / "other").iterdir(),
    )
    whole = entry.read_bytes()

    def flipped(place):
        return whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]

    def naming(*tree):
        np.savez(entry, tree=np.frombuffer(json.dumps([entry.stem, tree]).encode(), np.uint8))
        return entry.read_bytes()

    np.savez(entry, tree=np.array([Touch(sign)], object))
    contents = [entry.read_bytes(), pickle.dumps(Touch(sign)), b"", other.read_bytes()]
    contents += [
        whole[: len(whole) // 2],
        flipped(whole.index(b"'shape': (") + 10),
        flipped(len(whole) // 2),
    ]
    for home, name in [("pathlib", "Path"), ("gym_ope.dynamics.storage", "Path")]:
        contents.append(naming("object", home, name, ["dict"]))
    for content in contents:
        entry.write_bytes(content)
        assert answer(folder, "exact law") == right
    assert not sign.exists()
    count = len(fits)
    assert (answer(folder, "exact law"), len(fits)) == (right, count)


def test_a_folder_that_cannot_be_written_costs_only_a_warning(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="was not kept"):
        assert answer(tmp_path / "file" / "fits", "exact law") == answer(None, "exact law")


def test_processes_share_a_folder_from_the_command_line(tmp_path):
    case("exact law").data.save(tmp_path / "log")
    (tmp_path / "rules.py").write_text("def push(state):\n    return int(state[0] < 0.5)\n")
    launch = "from gym_ope.cli import app; app()"
    arguments = ["compare", "log", "rules:push", "--cache", "fits", "--json"]

    def start(code):
        command = [sys.executable, "-c", code, *arguments]
        return subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE)

    outputs = [each.communicate()[0] for each in [start(launch), start(launch)]]
    unable = "import gym_ope.dynamics.fitting as f; f.Search = None; "
    outputs.append(start(unable + launch).communicate()[0])
    assert json.loads(outputs[0]) == json.loads(outputs[1]) == json.loads(outputs[2])
    assert len(list((tmp_path / "fits").iterdir())) == 1
