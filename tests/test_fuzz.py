import pytest

from fuzz.targets import TARGETS, attempt


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TARGETS)
def test_a_fuzz_target_accepts_its_first_seed_and_survives_damage(tmp_path, name):
    seeds = list(TARGETS[name].seeds(tmp_path))
    TARGETS[name].run(seeds[0], tmp_path)
    for seed in seeds:
        for position in range(0, len(seed), len(seed) // 4):
            attempt(name, tmp_path, seed[:position])
            attempt(name, tmp_path, seed[:position] + b"\xff" + seed[position + 1 :])
