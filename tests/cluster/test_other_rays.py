"""Apps serve on a Ray whose code differs, also beside processes that have the verified one."""

import pytest
from ray import serve

from serve_ext._ray import features
from testkit import apps
from testkit.actors import inside, replicas, stats
from testkit.other_rays import RELEASES, copy_of_ray
from tests.cluster.helpers import doctor, post

IN_CI = ("batch queue", "router queue", "bundles")


def off_in(actor):
    def look():
        from serve_ext import _activation

        return set(_activation.stepped_aside)

    return inside(actor, look)


@pytest.mark.slow
@pytest.mark.parametrize(
    "release",
    [pytest.param(name, marks=[pytest.mark.release] * (name not in IN_CI)) for name in RELEASES],
)
def test_an_app_serves_with_only_that_part_off(cluster, release, tmp_path):
    edit, off = RELEASES[release]
    variables = {"PYTHONPATH": copy_of_ray(tmp_path, edit)}
    on_the_copy = {"ray_actor_options": {"num_cpus": 0, "runtime_env": {"env_vars": variables}}}
    model = apps.batched(lambda items: 0.02, **on_the_copy)
    handle = serve.run(apps.behind_ingress(model, **on_the_copy))
    sizes = [each.result(timeout_s=60) for each in [handle.remote(0) for _ in range(200)]]
    assert max(sizes) > 1
    assert post(cluster, 0) == 1

    (ingress,), (model,) = replicas("Ingress"), replicas("Model")
    assert off_in(ingress) == off_in(model) == set(off)
    for part, actor, series in (
        (features.BATCH_QUEUE, model, "serve_ext_batches"),
        (features.WINDOW, model, "window"),
        (features.ROUTER_QUEUE, ingress, "router"),
        (features.BUNDLES, model, "serve_ext_bundle_size"),
    ):
        assert bool(stats(actor, series)) == (part not in off), part
    if release in IN_CI:
        assert f"{off[0]} is off" in " ".join(doctor("--address", cluster.address).stdout.split())
