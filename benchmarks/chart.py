"""The README's chart."""

import matplotlib.pyplot as plt
import numpy as np


def save(path: str, ratios: dict[tuple[str, str], float]) -> None:
    """Bars of the speed-ups, which come by workload and job."""
    workloads, jobs = (list(dict.fromkeys(names)) for names in zip(*ratios, strict=True))
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "jaxrnn", "font.size": 9}
    figure, axes = plt.subplots(figsize=(7.5, 2.1), layout="constrained")
    places, width = np.arange(len(workloads)), 0.8 / len(jobs)
    for n, job in enumerate(jobs):
        heights = [ratios.get((workload, job), np.nan) for workload in workloads]
        bars = axes.bar(places - 0.4 + (n + 0.5) * width, heights, width, label=job)
        axes.bar_label(bars, fmt="%.1f")
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="fastest peer")
    axes.set_xticks(places, workloads)
    axes.set_ylabel("speed-up")
    axes.margins(y=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)
