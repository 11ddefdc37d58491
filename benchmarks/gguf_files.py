"""Tuning GGUF files, checked through llama.cpp, beside LoRA on the float model. It needs `make llama-cpp`."""

from harness import Suite, print_header, print_row

TYPES, STEPS = ("Q4_K_M", "Q4_0"), 40
LORA = {"rate": 3e-3, "depth": 0.25}  # what beside_lora.py finds best on TREC


def main() -> None:
    suite = Suite(__doc__)
    folder = str(suite.options.results / "gguf")
    sizes = suite.run("gguf_runs.make_files", folder=folder, types=TYPES)
    if suite.wants("TREC"):
        print_header("TREC", "score", "seconds", "peak MiB", "MiB on disk")
        tuned = {kind: suite.run("gguf_runs.tune_file", folder=folder, kind=kind, steps=STEPS) for kind in TYPES}
        seconds = round(max(run["seconds"] for run in tuned.values()))
        lora = suite.run("gguf_runs.usual_route", folder=folder, types=TYPES, seconds=seconds, rival=LORA)
        for kind in TYPES:
            usual = lora | suite.run("gguf_runs.file_accuracy", folder=folder, file=f"lora-{kind}")
            for name, run, disk in [
                ("hf_quzo", tuned[kind], 2 * sizes[kind]),
                ("the usual route", usual, lora["disk"] + sizes[kind]),
            ]:
                costs = (f"{cost:.0f}" for cost in (run["seconds"], run["peak"] / 2**20, disk / 2**20))
                print_row(f"{kind}, {name}", f"{100 * run['accuracy']:.1f}", *costs)
        print_row("LoRA before it is quantized", f"{100 * lora['accuracy']:.1f}", "", "", "")
        served = suite.run("gguf_runs.served_accuracy", folder=folder, file=f"tuned-{TYPES[0]}", like=TYPES[0])
        print_row(f"{TYPES[0]}, hf_quzo, through llama-server", f"{100 * served['accuracy']:.1f}", "", "", "")
        print_header("same likeliest token as llama.cpp", "on integer kernels", "dequantized", "positions")
        for file in (*TYPES, *(f"tuned-{kind}" for kind in TYPES)):
            run = suite.run("gguf_runs.agreement", folder=folder, file=file)
            print_row(file, f"{100 * run['int8']:.1f}", f"{100 * run['float']:.1f}", run["positions"])
    if suite.wants("speed"):
        print_header("tokens a second", "hf_quzo", "llama-bench", "ratio")
        for kind in ("Q8_0", "Q4_K_M"):
            ours, theirs = suite.run("gguf_runs.prompt_rates", folder=folder, kind=kind).values()
            print_row(kind, f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}")
    if suite.wants("int4"):
        print_header("untuned", "Alpaca loss")
        for name, loss in suite.run("gguf_runs.untuned_losses", folder=folder).items():
            print_row(name, f"{loss:.3f}")


if __name__ == "__main__":
    main()
