"""Time to LoRA's accuracy, the cost of a qrge2 step, and the speed of the integer forward pass."""

from pathlib import Path

from harness import Result, Suite, mean, print_header, print_row
from matplotlib.figure import Figure

TASKS = {"trec": "TREC", "sst2": "SST-2"}
SEEDS = (0, 1, 2)
LADDER = (10, 20, 40, 80, 120)
Curves = dict[str, list[tuple[float, float]]]


def seeded(suite: Suite, **run: object) -> list[Result]:
    return suite.run_all("tuning.tune", [{**run, "seed": seed} for seed in SEEDS])


def point(runs: list[Result]) -> tuple[float, float]:
    return mean(runs, "seconds"), mean(runs, "accuracy")


def time_to_accuracy(suite: Suite, task: str) -> Curves:
    """Each length on the ladder is a run of its own, with its whole schedule."""
    lora = point(seeded(suite, task=task, method="lora", steps=40))
    curve = [point([suite.run("tuning.tune", task=task, method="untuned")])]
    for steps in LADDER:
        curve.append(point(seeded(suite, task=task, method="auto", steps=steps)))
        if curve[-1][1] >= lora[1] - 0.02:
            break
    mezo = point([suite.run("tuning.tune", task=task, method="float mezo", seconds=round(10 * curve[-1][0], -1))])
    cells = [f"{accuracy:.1%} in {seconds:.0f} s" for seconds, accuracy in (lora, curve[-1], mezo)]
    ratio = f"{curve[-1][0] / lora[0]:.2f}" if curve[-1][1] >= lora[1] - 0.02 else "not reached"
    print_row(TASKS[task], f"{curve[0][1]:.1%}", cells[0], f"{cells[1]} ({steps} steps)", ratio, cells[2])
    return {"hf_quzo": curve, "LoRA, 40 steps": [lora], "MeZO": [mezo]}


def plot(curves: dict[str, Curves], path: Path) -> None:
    figure = Figure(figsize=(4.5 * len(curves), 3.2), layout="constrained")
    for axes, (task, methods) in zip(figure.subplots(1, len(curves), squeeze=False)[0], curves.items(), strict=True):
        for (name, points), style in zip(methods.items(), ("o-", "s", "^"), strict=True):
            axes.plot([seconds for seconds, _ in points], [100 * score for _, score in points], style, label=name)
        axes.set(title=f"{TASKS[task]}, SmolLM2-135M", xlabel="seconds of training", ylabel="accuracy, %")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(edgecolor="grey")
    figure.savefig(path, dpi=110)


def main() -> None:
    suite = Suite(__doc__)
    if tasks := [task for task in TASKS if suite.wants(task)]:
        print_header("task", "untuned", "LoRA, 40 steps", "hf_quzo", "time over LoRA's", "MeZO, given 10 times as long")
        plot({task: time_to_accuracy(suite, task) for task in tasks}, suite.options.results / "accuracy-time.png")
    if suite.wants("passes"):
        print_header("weights", "activations", "forward pass, speed over fp32", "qrge2 step over two forward passes")
        for weights, activations, rank in [
            ("int8", "int8", None),
            ("int8", "int8", 8),
            ("int4", "int8", None),
            ("int8", "float", None),
        ]:
            timed = suite.run("passes.time_passes", weights=weights, activations=activations, pending_rank=rank)
            name = weights + f", `pending_rank={rank}`" * bool(rank)
            print_row(
                name,
                activations,
                f"{timed['fp32'] / timed['forward']:.2f}",
                f"{timed['step'] / timed['forward'] / 2:.2f}",
            )
    if suite.wants("activations"):
        print_header("activations", "TREC after 40 steps")
        print_row("int8", f"{mean(seeded(suite, task='trec', method='auto', steps=40), 'accuracy'):.1%}")
        print_row(
            "float", f"{mean(seeded(suite, task='trec', method='auto', steps=40, activations='float'), 'accuracy'):.1%}"
        )


if __name__ == "__main__":
    main()
