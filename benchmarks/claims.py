"""The QuZO paper's claims, tried on SmolLM2-135M with one seed."""

from harness import Suite, print_header, print_row

TREC = {"task": "trec", "steps": 100}
REASONING = {"task": "alpaca", "also": ["arc_easy", "piqa"], "rows": 500}


def main() -> None:
    suite = Suite(__doc__)

    def row(name: str, calls: list[dict[str, object]]) -> None:
        print_row(name, *(f"{run['accuracy']:.1%}" for run in suite.run_all("tuning.tune", calls)))

    if suite.wants("bits"):
        print_header("TREC, int8, 100 steps", "8-bit directions", "4-bit", "2-bit")
        for method in ("qrge2", "qrge1"):
            row(method, [TREC | {"method": method, "perturbation_bits": bits} for bits in (8, 4, 2)])
        row("mezo (float directions)", [TREC | {"method": "mezo"}])
    if suite.wants("straight-through"):
        print_header("TREC", "float8", "int8", "int4")
        for method, steps in [("ste", 40), ("probe", 40), ("qrge2", 100)]:
            calls = [
                TREC | {"method": method, "steps": steps, "weights": weights} for weights in ("float8", "int8", "int4")
            ]
            row(f"{method}, {steps} steps", calls)
    if suite.wants("zero-shot"):
        print_header("zero-shot, first 500 rows", "ARC-Easy", "PIQA")
        for name, how in [
            ("untuned", {"method": "untuned"}),
            ("after 40 steps on Alpaca", {"method": "auto", "steps": 40}),
        ]:
            run = suite.run("tuning.tune", **REASONING, **how)
            print_row(name, f"{run['arc_easy']:.1%}", f"{run['piqa']:.1%}")


if __name__ == "__main__":
    main()
