"""The chart of speed-ups that the README shows."""

from matplotlib.figure import Figure

from benchmarks.workloads import WORKLOAD_TITLES

LONGEST_BAR = 11  # a larger speed-up gets a broken bar


def chart(panels: dict[str, dict[str, float]], machine: str) -> Figure:
    """Each panel has a title, and the speed-up of each workload."""
    names = list(WORKLOAD_TITLES)
    whole = Figure((9, 1 + 0.28 * len(names)), layout="constrained")
    whole.suptitle(f"How many times as fast a training step is in fastseq ({machine})", fontsize=11)
    for axes, (title, ratios) in zip(whole.subplots(1, 2, sharey=True), panels.items(), strict=True):
        lengths = [min(ratios.get(name, 0), LONGEST_BAR) for name in names]
        bars = axes.barh([WORKLOAD_TITLES[name] for name in names], lengths)
        labels = [f"{ratios[name]:.{1 if ratios[name] < 10 else 0}f}x" if name in ratios else "" for name in names]
        axes.bar_label(bars, labels, padding=3, fontsize=9)
        for place, name in enumerate(names):
            if ratios.get(name, 0) > LONGEST_BAR:
                axes.text(0.85 * LONGEST_BAR, place, "//", color="white", va="center", fontsize=16)
        axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
        axes.set(xlim=(0, 1.15 * LONGEST_BAR), ylim=(len(names) - 0.5, -0.5), frame_on=False)
        axes.set_xticks([1], ["same speed"])
        axes.set_title(title, fontsize=10)
        axes.tick_params(length=0, labelsize=9)
    return whole
