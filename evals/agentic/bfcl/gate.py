"""The accuracy phase: every sample asked once, and the two scores that MLPerf gates on."""

from collections import Counter
from functools import partial
from pathlib import Path
from statistics import fmean

from jaxedge.errors import JaxedgeError

from .. import figures, journal, sources
from ..exchange import Json
from ..workload import Sitting
from . import checker, samples
from .samples import CATEGORIES, OFFICIAL_SIZE, SUBSETS, Sample

REFERENCE = {"overall": 86.23, "normalized": 87.96}  # of llama.cpp on Qwen3.6-27B in Q4_K_M
THRESHOLDS = {name: round(0.97 * score, 4) for name, score in REFERENCE.items()}


class Gate:
    kind = "bfcl"

    def __init__(self, wheel: Path | None, chosen: str | None, limit: int | None) -> None:
        subsets, folder = _choose(chosen), sources.bfcl_folder(wheel)
        self._samples = [sample for subset in subsets for sample in samples.official(folder, subset)[:limit]]
        self.size = len(self._samples)

    @property
    def settings(self) -> Json:
        return {"data": sources.BFCL_VERSION, "subsets": dict(Counter(sample.subset for sample in self._samples))}

    async def run(self, sitting: Sitting) -> None:
        answered = sitting.journal.answered
        await sitting.each([each for each in self._samples if each.id not in answered], partial(_ask, sitting))


async def _ask(sitting: Sitting, sample: Sample) -> None:
    body = sitting.asking.body(sample.messages, sample.tools, tool_choice="auto")
    exchange = await sitting.endpoint.ask(body)
    fault = "the request failed" if exchange.error else checker.judge(sample, exchange.message)
    await sitting.record(sample.id, body, exchange, int(fault is None), subset=sample.subset, fault=fault)


def summarize(settings: Json, lines: list[Json]) -> Json:
    """Scores are percentages. A part of the samples gets scores over that part, and no verdict."""
    speed, sizes = figures.speed(lines), settings["subsets"]
    correct = Counter(line["subset"] for line in journal.latest(lines) if line["score"])

    def pooled(subsets: list[str]) -> float:
        return 100 * sum(correct[subset] for subset in subsets) / sum(sizes[subset] for subset in subsets)

    categories = {}
    for category, subsets in CATEGORIES.items():
        if present := [subset for subset in subsets if subset in sizes]:
            simple = [pooled([subset]) for subset in present if subset.startswith("simple_")]
            others = [pooled([subset]) for subset in present if not subset.startswith("simple_")]
            categories[category] = pooled(present) if category == "live" else fmean(others + _mean_if_any(simple))
    scores = {"overall": round(pooled(list(sizes)), 2), "normalized": round(fmean(categories.values()), 2)}
    total = sum(sizes.values())
    reached = speed["completed"] == total and all(scores[name] >= THRESHOLDS[name] for name in scores)
    return {
        "samples": total,
        "missing": total - speed["completed"],
        "correct": correct.total(),
        **scores,
        "thresholds": THRESHOLDS,
        "passed": reached if len(journal.latest(lines)) == OFFICIAL_SIZE else None,
        "categories": {category: round(score, 2) for category, score in categories.items()},
        "subsets": {
            subset: {"samples": size, "correct": correct[subset], "score": round(pooled([subset]), 2)}
            for subset, size in sizes.items()
        },
        **speed,
    }


def _mean_if_any(scores: list[float]) -> list[float]:
    return [fmean(scores)] if scores else []


def _choose(chosen: str | None) -> list[str]:
    if chosen is None:
        return SUBSETS
    subsets = {subset for part in map(str.strip, chosen.split(",")) for subset in CATEGORIES.get(part, (part,))}
    if unknown := subsets.difference(SUBSETS):
        raise JaxedgeError(f"--subsets takes {', '.join([*CATEGORIES, *SUBSETS])}, not {min(unknown)!r}")
    return sorted(subsets)
