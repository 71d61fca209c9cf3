import pytest

from tipray import Compute, TiprayError
from tipray.engine.placement import plan_ray_actors, should_use_ray
from tipray.engine.resources import ActorResources


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (Compute(), ActorResources(4, 8, 1, 8)),
        (Compute(gpus=0), ActorResources(32, 1, 0, 1)),
        (Compute(gpus=0.5), ActorResources(1, 4, 0.5, 5)),
        (Compute(gpus=2, actors=3), ActorResources(3, 4, 0.5, 5)),
        (Compute(gpus=0, actors=64), ActorResources(64, 0.5, 0, 1)),
    ],
)
def test_actors_are_sized_to_the_cluster(compute, expected):
    assert (
        plan_ray_actors(compute, {"CPU": 32, "GPU": 4, "cores_per_gpu": 8}, 100, False, True)
        == expected
    )


def test_ray_starts_only_for_long_work_or_several_gpus():
    assert not should_use_ray(Compute(), lambda: 10, 0)
    assert should_use_ray(Compute(), lambda: 1e6, 0)
    assert not should_use_ray(Compute(), lambda: 1e6, 1)
    assert should_use_ray(Compute(gpus=2), lambda: 10, 2)
    with pytest.raises(TiprayError, match="this machine has 0"):
        should_use_ray(Compute(gpus=1), lambda: 10, 0)
