"""Run `planish.check` on each model, and compare its profile with a run and the roofline."""

import json
import time

import planish
from benchmarks.options import add_model_options, chosen_cases, new_parser, positive_integer, run_command
from benchmarks.suite import MODELS, Case

MOST_GAP = 0.05  # Between the kernels' sum and an unprofiled run.
SHORTEST_RUN = 1e-3  # Seconds. In a shorter run, the call from Python is a real part of the time.


def measure(case: Case, threads: int) -> dict[str, object]:
    start = time.perf_counter()
    report = planish.check(case.model_path, threads=threads)
    seconds = time.perf_counter() - start
    with planish.compile(case.model_path, threads=threads) as module:
        profile = module.profile(case.inputs(), runs=25)
    ratio = profile.kernel_seconds / profile.run_seconds
    return {
        "model": case.name,
        "ok": report.ok and (abs(ratio - 1) <= MOST_GAP or profile.run_seconds < SHORTEST_RUN),
        "check": report.fault.summary if report.fault else "passed",
        "difference": max((output.error for trial in report.trials for output in trial.outputs), default=0),
        "check_seconds": seconds,
        "kernels_over_run": ratio,
        "gflop": sum(kernel.operations for kernel in profile.kernels) / 1e9,
        "gflops": profile.gflops,
        "of_roofline": sum(kernel.share * (kernel.of_roofline or 0) for kernel in profile.kernels),
        "peak_gflops": profile.roofline and profile.roofline.gflops,
        "disturbed": profile.disturbed,
    }


def main() -> bool:
    parser = new_parser("benchmarks.checks", __doc__)
    add_model_options(parser)
    parser.add_argument("--threads", type=positive_integer, default=1, metavar="N", help="default: 1")
    options = parser.parse_args()
    rows = []
    for case in chosen_cases(parser, options, MODELS):
        rows.append(row := measure(case, options.threads))
        if not options.json:
            line = "{model:12} kernels/run {kernels_over_run:.3f}  difference {difference:.1e}"
            line += "  {gflop:.3g} GFLOP at {gflops:.0f}/s, {of_roofline:.0%} of the roofline"
            line += "  check {check} in {check_seconds:.0f} s"
            line += "  (timing disturbed)" * bool(row["disturbed"])
            print(line.format(**row), flush=True)
    if options.json:
        print(json.dumps(rows, indent=2))
    return all(row["ok"] for row in rows)


if __name__ == "__main__":
    run_command(main)
