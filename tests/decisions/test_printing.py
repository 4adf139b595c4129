import gym_ope


def test_control_characters_in_a_name_are_printed_as_text():
    policy = gym_ope.reference_policy("SparseGrid-v0", "uniform")
    data = gym_ope.collect("SparseGrid-v0", policy, 5, seed=0)
    printed = repr(gym_ope.compare(data, {"a\x1b[2Jb": policy}))
    assert "\x1b" not in printed
    assert "a\\x1b[2Jb" in printed
