"""The planner written plainly: one episode, one tree and one row at a time.

It shares only the fitted experts and their error estimates with the real one, and it is meant
for experts and policies that draw nothing at random.
"""

import math
from itertools import product

import numpy as np

from gym_ope.dynamics import State
from gym_ope.dynamics.mixture.index import Query
from gym_ope.policies import Context


class Node:
    """A state, the policy's action there, and each expert's errors."""

    def __init__(self, problem, experts, state, step, memory=None, previous=None):
        self.problem, self.experts, self.step = problem, experts, step
        self.rng = np.random.default_rng(0)
        context = Context(state, np.array([step]), None, memory, previous)
        distribution, self.memory = problem.policy.decide(context)
        self.state = State(state, context.steps)
        shared = self.state._replace(memory=(None,) * len(experts.models))
        self.query = Query(shared, distribution.sample(self.rng))
        self.errors = experts.errors(self.query)[0]
        self.options = range(len(self.errors))
        self.visits, self.totals = [0] * len(self.errors), [0.0] * len(self.errors)
        self.closed, self.edges = set(), {}

    def follow(self, expert):
        """The reward, and the next node: None at the episode's end."""
        if expert not in self.edges:
            model = self.experts.models[expert]
            state, reward, ended = model.step(self.state, self.query.actions, self.rng)[1]
            state, child = state.astype(self.state.observations.dtype), None
            if not ended[0] and self.step + 1 < self.problem.data.horizon:
                history = self.memory, self.query.actions
                child = Node(self.problem, self.experts, state, self.step + 1, *history)
            self.edges[expert] = reward[0], child
        return self.edges[expert]


def step_weights(problem, experts):
    """What a transition error and a reward error at each step add to the bound."""
    (growth, slope), gamma, horizon = experts.constants, problem.gamma, problem.data.horizon
    return [
        (slope * sum(gamma**j * growth ** (j - t - 1) for j in range(t + 1, horizon)), gamma**t)
        for t in range(horizon)
    ]


def search(root, weights, penalties, budget):
    """UCT over as many steps as there are `weights`."""
    best, choice = math.inf, None

    def cost(node, expert, level):
        transition, reward = (node.errors[expert] + 1e-200) * penalties[expert]
        return weights[level][0] * transition + weights[level][1] * reward

    def select(node, level):
        if untried := [expert for expert in node.options if not node.visits[expert]]:
            return min(untried, key=lambda expert: cost(node, expert, level))

        def optimism(expert):
            bonus = math.sqrt(2 * math.log(sum(node.visits)) / node.visits[expert])
            return node.totals[expert] / node.visits[expert] - best * bonus

        return min((expert for expert in node.options if expert not in node.closed), key=optimism)

    def walk(node, level, total):
        expert = select(node, level)
        total += cost(node, expert, level)
        if total >= best or level == len(weights) - 1:
            node.closed.add(expert)
        elif (child := node.follow(expert)[1]) is None:
            total += sum(cost(node, expert, later) for later in range(level + 1, len(weights)))
            node.closed.add(expert)
        else:
            total = walk(child, level + 1, total)[1]
            if len(child.closed) == len(child.options):
                node.closed.add(expert)
        node.visits[expert] += 1
        node.totals[expert] += total
        return expert, total

    for _ in range(budget):
        if len(root.closed) < len(root.options):
            expert, total = walk(root, 0, 0.0)
            if total < best:
                best, choice = total, expert
    return choice


def start(problem, experts, episode):
    return Node(problem, experts, problem.data.observations[[problem.data.offsets[episode]]], 0)


def plan_episodes(problem, experts, episodes, penalties, budget, depth):
    """The experts used, step after step, and the return of each episode."""
    weights, choices, returns = step_weights(problem, experts), [], []
    for episode in episodes:
        node, total = start(problem, experts, episode), 0.0
        while node is not None:
            choices.append(search(node, weights[node.step :][:depth], penalties, budget))
            reward, child = node.follow(choices[-1])
            total += problem.gamma**node.step * reward
            if (node := child) is not None:
                forget(node)
        returns.append(total)
    return choices, returns


def forget(node):
    """Each step starts a new tree."""
    node.visits, node.totals = [0] * len(node.errors), [0.0] * len(node.errors)
    node.closed, node.edges = set(), {}


def every_sequence(problem, experts, episode):
    """The bound of each sequence of experts, by its recursive form."""
    (growth, slope), root, bounds = experts.constants, start(problem, experts, episode), {}
    for sequence in product(root.options, repeat=problem.data.horizon):
        node, drift, bound = root, 0.0, 0.0
        for step, expert in enumerate(sequence):
            transition, reward = node.errors[expert]
            bound += problem.gamma**step * (slope * drift + reward)
            drift = growth * drift + transition
            node = node.follow(expert)[1]
        bounds[sequence] = bound
    return bounds
