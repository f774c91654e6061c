import pytest

pytest.register_assert_rewrite("stacks.conformance")

from stacks.conformance import run_cases  # noqa: E402


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """A file's tests share one launch of their jobs, so they must stay on one worker."""
    from xdist.scheduler import LoadFileScheduling

    return LoadFileScheduling(config, log)


@pytest.fixture(scope="module")
def selected_jobs(request, tmp_path_factory):
    """The cases of the test file's `SCRIPT` that the selected tests need, run once for all."""
    names = []
    for item in request.session.items:
        if item.module is request.module and "job" in item.fixturenames:
            names.append(item.callspec.params["job"])
    return run_cases(
        request.module.SCRIPT,
        list(dict.fromkeys(names)),
        tmp_path_factory.mktemp("jobs"),
        counted_by_torch=getattr(request.module, "COUNTED_BY_TORCH", ()),
        variables=getattr(request.module, "VARIABLES", {}),
        device=getattr(request.module, "DEVICE", None),
    )


@pytest.fixture
def job(request, selected_jobs):
    """The finished job whose name is the test's parameter. See `conformance.each_job`."""
    return selected_jobs[request.param]
