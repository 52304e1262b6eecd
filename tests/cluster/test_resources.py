import pytest

import treadle
from treadle.cluster.resources import lay_out
from treadle.cluster.settings import ScaleSettings


@pytest.mark.parametrize(
    ("settings", "nodes", "threads"),
    [
        ({"workers": 3}, [16], 4),
        ({"learners": 3}, [16], 4),  # this process samples
        ({"workers": 2, "ray": "auto"}, [0, 6, 6], 3),  # three processes of 4 cores would not fit
        ({"workers": 1, "max_workers": 7, "ray": "auto"}, [8, 8], 2),
        ({"workers": 2, "cluster": {"reward_cpus": 2}}, [16], 4),
    ],
)
def test_cores_are_divided_so_that_every_process_fits(settings, nodes, threads):
    placement = lay_out(ScaleSettings(**settings), nodes, 0, pytest.fail)
    assert (placement.worker.threads, placement.learner.threads, placement.worker.gpus) == (
        threads,
        threads,
        0,
    )


def test_more_processes_than_cores_get_one_thread_each_and_a_warning():
    warnings = []
    placement = lay_out(ScaleSettings(workers=3, learners=2), [2], 0, warnings.append)
    assert placement.worker.threads == 1
    assert 5 * placement.worker.cpus <= 2
    assert "5 processes share 2 cores" in warnings[0]


@pytest.mark.parametrize(("learners", "gpus", "share"), [(1, 4, 1), (1, 1, 0.5), (2, 4, 1)])
def test_a_gpu_is_shared_only_if_there_are_too_few(learners, gpus, share):
    placement = lay_out(ScaleSettings(workers=1, learners=learners), [8], gpus, pytest.fail)
    assert (placement.worker.gpus, placement.learner.gpus) == (share, share)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"workers": 3, "max_workers": 2}, "from 1 to max_workers"),
        ({"ray": "ray://head:10001"}, "HOST:PORT"),
        ({"workers": 1, "inline": True}, "inline"),
        ({"learners": 1, "cluster": {"reward_gpus": 1}}, "Add --workers"),
        ({"staleness": -1}, "staleness cannot be -1"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_once(settings, mistake, message):
    with pytest.raises(treadle.UserError, match=message):
        treadle.train(**settings | mistake)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"worker_gpus": 1}, "2 GPU in all, and this machine has 0.*cluster.worker_gpus"),
        ({"reward_cpus": 64}, "CPU in all, and this machine has 8.*cluster.reward_cpus"),
        ({"learner_labels": {"pool": "a"}}, "cluster.learner_labels needs a cluster"),
    ],
)
def test_what_a_private_cluster_can_never_have_is_refused_without_waiting(asked, message):
    with pytest.raises(treadle.UserError, match=message):
        lay_out(ScaleSettings(workers=2, cluster=asked), [8], 0, print)


@pytest.mark.slow
def test_a_recipe_for_a_cluster_runs_in_one_process_and_says_so(settings):
    run = treadle.train(**settings, cluster={"worker_gpus": 1, "reward_cpus": 8})
    assert "[cluster] has no effect" in run.warnings[0]
