"""The workload, which ships in the package, under the name by which scripts and tests import it."""

from fastecb.engine.bench.workload import TOY_CNN, TOY_VIT, Workload, refuse_fallback

__all__ = ["TOY_CNN", "TOY_VIT", "Workload", "refuse_fallback"]
