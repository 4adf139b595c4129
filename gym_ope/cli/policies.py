"""Make the policies that a command names."""

from dataclasses import dataclass
from itertools import cycle
from typing import Annotated, Any, TypeAlias

import gymnasium as gym
import typer

import gym_ope
from gym_ope.errors import PolicyError

FORMS = (
    "An SB3 zip, RL Zoo run or d3rlpy file (loading runs their code), an ONNX or TorchScript file, "
    "a .npy table, module:function, the env's own @name, or @usual for the log's fitted behaviour."
)
USUAL = "@usual"
Source: TypeAlias = Annotated[str, typer.Argument(metavar="POLICY", help=FORMS)]


def _option(text: str, *flags: str) -> Any:
    return typer.Option(*flags, help=f"Policy: {text[0].lower()}{text[1:]}")


@dataclass(frozen=True)
class Acting:
    """The options of `as_policy`."""

    deterministic: Annotated[bool, _option("Take the greedy action.", "--deterministic")] = False
    epsilon: Annotated[float, _option("Mix in this share of uniform actions.")] = 0.0
    noise: Annotated[float, _option("Add Gaussian noise to Box actions.")] = 0.0
    batched: Annotated[bool, _option("The function takes batches.", "--batched")] = False
    vec_normalize: Annotated[
        list[str] | None, _option("A VecNormalize file, or none: once, or for each policy.")
    ] = None
    frame_stack: Annotated[int | None, _option("How many frames the model reads.")] = None
    wrapped: Annotated[bool, _option("The log has an RL Zoo run's wrappers.", "--wrapped")] = False
    outputs: Annotated[
        str | None, _option("What it returns: logits, probabilities, values or actions.")
    ] = None
    modify: Annotated[bool, _option("The function changes usual care's action.", "--modify")] = (
        False
    )

    def for_env(self, source: str, env: gym.Env[Any, Any]) -> "gym_ope.Policy":
        if source.startswith("@"):
            return gym_ope.reference_policy(env, source[1:], **self._options([source])[0])
        return gym_ope.as_policy(source, env.action_space, **self._options([source])[0])

    def for_log(
        self, sources: list[str], data: "gym_ope.Dataset", rule: bool, seed: int
    ) -> list["gym_ope.Policy"]:
        from gym_ope.evaluators.comparison import blaming
        from gym_ope.policies.convert import load_object
        from gym_ope.progress import track

        policies = []
        for source, options in zip(track(sources, "Loading"), self._options(sources), strict=True):
            with blaming(source):
                if source == USUAL or self.modify:
                    usual = gym_ope.behaviour_policy(data, seed=seed)
                    own = usual if source == USUAL else usual.modified(load_object(source))
                    policies.append(gym_ope.as_policy(own, **options))
                else:
                    policies.append(_for_log(source, data, rule, options))
        return policies

    def _options(self, sources: list[str]) -> list[dict[str, Any]]:
        paths: list[Any] = self.vec_normalize or [None]
        if len(paths) not in (1, len(sources)):
            raise PolicyError(
                f"--vec-normalize was given {len(paths)} times for {len(sources)} policies. "
                "Give it once for all of them, or once for each, in their order."
            )
        given = {key: value for key, value in vars(self).items() if value and key != "modify"}
        pairs = zip(sources, cycle(paths))
        return [given | {"vec_normalize": _statistics(*pair)} for pair in pairs]


def _statistics(source: str, path: str | None) -> Any:
    """For a saved model, "none" vouches that it needs none. Other policies never take any."""
    if path != "none":
        return path
    return False if source.endswith(".zip") else None


def _for_log(
    source: str, data: "gym_ope.Dataset", rule: bool, options: dict[str, Any]
) -> "gym_ope.Policy":
    from gym_ope.policies.convert import load_object

    if source.startswith("@"):
        # Only a registered id: `gym.make` would import whatever module the log named.
        if data.env_id not in gym.registry:
            raise PolicyError("The log names no registered env. Give a file or module:function.")
        return gym_ope.reference_policy(gym.spec(data.env_id), source[1:], **options)
    loaded = load_object(source)
    if rule and callable(loaded):
        loaded = data.policy_from_rows(loaded)
    return gym_ope.as_policy(loaded, data.action_space, **options)
