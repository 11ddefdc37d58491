"""Peak memory of the whole `quzo train` beside `quzo predict` and checkpointed LoRA. The 7B row needs 18 GB of disk."""

from harness import SMALL, Suite, print_header, print_row

MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
CASES = {
    "RTE, 360M, int4": {"task": "rte", "model": MEDIUM, "weights": "int4"},
    "e2e (generation), 135M, int8": {"task": "e2e", "model": SMALL, "weights": "int8"},
}
# glibc keeps freed blocks of up to 32 MiB for itself unless it is told otherwise. LoRA gains the most from telling it.
ALLOCATORS = {"tight": {"MALLOC_MMAP_THRESHOLD_": "131072"}, "default": {}}


def main() -> None:
    suite = Suite(__doc__)
    print_header("MiB", "allocator", "predict", "train", "over predict", "LoRA, checkpointing", "over LoRA")
    for name, case in CASES.items():
        folder = str(suite.options.results / f"memory-{case['task']}")
        for allocator, environment in ALLOCATORS.items():
            if suite.wants(f"{name}, {allocator}"):
                train, predict, lora = (
                    suite.run(f"commands.{command}", environment=environment, folder=folder, **case)["peak"] / 2**20
                    for command in ("train", "predict", "lora")
                )
                cells = f"{predict:.0f}", f"{train:.0f}", f"{train / predict:.2f}", f"{lora:.0f}", f"{train / lora:.2f}"
                print_row(name, allocator, *cells)
    if suite.wants("SmolLM2-1.7B"):
        folder, model = str(suite.options.results / "trec-large"), "HuggingFaceTB/SmolLM2-1.7B"
        run = suite.run("commands.train_trec", environment=ALLOCATORS["tight"], model=model, steps=60, folder=folder)
        print(f"\n1.7B: TREC {run['after']['accuracy']:.1%} in {run['peak_memory_bytes'] / 2**30:.2f} GiB with imports")
    if suite.wants("LLaMA-7B"):
        folder = str(suite.options.results / "llama-7b-shaped")
        suite.run("passes.write_7b", folder=folder)
        print(f"\n7B: {suite.run('passes.tune_7b', folder=folder)['total'] / 2**30:.2f} GiB, imports included")


if __name__ == "__main__":
    main()
