"""Stable-Baselines3 callbacks: log a training run, or score one against a log."""

import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from gym_ope.data import Dataset, load
from gym_ope.data.dataset import PathName
from gym_ope.evaluators.base import Evaluator, evaluate_on
from gym_ope.evaluators.comparison import chosen_evaluator
from gym_ope.extras import needs_extra
from gym_ope.inference import Estimate
from gym_ope.nuisance.log import kept_log
from gym_ope.nuisance.problem import Problem
from gym_ope.policies import Policy, as_policy

with needs_extra("sb3", "A training callback"):
    from stable_baselines3.common.callbacks import BaseCallback, EventCallback

    from gym_ope.policies.sb3.archive import generators_preserved
    from gym_ope.recording.training import RecordTraining

__all__ = ["OffPolicyEvalCallback", "RecordTraining"]


class OffPolicyEvalCallback(EventCallback):
    """`EvalCallback` with a log in place of the env. Training goes exactly as it would without.

    A checkpoint is the new best if its estimate is the highest so far and its verdict is not
    "unsupported". `estimates` holds an `Estimate` for each of `evaluations_timesteps`.

    Args:
        data: A log of the env's raw observations and rewards, or its directory.
        callback_on_new_best: Such as `StopTrainingOnRewardThreshold`.
        callback_after_eval: Such as `StopTrainingOnNoModelImprovement`.
        eval_freq: Calls between evaluations. Each call is one step of every training env.
        log_path: A folder for `evaluations.npz`.
        best_model_save_path: A folder for `best_model.zip` and, under VecNormalize, the
            statistics that it was scored with, `best_vecnormalize.pkl`.
        deterministic: Score the greedy policy, as `EvalCallback` does.
        gamma: The discount of the score, which need not be that of training.
        evaluator: `Auto()` by default. What it fits to the log alone is kept between evaluations.
        wrapped: The log was made through the training env's custom `VecEnvWrapper`s.

    >>> import gym_ope
    >>> from stable_baselines3 import A2C
    >>> data = gym_ope.collect("SparseGrid-v0", np.full((12, 4), 0.25), 200, seed=0)
    >>> callback = OffPolicyEvalCallback(data, eval_freq=50, gamma=0.98, verbose=0)
    >>> _ = A2C("MlpPolicy", "SparseGrid-v0", seed=0).learn(100, callback=callback)
    >>> callback.evaluations_timesteps
    [50, 100]
    """

    def __init__(
        self,
        data: Dataset | PathName,
        callback_on_new_best: BaseCallback | None = None,
        callback_after_eval: BaseCallback | None = None,
        *,
        eval_freq: int = 10_000,
        log_path: PathName | None = None,
        best_model_save_path: PathName | None = None,
        deterministic: bool = True,
        verbose: int = 1,
        gamma: float = 1.0,
        seed: int | None = 0,
        evaluator: Evaluator[Any] | None = None,
        wrapped: bool = False,
    ) -> None:
        super().__init__(callback_after_eval, verbose=verbose)
        data = load(data) if isinstance(data, str | os.PathLike) else data
        self._log = kept_log(data, gamma, seed)
        self.evaluator, self.deterministic = chosen_evaluator(evaluator), deterministic
        self.wrapped = wrapped
        self.eval_freq, self.callback_on_new_best = eval_freq, callback_on_new_best
        if callback_on_new_best is not None:
            callback_on_new_best.parent = self
        self.log_path, self.best_model_save_path = log_path, best_model_save_path
        self.estimates: list[Estimate] = []
        self.evaluations_timesteps: list[int] = []
        self.best_estimate: Estimate | None = None
        # SB3's stopping callbacks read these names.
        self.best_mean_reward = self.last_mean_reward = -np.inf

    def _init_callback(self) -> None:
        # A log that does not fit the agent fails now, not after `eval_freq` steps.
        Problem(self._log, self._policy())
        for folder in (self.log_path, self.best_model_save_path):
            if folder is not None:
                Path(folder).mkdir(parents=True, exist_ok=True)
        if self.callback_on_new_best is not None:
            self.callback_on_new_best.init_callback(self.model)

    def _on_step(self) -> bool:
        if self.eval_freq <= 0 or self.n_calls % self.eval_freq:
            return True
        with generators_preserved():
            estimate = evaluate_on(self.evaluator, self._log, self._policy())
        self.estimates.append(estimate)
        self.evaluations_timesteps.append(self.num_timesteps)
        self.last_mean_reward = estimate.value
        self._report(estimate)
        is_best = estimate.verdict != "unsupported" and estimate.value > self.best_mean_reward
        return (self._keep_as_best(estimate) if is_best else True) and self._on_event()

    def _on_training_end(self) -> None:
        if self.estimates and self.best_estimate is None:
            reason = self.estimates[-1].reason
            text = f"The log supported no checkpoint, so none is the best. {reason}"
            warnings.warn(text, stacklevel=2)

    def update_child_locals(self, locals_: dict[str, Any]) -> None:
        for child in (self.callback, self.callback_on_new_best):
            if child is not None:
                child.update_locals(locals_)

    def _policy(self) -> Policy:
        return as_policy(self.model, deterministic=self.deterministic, wrapped=self.wrapped)

    def _report(self, estimate: Estimate) -> None:
        if self.verbose >= 1:
            print(f"Off-policy evaluation at {self.num_timesteps:,} timesteps\n{estimate}")
        if self.log_path is not None:
            self._save_history(Path(self.log_path) / "evaluations.npz")
        self.logger.record("ope/value", estimate.value)
        self.logger.record("ope/low", estimate.interval[0])
        self.logger.record("ope/high", estimate.interval[1])
        self.logger.record("ope/verdict", estimate.verdict)
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)

    def _save_history(self, path: Path) -> None:
        np.savez(
            path,
            timesteps=self.evaluations_timesteps,
            results=[[estimate.value] for estimate in self.estimates],
            intervals=[estimate.interval for estimate in self.estimates],
            verdicts=[estimate.verdict for estimate in self.estimates],
        )

    def _keep_as_best(self, estimate: Estimate) -> bool:
        self.best_estimate, self.best_mean_reward = estimate, estimate.value
        if self.verbose >= 1:
            print("New best estimate")
        if self.best_model_save_path is not None:
            self._save_best(Path(self.best_model_save_path))
        return self.callback_on_new_best is None or self.callback_on_new_best.on_step()

    def _save_best(self, folder: Path) -> None:
        """The earlier best stays whole until its successor is."""
        parts: dict[str, Any] = {"best_model.zip": self.model}
        if (normaliser := self.model.get_vec_normalize_env()) is not None:
            parts["best_vecnormalize.pkl"] = normaliser
        for name, part in parts.items():
            part.save(str(folder / f".{name}"))
        for name in parts:
            (folder / f".{name}").replace(folder / name)
