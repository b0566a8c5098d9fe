"""The 397B's layouts at PP8 and PP16, simulated: by FLOPs alone, and by the estimates for an H100."""

import argparse
from dataclasses import replace
from pathlib import Path

from mcore_qwen35.layout import Layout
from mcore_qwen35.layout.placement import LossStage
from mcore_qwen35.planner.auto import costs_for_any_sizes
from mcore_qwen35.planner.costs.workload import Rows
from mcore_qwen35.planner.picture import timeline_svg
from mcore_qwen35.planner.planner import Planner
from mcore_qwen35.planner.prediction import Prediction
from mcore_qwen35.trainer.config.cluster_section import DEVICES, Device
from mcore_qwen35.trainer.config.loading import load_config
from mcore_qwen35.trainer.config.run import resolve_run

CONFIGS = Path(__file__).parent.parent / "configs"
_FREE = dict.fromkeys(("memory_gib", "memory_gb_per_second", "link_gb_per_second", "network_gb_per_second"), 1e9)
FLOPS_ALONE = Device(tflops=DEVICES["h100"].tflops, **_FREE)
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
    print("| PP | Kind | Layout | Slowest stage by FLOPs, in layers | By estimates | Step | GiB |\n" + "|---" * 7 + "|")
    for pp, kinds in LAYOUTS.items():
        run = resolve_run(load_config(CONFIGS / f"397b-pp{pp}.yaml"))
        plain = replace(run, config=run.config.model_copy(update={"megatron": {}}))
        by_flops = Planner(plain, costs_for_any_sizes(None, FLOPS_ALONE, Rows())(plain))
        planner = Planner(run, costs_for_any_sizes(None, DEVICES["h100"], Rows())(run))
        panels = {"Even split": planner.predict(Layout.even(60, pp, True), "last")}
        panels |= {name: planner.predict(Layout.parse(text), stage) for name, (text, stage) in kinds.items()}
        best = planner.search(planner.vps(), ("last", "mtp"))
        assert best
        for name, each in (panels | {"Planner's": best}).items():
            layout, stage = each.placement.layout, each.placement.mtp_loss_stage
            weights = _slowest_in_layers(by_flops, by_flops.predict(layout, stage)), _slowest_in_layers(planner, each)
            shown = f"`{layout}`".replace("|", "\\|") if layout.vp_size == 1 else f"VP{layout.vp_size}, `{stage}`"
            loads = " | ".join(f"{weight:.1f}" if layout.vp_size == 1 else "" for weight in weights)
            print(
                f"| {pp} | {name} | {shown} | {loads} | {each.step_seconds:.1f} s | {each.memory_bytes / 2**30:.0f} |"
            )
        if folder:
            title = f"Simulated: the 397B at {run.sizes}, fully recomputed. Costs are {planner.pricing.costs}."
            (folder / f"397b-pp{pp}.svg").write_text(timeline_svg(panels, title), encoding="utf-8")


if __name__ == "__main__":
    main()
