"""The ECB paper's tables, and which runs may stand beside them."""

import csv
from typing import NamedTuple

from fastecb.engine.config.loading import PRESETS
from fastecb.engine.config.schema import Config, MethodChoice, ModelConfig, shaping
from fastecb.engine.reporting.runs import FinishedRun

MEAN = "mean"
CAVEAT = (
    "Published rows are quoted from the ECB paper (Ngo et al., CVPR 2024) and were not measured here. "
    "Its ECB figures were chosen on the test set, so they compare with the oracle rows; "
    "the other rows never use test labels to choose."
)
PAPERS_METHOD = MethodChoice(
    "ecb", {"tau_vit": 0.6, "tau_cnn": 0.9, "find_and_conquer": True, "conquer_steps": 4, "teaching": "both"}
)


class Domain(NamedTuple):
    short: str
    train: int
    test: int  # Before the labelled shots are taken out.


class DataSet(NamedTuple):
    title: str
    classes: int
    domains: dict[str, Domain]


_REAL_WORLD = dict.fromkeys(("Real", "Real World", "Real_World", "Real_world"), Domain("R", 4357, 4357))
# With the sizes of the standard lists, by which a run is known to have used them.
DATA_SETS = {
    "office31": DataSet(
        "Office-31",
        31,
        {"webcam": Domain("W", 795, 795), "dslr": Domain("D", 498, 498), "amazon": Domain("A", 2817, 2817)},
    ),
    "officehome": DataSet(
        "Office-Home",
        65,
        {
            "Art": Domain("A", 2427, 2427),
            "Clipart": Domain("C", 4365, 4365),
            "Product": Domain("P", 4439, 4439),
        }
        | _REAL_WORLD,
    ),
    "domainnet40": DataSet(
        "DomainNet-40",
        40,
        {
            "real": Domain("rel", 16141, 6943),
            "clipart": Domain("clp", 3707, 1616),
            "painting": Domain("pnt", 6727, 2909),
            "sketch": Domain("skt", 5537, 2399),
        },
    ),
}


class Benchmark(NamedTuple):
    dataset: str
    cnn: str
    shots: int

    def task_name(self, task: tuple[str, str]) -> str:
        return ">".join(DATA_SETS[self.dataset].domains[domain].short for domain in task)

    def results(self) -> dict[str, dict[str, float]]:
        """Accuracy by method, then by task name or `MEAN`."""
        results: dict[str, dict[str, float]] = {}
        with (PRESETS / "published_results.csv").open(encoding="utf-8") as file:
            for row in csv.DictReader(file):
                if (row["dataset"], row["cnn"], int(row["shots"])) == self:
                    method = f"{row['method']} ({row['paper']})"
                    results.setdefault(method, {})[row["task"]] = float(row["accuracy"])
        return results


def matching_benchmark(run: FinishedRun) -> Benchmark | None:
    """The published table with this run's data, splits, shots, task, image size and pretrained encoders."""
    data, model, sizes = run.config.data, run.config.model, run.result["data"]
    is_pretrained = model.pretrained or model.authors_checkpoint or (model.vit_weights and model.cnn_weights)
    is_papers_vit = _architecture(model.vit) == _architecture(ModelConfig().vit)
    is_altered = data.image_size != 224 or model.vit_kwargs or model.cnn_kwargs
    has_more_stages = len(run.result["stages"]) > 2
    if is_altered or has_more_stages or data.shots == "all" or not (is_pretrained and is_papers_vit):
        return None
    found = tuple(sizes[key] for key in ("classes", "source", "labeled_target", "listed_test"))
    for name, dataset in DATA_SETS.items():
        if all(domain in dataset.domains for domain in run.task):
            labeled = data.shots * dataset.classes
            source, target = (dataset.domains[domain] for domain in run.task)
            if found == (dataset.classes, source.train, labeled, target.test - labeled):
                benchmark = Benchmark(name, _architecture(model.cnn), data.shots)
                if any(benchmark.task_name(run.task) in tasks for tasks in benchmark.results().values()):
                    return benchmark
    return None


def departures(run: FinishedRun) -> list[str]:
    """Where a run of a published setting is not trained as the paper's was."""
    cnn = _architecture(run.config.model.cnn)
    model = (
        ModelConfig(cnn=cnn)
        if cnn == "alexnet"
        else ModelConfig(cnn=f"{cnn}.tv_in1k", resnet_variant="authors")
    )
    papers, ours = (
        shaping(c) | {"schedule.adapt_steps": c.schedule.adapt_steps}
        for c in (Config(model=model, method=PAPERS_METHOD), run.config)
    )
    immaterial = ("seed", "data.", "method.name", "runtime.precision", "schedule.oracle")
    return [
        f"{name}={value} (the paper has {papers[name]})"
        for name, value in ours.items()
        if value != papers.get(name, value) and not name.startswith(immaterial)
    ]


def _architecture(name: str | None) -> str:
    return (name or "").partition(".")[0]
