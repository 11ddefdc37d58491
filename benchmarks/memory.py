"""Peak memory of training beside inference, LoRA and quantized first-order training. The 7B row needs 18 GB of disk."""

from harness import SMALL, Suite, print_header, print_row

MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
CASES = {
    "135M int8, classification, 16 × 64 tokens": {"model": SMALL, "weights": "int8", "tokens": 64, "scored": 1},
    "135M int8, generation, 4 × 512 tokens": {
        "model": SMALL,
        "weights": "int8",
        "tokens": 512,
        "scored": 511,
        "rows": 4,
    },
    "360M int4, classification, 16 × 64 tokens": {"model": MEDIUM, "weights": "int4", "tokens": 64, "scored": 1},
}
METHODS = {
    "inference": {"method": "inference"},
    "probe": {"method": "probe"},
    "qrge2": {"method": "qrge2"},
    "LoRA": {"method": "lora"},
    "LoRA, checkpointing": {"method": "lora", "checkpointing": True},
    "first-order": {"method": "ste"},
}


def main() -> None:
    suite = Suite(__doc__, needs_data=False)
    print_header("MiB, and over inference", *METHODS)
    for name, case in CASES.items():
        if suite.wants(name):
            peaks = [
                run["peak"] for run in suite.run_all("passes.peak_memory", [case | how for how in METHODS.values()])
            ]
            print_row(name, *(f"{peak / 2**20:,.0f} ({peak / peaks[0]:.2f})" for peak in peaks))
    if suite.wants("7B"):
        folder = str(suite.options.results / "llama-7b-shaped")
        suite.run("passes.write_7b", folder=folder)
        case = {
            "model": folder,
            "weights": "int4",
            "method": "auto",
            "tokens": 32,
            "scored": 1,
            "rows": 4,
            "save": True,
        }
        print(f"\n7B: {suite.run('passes.peak_memory', **case)['total'] / 2**30:.2f} GiB at the peak, imports included")


if __name__ == "__main__":
    main()
