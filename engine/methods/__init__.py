"""Adaptation methods, by the name that `method.name` gives."""

from fastecb.engine.methods.atdoc import ATDOC
from fastecb.engine.methods.base import Method
from fastecb.engine.methods.bnm import BNM
from fastecb.engine.methods.cdac import CDAC
from fastecb.engine.methods.coal import COAL
from fastecb.engine.methods.dann import DANN
from fastecb.engine.methods.decota import DECOTA
from fastecb.engine.methods.ecb import ECB
from fastecb.engine.methods.ent import ENT
from fastecb.engine.methods.g_abc import GABC
from fastecb.engine.methods.gsde import GSDE
from fastecb.engine.methods.jan import JAN
from fastecb.engine.methods.mcc import MCC
from fastecb.engine.methods.mcd import MCD
from fastecb.engine.methods.mdd import MDD
from fastecb.engine.methods.mme import MME
from fastecb.engine.methods.proml import ProML
from fastecb.engine.methods.sentry import SENTRY
from fastecb.engine.methods.sla import SLA
from fastecb.engine.methods.source_only import SourceOnly
from fastecb.engine.methods.star import STar

METHODS: dict[str, type[Method]] = {
    "ecb": ECB,
    "source_only": SourceOnly,
    "ent": ENT,
    "mme": MME,
    "mcd": MCD,
    "dann": DANN,
    "cdac": CDAC,
    "sla": SLA,
    "decota": DECOTA,
    "proml": ProML,
    "g_abc": GABC,
    "star": STar,
    "sentry": SENTRY,
    "coal": COAL,
    "jan": JAN,
    "gsde": GSDE,
    "atdoc": ATDOC,
    "mdd": MDD,
    "mcc": MCC,
    "bnm": BNM,
}
