"""`make bench`, or `make bench ARGS="stalls sweeps"` for some parts. docs/performance.md explains each."""

import argparse

from benchmarks import at_scale, in_airflow, on_ray, rig, scripts, transfers, watching

PARTS = {
    "import": at_scale.import_cost,
    "start": on_ray.start_and_restart,
    "stalls": on_ray.stalls,
    "scripts": scripts.measure,
    "watching": watching.overhead,
    "coordinator": watching.coordinator_cpu,
    "loop": lambda _: loop_stall(),
    "rates": transfers.rates,
    "memory": transfers.memory,
    "resumes": transfers.resumes,
    "sweeps": on_ray.sweeps,
    "end": in_airflow.end_to_success,
    "long": at_scale.long_runs,
    "triggers": at_scale.many_triggers,
    "goodput": on_ray.goodput,
}


def loop_stall():
    from benchmarks.loop_stall import measure

    figures = measure()
    yield "loop.log, s", {"ours": figures["log_seconds"]}
    for size, measures in figures["checkpoints"].items():
        for name, figure in measures.items():
            yield f"Loop, {size} MiB: {name}", {"ours": figure}


def show(measure, figures):
    first = next(iter(figures.values()))
    cells = [
        f"{side}: {figure:.4g}" + (f" (ratio {first / figure:.3g})" if place else "")
        for place, (side, figure) in enumerate(figures.items())
    ]
    print(f"{measure:<52}", "   ".join(cells), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Prints medians. A ratio is the first figure over that one.")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of: {' '.join(PARTS)}")
    parts = [PARTS[name] for name in parser.parse_args().parts or PARTS]
    with rig.Rig() as shared:
        for part in parts:
            for row in part(shared):
                show(*row)
