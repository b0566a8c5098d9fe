"""The planner's step for the 397B on 256 H100s: with the fast settings, with NVIDIA's recipe, and without them."""

from harness.jobs_397b import modelled_steps

if __name__ == "__main__":
    print("| Job | Step | Fullest rank |\n|---|---|---|")
    for name, step in modelled_steps().items():
        print(f"| {name} | {step.step_seconds:.2f} s | {step.memory_bytes / 2**30:.0f} GiB |")
