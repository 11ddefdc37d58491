"""The speed of the integer forward pass, the cost of a qrge2 step, and the gain from a second thread."""

from harness import SMALL, Suite, print_header, print_row, summary


def main() -> None:
    suite = Suite(__doc__)
    if suite.wants("passes"):
        print_header("weights", "activations", "forward pass, speed over fp32", "qrge2 step over two forward passes")
        for weights, activations, rank in [
            ("int8", "int8", None),
            ("int8", "int8", 0),
            ("int4", "int8", None),
            ("int8", "float", None),
        ]:
            timed = suite.run("passes.time_passes", weights=weights, activations=activations, pending_rank=rank)
            name = weights + f", `pending_rank={rank}`" * (rank is not None)
            print_row(
                name,
                activations,
                f"{timed['fp32'] / timed['forward']:.2f}",
                f"{timed['step'] / timed['forward'] / 2:.2f}",
            )
    if suite.wants("threads"):
        print_header("16 rows of 64 tokens", "seconds on one thread", "speed on two over that")
        for method in ("forward pass", "probe", "LoRA"):
            run = {"folder": SMALL, "weights": "int8", "method": method}
            one, two = (suite.run("gpu_check.measure", **run, environment={"OMP_NUM_THREADS": n}) for n in "12")
            print_row(method, f"{one['seconds']:.2f}", f"{one['seconds'] / two['seconds']:.2f}")
    if suite.wants("activations"):
        print_header("activations", "TREC after 40 steps")
        for activations in ("int8", "float"):
            runs = suite.run_seeds("tuning.tune", task="trec", method="auto", steps=40, activations=activations)
            print_row(activations, summary(runs, "accuracy"))


if __name__ == "__main__":
    main()
