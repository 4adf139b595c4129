"""On a log, an adapter must agree with the way that its object acts by itself."""

import numpy as np
import pytest
import torch
from torch import nn

from gym_ope import collect
from gym_ope.errors import PolicyError
from gym_ope.policies import as_policy
from tests.policies.support import THREE, TORQUE, Noise, make_model


def log(space=THREE):
    zero = np.zeros(space.shape, space.dtype)
    return collect(Noise(space), as_policy(lambda _: zero, space, epsilon=1), 20, seed=0)


class Agent(nn.Linear):
    def __init__(self, choose, width=3):
        torch.manual_seed(0)
        super().__init__(3, width)
        self.choose, self.n_calls = choose, 0

    def act(self, observation):
        self.n_calls += 1
        return self.choose(self(torch.from_numpy(observation)))


def epsilon_greedy(values):
    return torch.randint(3, ()) if torch.rand(()) < 0.1 else values.argmax()


@pytest.mark.parametrize("name", ["PPO", "RecurrentPPO", "SAC"])
def test_an_agent_whose_predict_differs_only_at_logged_rows_is_refused(name):
    model = make_model(name, Noise(THREE if name == "PPO" else TORQUE))
    policy, data = as_policy(model), log(model.action_space)
    policy.for_log(data)
    predict = model.predict
    model.predict = lambda observations, **options: predict(-observations, **options)
    with pytest.raises(PolicyError, match="the model's predict takes"):
        policy.for_log(data)


@pytest.mark.parametrize("choose", [torch.argmax, epsilon_greedy])
def test_action_values_are_not_taken_for_logits(choose):
    agent, data = Agent(choose), log()
    with pytest.raises(PolicyError, match="act takes the best action in"):
        as_policy(agent, THREE).for_log(data)
    for options in ({"outputs": "values"}, {"outputs": "logits"}, {"deterministic": True}):
        as_policy(agent, THREE, **options).for_log(data)


def test_a_check_that_cannot_run_is_no_pass():
    class Exploring(Agent):
        def act(self, observation, epsilon):
            return epsilon_greedy(self(observation))

    agent, data = Exploring(None), log()
    with pytest.raises(PolicyError, match=r"act fails on a logged row.*epsilon"):
        as_policy(agent, THREE).for_log(data)
    as_policy(agent, THREE, outputs="values").for_log(data)
    policy = as_policy(model := make_model("PPO", Noise(THREE)))
    model.predict = lambda *_, **__: 1 / 0
    with pytest.raises(PolicyError, match="predict fails on a logged row"):
        policy.for_log(data)


def test_a_method_that_samples_the_softmax_passes_and_leaves_no_trace():
    agent, data = Agent(lambda logits: torch.multinomial(logits.softmax(-1), 1).item()), log()
    before = torch.get_rng_state()
    as_policy(agent, THREE).for_log(data)
    assert agent.n_calls == 0
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("space", "choose", "width"), [(THREE, torch.argmin, 3), (TORQUE, torch.tanh, 2)]
)
def test_a_method_that_takes_other_actions_than_forward_is_refused(space, choose, width):
    agent, data = Agent(choose, width), log(space)
    with pytest.raises(PolicyError, match="but its forward favours"):
        as_policy(agent, space, deterministic=True).for_log(data)
    as_policy(nn.Sequential(agent), space).for_log(data)


def test_a_network_that_mixes_the_rows_of_a_batch_is_refused():
    torch.manual_seed(0)
    with pytest.raises(PolicyError, match="alone than in a batch"):
        as_policy(nn.Sequential(nn.Linear(3, 3), nn.Softmax(0)), THREE).for_log(log())


@pytest.mark.parametrize("precision", [torch.float32, torch.float16, torch.bfloat16])
def test_rounding_and_chance_are_no_mismatch(precision):
    class Sampling(nn.Module):
        def forward(self, chances):
            return torch.multinomial(chances.float(), 1)

    torch.manual_seed(0)
    layers = [nn.Linear(3, 256), nn.BatchNorm1d(256), nn.Linear(256, 3), nn.Softmax(-1)]
    for module in (nn.Sequential(*layers), nn.Sequential(*layers, Sampling())):
        as_policy(module.to(precision), THREE).for_log(log())
