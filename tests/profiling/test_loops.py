from support import dynamic_models

import planish


def test_a_kernel_counts_once_for_each_time_that_it_runs(tmp_path):
    module = planish.compile(dynamic_models.recurrence(), threads=2)
    profile = module.profile(dynamic_models.recurrence_inputs(trips=7), runs=2)
    mix, after, other = (
        next(k for k in profile.kernels if name in k.origins) for name in ("mix", "after", "other")
    )
    assert (mix.calls, after.calls, other.calls) == (7, 1, 0)
    assert mix.operations >= 7 * 2 * 3 * 19 * 19 and other.operations == other.seconds == 0
    assert "7 calls" in str(profile)
    profile.write_html(tmp_path / "page.html")
    assert "7 calls" in (tmp_path / "page.html").read_text()
