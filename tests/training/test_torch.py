import copy

import pytest

import weightport as wp

torch = pytest.importorskip("torch")


@pytest.fixture
def manager(tmp_path):
    with wp.CheckpointManager(tmp_path) as made:
        yield made


def make(names="ab", width=3, kind=torch.optim.Adam, dtype=torch.float32):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(width, width, dtype=dtype) for name in names})
    return {"model": model, "optimizer": kind(model.parameters(), lr=0.1)}


def trained(state):
    state["optimizer"].zero_grad()
    sum(parameter.sin().sum() for parameter in state["model"].parameters()).backward()
    state["optimizer"].step()
    return state


def assert_go_on_alike(first, second):
    torch.testing.assert_close(
        *(dict(trained(state)["model"].state_dict()) for state in (first, second)), rtol=0, atol=0
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["SGD", "Adam", "NAdam", "Adafactor", "Adagrad", "ASGD"])
@pytest.mark.parametrize("is_used", [False, True])
def test_an_optimizer_is_filled_in_place_whether_fresh_or_used(manager, kind, dtype, is_used):
    saved, fresh = (make(kind=getattr(torch.optim, kind), dtype=dtype) for _ in range(2))
    manager.save(1, trained(saved))
    assert manager.restore(like=trained(fresh) if is_used else fresh).state == fresh
    torch.testing.assert_close(*(each["optimizer"].state_dict()["state"] for each in (fresh, saved)), rtol=0, atol=0)
    assert_go_on_alike(fresh, saved)


def test_moments_follow_their_parameters_when_layers_are_declared_in_another_order(manager):
    manager.save(1, {"train": (saved := trained(make("ab")))})
    assert "train.optimizer.state.train.model.a.weight.exp_avg" in wp.open(manager.folder)
    assert_go_on_alike(manager.restore(like=make("ba"), subtree="train").state, saved)


def test_moments_follow_a_recipe(manager):
    manager.save(1, saved := trained(make("ab")))
    fresh = manager.restore(like=make("bc"), recipe={"replace": {"a": "c"}, "rules": [], "otherwise": "keep"}).state
    assert torch.equal(trained(fresh)["model"]["c"].weight, trained(saved)["model"]["a"].weight)
    only_the_model = {"rules": [{"from": "model.a.{x}", "to": "model.c.{x}"}], "otherwise": "keep"}
    with pytest.raises(wp.LoadError, match=r"optimizer\.state\.model\.a\.weight\.exp_avg"):
        manager.restore(like=make("bc"), recipe=only_the_model)


def test_an_optimizer_can_be_restored_on_its_own(manager):
    manager.save(1, saved := trained(make()))
    fresh = make()
    for name, part in fresh.items():
        assert manager.restore(like=part, subtree=name).state is part
    assert_go_on_alike(fresh, saved)
    with pytest.raises(wp.LoadError, match=r"'model\.a\.weight' of the shape \[3, 3\], not \[4, 4\]"):
        manager.restore(like=make(width=4)["optimizer"], subtree="optimizer")


def test_state_dicts_work_as_well_as_the_objects(manager):
    saved, fresh = trained(make()), make()
    manager.save(1, {name: part.state_dict() for name, part in saved.items()})
    for name, state in manager.restore(like={name: part.state_dict() for name, part in fresh.items()}).state.items():
        fresh[name].load_state_dict(state)
    assert_go_on_alike(fresh, saved)
    manager.save(2, {name: part.state_dict() for name, part in saved.items()})
    assert_go_on_alike(manager.restore(like=make()).state, saved)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"kind": torch.optim.SGD}, "from Adam, but the template has SGD:\n  optimizer"),
        ({"names": "abc"}, r"'optimizer' has parameter groups of the sizes \[6\], but was saved with \[4\]"),
        ({"names": "ac"}, r"'model\.c\.bias' in parameter group 0"),
    ],
)
def test_another_optimizer_is_refused(manager, other, message):
    manager.save(1, trained(make()))
    with pytest.raises(wp.LoadError, match=message):
        manager.restore(like=make(**other))


@pytest.mark.parametrize("name", ["model.b.bias", "optimizer.state.model.b.bias.exp_avg"])
def test_a_damaged_step_changes_nothing(manager, name):
    manager.save(1, trained(make()))
    path, offset = manager.folder / "checkpoint_1" / "state.safetensors", wp.open(manager.folder)[name].offset
    damaged = bytearray(path.read_bytes())
    damaged[offset] ^= 1
    path.write_bytes(damaged)
    fresh = trained(make())
    before = copy.deepcopy(fresh)
    with pytest.raises(wp.ChecksumError, match=name):
        manager.restore(like=fresh)
    assert_go_on_alike(fresh, before)


def test_moments_get_their_parameters_memory_format(manager):
    def convolution():
        model = torch.nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), fused=True)}

    manager.save(1, saved := trained(convolution()))
    assert_go_on_alike(manager.restore(like=convolution()).state, saved)


def test_a_meta_model_is_restored_but_not_with_an_optimizer_that_would_lose_its_parameters(manager):
    manager.save(1, saved := trained(make()))
    with torch.device("meta"):
        fresh = make()
    with pytest.raises(wp.LoadError, match="to_empty"):
        manager.restore(like=fresh)
    assert wp.diff(manager.restore(like=fresh["model"], subtree="model").state, saved["model"]).ok


def test_schedulers_scalers_and_dtypes_in_a_config(manager):
    def helpers(kind=torch.optim.lr_scheduler.ExponentialLR, scale=8.0):
        return {"schedule": kind(make()["optimizer"], 2), "on": torch.GradScaler("cpu", scale), "off": off}

    off = torch.GradScaler("cpu", enabled=False)
    manager.save(1, helpers(), config={"dtype": torch.bfloat16})
    assert manager.restore(like=helpers(scale=2.0), config={"dtype": "bfloat16"}).state["on"].get_scale() == 8
    with pytest.raises(wp.LoadError, match="from ExponentialLR, but the template has StepLR"):
        manager.restore(like=helpers(torch.optim.lr_scheduler.StepLR))
