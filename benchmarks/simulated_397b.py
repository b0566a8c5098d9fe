"""The 397B's layouts at PP8 and PP16, simulated with the estimates for an H100."""

import argparse
from pathlib import Path

from harness.jobs_397b import best_with_layers_on_the_last_stage
from mcore_qwen35.layout import Layout
from mcore_qwen35.layout.placement import LossStage
from mcore_qwen35.planner.auto import costs_for_any_sizes
from mcore_qwen35.planner.costs.workload import Rows
from mcore_qwen35.planner.picture import timeline_svg
from mcore_qwen35.planner.plan import make_plan
from mcore_qwen35.planner.planner import Planner
from mcore_qwen35.planner.prediction import Prediction
from mcore_qwen35.trainer.config.cluster_section import DEVICES
from mcore_qwen35.trainer.config.loading import load_config
from mcore_qwen35.trainer.config.run import resolve_run

CONFIGS = Path(__file__).parent.parent / "configs"
LAYOUTS: dict[int, dict[str, tuple[str, LossStage]]] = {
    8: {"MTP-only": ("Et*8|(t*9|)*4t*8|t*8|mL", "last"), "Own loss": ("Et*9|(t*9|)*5t*6m|L", "mtp")},
    16: {"MTP-only": ("E(t*4|)*15mL", "last"), "Own loss": ("Et*4|(t*4|)*9(t*5|)*4m|L", "mtp")},
}


def _slowest_in_layers(planner: Planner, prediction: Prediction) -> float:
    return max(stage.forward + stage.backward for stage in prediction.stages) / planner.pricing.layer_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", type=Path, metavar="FOLDER", help="also draw the timelines")
    folder = parser.parse_args().pictures
    print("| PP | Kind | Layout | Slowest stage, in layers | Step | GiB |\n" + "|---" * 6 + "|")
    for pp, kinds in LAYOUTS.items():
        run = resolve_run(load_config(CONFIGS / f"397b-pp{pp}.yaml"))
        planner = Planner(run, costs_for_any_sizes(None, DEVICES["h100"], Rows())(run))
        panels = {"Even split": planner.predict(Layout.even(60, pp, True), "last")}
        panels |= {name: planner.predict(Layout.parse(text), stage) for name, (text, stage) in kinds.items()}
        best = make_plan(planner, costs_for_any_sizes(None, DEVICES["h100"], Rows())).best
        shared = best_with_layers_on_the_last_stage(planner, planner.vps())
        for name, each in (panels | {"Best that ends in `tmL`": shared, "Planner's": best}).items():
            layout = each.placement.layout
            shown = f"`{layout}`".replace("|", "\\|")
            slowest = f"{_slowest_in_layers(planner, each):.1f}" if layout.vp_size == 1 else ""
            memory = each.memory_bytes / 2**30
            print(f"| {pp} | {name} | {shown} | {slowest} | {each.step_seconds:.1f} s | {memory:.0f} |")
        if folder:
            title = f"Simulated: the 397B at {run.sizes}, fully recomputed. Costs are {planner.pricing.costs}."
            (folder / f"397b-pp{pp}.svg").write_text(timeline_svg(panels, title), encoding="utf-8")


if __name__ == "__main__":
    main()
