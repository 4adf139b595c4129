"""What if a clinic always kept to its protocol? Its CSV has no propensities.

The patients come from the sepsis simulator, so the exact answer is known too.
"""

import gymnasium as gym
import numpy as np
import pandas as pd

import gym_ope

TREATMENTS = np.array(
    [
        "none",
        "vasopressors",
        "ventilation",
        "ventilation+vasopressors",
        "antibiotics",
        "antibiotics+vasopressors",
        "antibiotics+ventilation",
        "all three",
    ]
)
sepsis = gym.make("Sepsis-v0")


def protocol(rows):
    """Ventilate for low oxygen, and give antibiotics for a high heart rate or blood pressure."""
    is_high = (rows["heart_rate"] == 2) | (rows["blood_pressure"] == 2)
    return TREATMENTS[4 * is_high + 2 * (rows["oxygen"] == 0)]


def chart(observations):
    return pd.DataFrame(sepsis.unwrapped.decode(observations))


protocol_table = protocol(chart(np.arange(sepsis.observation_space.n)))[:, None] == TREATMENTS


def export_records(path):
    """What a hospital would hand over: text ids, dates, named treatments, rows in no order."""
    clinicians = gym_ope.as_policy(protocol_table, epsilon=0.2)  # they mostly follow it
    stays = gym_ope.collect(sepsis, clinicians, n_episodes=5000, seed=0)
    records = chart(stays.observations).assign(
        patient=[f"P{number:05d}" for number in stays.episodes],
        charted=pd.Timestamp("2024-03-01") + pd.to_timedelta(4 * stays.steps, unit="h"),
        treatment=TREATMENTS[stays.actions],
        outcome=stays.rewards,
    )
    records.sample(frac=1, random_state=0).to_csv(path, index=False)


export_records("clinic.csv")

signs = ["diabetic", "heart_rate", "blood_pressure", "oxygen", "glucose"]
data = gym_ope.Dataset.from_table(
    "clinic.csv",
    episode="patient",
    step="charted",
    observations=[*signs, "antibiotics", "vasopressors", "ventilation"],
    action="treatment",
    reward="outcome",
    reward_range=(-1, 1),
)
estimate = gym_ope.evaluate(data, data.policy_from_rows(protocol))
print(data)
print(estimate)

truth = gym_ope.true_value(sepsis, protocol_table)
print(f"The clinicians achieved {data.returns().mean():.4f}. The exact answer is {truth:.4f}.")
