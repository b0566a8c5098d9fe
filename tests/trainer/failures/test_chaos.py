from benchmarks.chaos import survive


def test_killed_in_steps_saves_and_exports_and_restarted_in_other_layouts_a_run_ends_with_the_unbroken_losses(tmp_path):
    kills, errors = survive(tmp_path, rounds=6, seed=1, trainable="lora")
    assert kills == {"step": 2, "save": 2, "export": 2}
    assert errors["same layouts"] == (0, 0) and max(errors["one rank"]) < 1e-5
