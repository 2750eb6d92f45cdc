"""The ways in which a step can run, and the order in which they are given up."""

from dataclasses import dataclass, replace

from fastecb.engine.config.schema import Config
from fastecb.engine.distributed.world import World
from fastecb.kernels.network.variants import DEFAULT_VARIANT, Variant


@dataclass(frozen=True)
class FastPath:
    """The defaults are the plain step. No field changes the result."""

    graph: bool = False
    streams: bool = False
    fusion: str = "none"
    kernels: bool = False
    variant: Variant = DEFAULT_VARIANT

    @classmethod
    def asked_for(cls, config: Config, world: World) -> "FastPath":
        runtime, on_gpu = config.runtime, world.device.type == "cuda"
        # A graph would skip DeepSpeed's work on the host, and freeze apex's rate, which is a host float.
        uses_zero = world.distributed and runtime.zero_stage is not None
        capturable = not uses_zero and config.optimizer.backend == "fused"
        return cls(
            graph=on_gpu and runtime.cuda_graph and capturable,
            streams=on_gpu and runtime.streams,
            fusion="none" if runtime.fusion == "auto" and world.device.type == "cpu" else runtime.fusion,
            kernels=True,
        )

    def without_kernels(self) -> "FastPath":
        """The fused layers are kernels too, and the plain references may wait for the GPU."""
        return replace(self, graph=False, fusion="none", kernels=False)

    def untuned(self) -> "FastPath":
        return replace(self, variant=DEFAULT_VARIANT)

    def smaller(self) -> "FastPath | None":
        """The next that takes less memory."""
        if self.streams:
            return replace(self, streams=False)
        return replace(self, graph=False) if self.graph else None

    def plainer(self) -> list["FastPath"]:
        """Each part left out in turn, the cheapest loss first, and last of all the plain step."""
        paths = (
            self.untuned(),
            replace(self, streams=False),
            replace(self, graph=False),
            replace(self, fusion="none"),
            self.without_kernels(),
            FastPath(),
        )
        return [path for path in dict.fromkeys(paths) if path != self]

    def within(self, other: "FastPath") -> "FastPath":
        """What the two have in common."""
        return FastPath(
            self.graph and other.graph,
            self.streams and other.streams,
            self.fusion if self.fusion == other.fusion else "none",
            self.kernels and other.kernels,
            self.variant if self.variant == other.variant else DEFAULT_VARIANT,
        )

    def lost_in(self, other: "FastPath") -> str:
        """What this has and `other` lacks, in words."""
        names = {
            "kernels": "Triton's kernels",
            "fusion": "the fused layers",
            "streams": "streams",
            "graph": "the CUDA graph",
            "variant": "the tuned kernels",
        }
        return " and ".join(name for part, name in names.items() if vars(self)[part] != vars(other)[part])
