"""Runs `compare.py` on every workload file, and writes the table and the chart of `docs/performance.md`."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
DOCS = HERE.parent / "docs"
PEERS = {
    "eager": "eager",
    "torchscript": "TorchScript",
    "torch_compile": "torch.compile",
    "onnxruntime": "ONNX Runtime",
    "jax_by_hand": "JAX by hand",
}
# Each file of workloads, with the subjects that it is run on.
FILES = {
    "workloads": [*PEERS, "c_by_hand", "ours"],
    "native_workloads": ["eager", "torchscript", "jax_by_hand", "c_by_hand", "ours"],
    "model_workloads": ["eager", "torch_compile", "onnxruntime", "ours"],
    "dense_workloads": ["eager", "ours"],
}


def bandwidth():
    """Gigabytes a second at which all cores read memory, as a matrix-vector product does."""
    import torch

    matrix, vector, times = torch.ones(2**17, 1024), torch.ones(1024), []
    for _ in range(10):
        for read in (lambda: matrix @ vector, matrix.sum):
            start = time.perf_counter()
            read()
            times.append(time.perf_counter() - start)
    return matrix.nbytes / min(times) / 1e9


def lead(row):
    peers = [cell["warm"] for subject, cell in row.items() if subject in PEERS and "warm" in cell]
    return min(peers) / row["ours"]["warm"]


def cell(found):
    if found is None or "warm" not in found:
        return "" if found is None else "–"
    return format(float(format(found["warm"] * 1e3, ".3g")), "g")


def table(results, gigabytes):
    columns = [*PEERS, "c_by_hand", "ours"]
    titles = ["Workload", *PEERS.values(), "C by hand", "Anabranch", "Lead", "First call, s", "torch.compile's"]
    lines = ["| " + " | ".join(titles) + " |", "|---|" + "--:|" * (len(titles) - 1)]
    for rows in results.values():
        for name, row in rows.items():
            firsts = [
                f"{row[key]['first']:.1f}" if "first" in row.get(key, {}) else "" for key in ("ours", "torch_compile")
            ]
            cells = [name, *(cell(row.get(subject)) for subject in columns), f"{lead(row):.2f}×", *firsts]
            lines.append("| " + " | ".join(cells) + " |")
    leads = list(map(lead, results["workloads"].values()))
    summary = f"Over `workloads.py` the lead has a geometric mean of **{statistics.geometric_mean(leads):.1f}×**"
    return "\n".join(
        [*lines, "", f"{summary}, and is at least {min(leads):.2f}×. Memory was read at {gigabytes:.0f} GB/s."]
    )


def chart(results, path):
    import matplotlib.pyplot as plt

    leads = {name: lead(row) for rows in results.values() for name, row in rows.items()}
    figure, axes = plt.subplots(figsize=(7.5, 0.26 * len(leads) + 1), layout="constrained")
    colours = ["#2a6f97" if value >= 1 else "#c1121f" for value in leads.values()]
    bars = axes.barh(list(leads), [value - 1 for value in leads.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{value:.{0 if value >= 10 else 2}f}×" for value in leads.values()], padding=3, fontsize=8)
    axes.set(xscale="log", xlim=(0.4, 3 * max(leads.values())), xlabel="Speed against the fastest peer that was run")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--results", type=Path, default=HERE.parent / "build" / "benchmarks", help="folder for the raw figures"
    )
    parser.add_argument(
        "--only", nargs="*", choices=FILES, default=FILES, help="run these files, and reuse the others' figures"
    )
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    # Or `torch.compile` would find what an earlier report compiled, while our cache is empty for each workload.
    cache = tempfile.TemporaryDirectory()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache.name
    for file in options.only:
        flags = [
            "--workloads",
            HERE / f"{file}.py",
            "--json",
            options.results / f"{file}.json",
            "--subjects",
            *FILES[file],
        ]
        subprocess.run([sys.executable, HERE / "compare.py", *flags], check=True)
    cache.cleanup()
    results = {file: json.loads((options.results / f"{file}.json").read_text()) for file in FILES}
    page, made = DOCS / "performance.md", table(results, bandwidth())
    page.write_text(
        re.sub(r"(?<=<!-- table -->\n).*(?=<!-- end -->)", made + "\n", page.read_text("utf-8"), flags=re.S), "utf-8"
    )
    chart(results, DOCS / "images" / "performance.png")


if __name__ == "__main__":
    main()
