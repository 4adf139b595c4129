import subprocess
import sys

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from gym_ope import Dataset, LogError
from tests.data.clinic import read, study
from tests.data.logs import SPACES, assert_same, full_log, random_log

pytestmark = pytest.mark.filterwarnings("ignore:.*None:UserWarning")
FORMATS = pytest.mark.parametrize("data_format", ["hdf5", "arrow"])


@pytest.fixture(autouse=True)
def local_datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


def foreign(*infos, **options):
    """FrozenLake episodes of two steps, written by Minari alone."""
    steps = {"actions": np.array([2, 1]), "rewards": [0.0, 1.0], "truncations": [False, False]}
    steps |= {"observations": np.array([0, 1, 5]), "terminations": [False, True]}
    buffers = [EpisodeBuffer(infos=info, **steps) for info in infos]
    return minari.create_dataset_from_buffers("lake-v0", buffers, "FrozenLake-v1", **options)


@FORMATS
@pytest.mark.parametrize("kind", SPACES)
def test_every_space_round_trips_and_images_are_lossless(kind, data_format):
    data = random_log(kind=kind)
    data.to_minari("team/log-v0", data_format=data_format)
    assert_same(Dataset.from_minari("team/log-v0"), data)


@FORMATS
def test_every_optional_field_round_trips(data_format):
    dataset = full_log().to_minari("log-v0", data_format=data_format, author="A. Nurse")
    assert_same(Dataset.from_minari(dataset), full_log())
    assert dataset.storage.metadata["author"] == {"A. Nurse"}
    short = dataset.filter_episodes(lambda episode: len(episode) < 3)
    assert Dataset.from_minari(short).episode_ids.tolist() == ["7", "é"]


@FORMATS
def test_clusters_times_gaps_and_unknown_outcomes_round_trip(data_format):
    for number, data in enumerate([study(), read({"site": [3, 3, 3, 1, 1]}, cluster="site")]):
        dataset = data.to_minari(f"log-v{number}", data_format=data_format)
        assert_same(Dataset.from_minari(dataset), data)


@FORMATS
def test_minari_finds_each_propensity_in_the_row_after_its_action(data_format):
    data = random_log()
    episode = data.to_minari("log-v0", data_format=data_format)[0]
    assert episode.infos["log_propensity"].shape == (4, 1)
    np.testing.assert_array_equal(episode.infos["log_propensity"][1:, 0], data.log_propensities[:3])
    assert episode.observations.tolist() == [*data.observations[:3], data.next_observations[2]]


def test_a_reused_buffer_is_copied_and_jax_is_not_needed(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    states = np.arange(4.0).reshape(4, 1)
    space = spaces.Box(0, 3, (1,), np.float64)
    data = random_log(
        [3], observations=states[:-1], next_observations=states[1:], observation_space=space
    )
    states[:] = 3
    assert data.to_minari("log-v0")[0].observations.ravel().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("propensities", [[0.5, 0.25], [0.0, 0.5, 0.25]])
def test_a_foreign_dataset_brings_its_env_and_infos_of_either_length(propensities):
    infos = {"p": np.array(propensities), "cell": {"kind": ["start", "ice", "hole"]}}
    data = Dataset.from_minari(foreign(infos, {**infos, "rare": np.ones(3)}), propensity="p")
    assert (data.env_id, data.horizon) == ("FrozenLake-v1", 100)
    assert data.observation_space == gym.make("FrozenLake-v1").observation_space
    assert data.observations.tolist() == [0, 1, 0, 1]
    assert data.next_observations.tolist() == [1, 5, 1, 5]
    np.testing.assert_allclose(np.exp(data.log_propensities), [0.5, 0.25] * 2)
    assert {k: v.tolist() for k, v in data.infos.items()} == {"cell/kind": ["ice", "hole"] * 2}


def test_a_dataset_without_propensities_has_none_and_takes_a_horizon():
    data = Dataset.from_minari(foreign(None, data_format="arrow"), horizon=7)
    assert (data.log_propensities, data.horizon, data.returns().tolist()) == (None, 7, [1])


def test_propensities_that_are_not_everywhere_are_refused():
    dataset = foreign({"propensity": np.full(3, 0.5)}, None)
    with pytest.raises(LogError, match="not there for every step"):
        Dataset.from_minari(dataset)
    complete = dataset.filter_episodes(lambda episode: episode.id == 0)
    assert np.exp(Dataset.from_minari(complete).log_propensities).tolist() == [0.5, 0.5]
    with pytest.raises(LogError, match="No info 'p'"):
        Dataset.from_minari(complete, propensity="p")


def test_what_minari_cannot_hold_or_find_is_refused_before_writing(tmp_path):
    broken = random_log(observations=[2] * 6, next_observations=[2, 3, 2, 2, 2, 2])
    with pytest.raises(LogError, match="episode 0, step 1: the next observation"):
        broken.to_minari("log-v0")
    with pytest.raises(ValueError, match="Malformed"):
        random_log().to_minari("no version")
    with pytest.raises(LogError, match="no local Minari dataset 'log-v0'"):
        Dataset.from_minari("log-v0")
    assert not list(tmp_path.iterdir())


def test_an_existing_dataset_is_never_overwritten():
    random_log().to_minari("log-v0")
    with pytest.raises(ValueError, match="already exists"):
        random_log(seed=1).to_minari("log-v0")
    assert_same(Dataset.from_minari("log-v0"), random_log())


@pytest.mark.parametrize("module", ["minari", "PIL", "h5py"])
def test_a_missing_extra_gives_the_install_command(monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    for call in (Dataset.from_minari, random_log().to_minari):
        with pytest.raises(ImportError, match=r'pip install "gym-ope\[minari\]"'):
            call("log-v0")


def test_a_dataset_needs_none_of_the_readers_libraries():
    code = "import sys, gym_ope.data; print({'minari', 'pandas', 'pyarrow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("column", ["observations", "actions", "truncations"])
def test_an_episode_of_the_wrong_length_is_named(column):
    dataset = foreign(None, None)
    with h5py.File(dataset.storage.data_path / "main_data.hdf5", "a") as file:
        values = file["episode_1"].pop(column)[:-1]
        file["episode_1"][column] = values
    with pytest.raises(LogError, match=f"episode 1 has {len(values)} {column} for 2 rewards"):
        Dataset.from_minari(dataset)


class Unknown(gym.Wrapper):
    pass


def pendulum(wrap, lengths):
    buffers = [
        EpisodeBuffer(
            observations=np.zeros((n + 1, 3), np.float32),
            actions=np.zeros((n, 1), np.float32),
            rewards=np.zeros(n),
            terminations=np.zeros(n, bool),
            truncations=np.arange(n) == n - 1,
        )
        for n in lengths
    ]
    return minari.create_dataset_from_buffers("swing-v0", buffers, wrap(gym.make("Pendulum-v1")))


@pytest.mark.parametrize(
    ("wrap", "lengths"),
    [(lambda env: gym.wrappers.MaxAndSkipObservation(env, 4), [9, 3]), (Unknown, [50, 50, 3])],
)
def test_the_horizon_counts_the_agents_steps(wrap, lengths):
    data = Dataset.from_minari(pendulum(wrap, lengths))
    assert (data.horizon, data.finished.tolist()) == (50, [n == 50 for n in lengths])


def test_a_limit_that_neither_the_spec_nor_the_episodes_show_must_be_given():
    dataset = pendulum(Unknown, [9, 3])
    with pytest.raises(LogError, match="Unknown may skip frames"):
        Dataset.from_minari(dataset)
    assert Dataset.from_minari(dataset, horizon=50).horizon == 50


def without_spec(lengths, space=None, truncated=(), **options):
    space = space or spaces.Discrete(2)
    buffers = [
        EpisodeBuffer(
            observations=np.ones((n + 1, *space.shape), space.dtype),
            actions=np.zeros(n, int),
            rewards=np.zeros(n),
            terminations=(np.arange(n) == n - 1) & (n not in truncated),
            truncations=(np.arange(n) == n - 1) & (n in truncated),
        )
        for n in lengths
    ]
    options |= {"observation_space": space, "action_space": spaces.Discrete(2)}
    return minari.create_dataset_from_buffers(f"bare-v{sum(lengths)}", buffers, **options)


def test_with_no_spec_the_horizon_is_shown_by_the_episodes_or_given():
    assert Dataset.from_minari(without_spec([9, 9, 3], truncated=[9])).horizon == 9
    assert Dataset.from_minari(without_spec([1, 1])).horizon == 1
    dataset = without_spec([9, 3])
    with pytest.raises(LogError, match=r"no spec.*horizon="):
        Dataset.from_minari(dataset)
    assert Dataset.from_minari(dataset, horizon=200).horizon == 200


@FORMATS
def test_jpeg_frames_are_read_only_when_allowed(data_format):
    frames = spaces.Box(0, 255, (32, 32, 3), np.uint8)
    lossy = without_spec([1, 1], frames, data_format=data_format)
    with pytest.raises(LogError, match=r"JPEG.*jpeg_encoding=False"):
        Dataset.from_minari(lossy)
    assert len(Dataset.from_minari(lossy, allow_jpeg=True)) == 2
    exact = without_spec([2, 2], frames, data_format=data_format, jpeg_encoding=False)
    assert (Dataset.from_minari(exact).observations == 1).all()
