"""The GPUs that the kernels are for. This module imports no JAX, so it is safe on any version."""

import dataclasses
from dataclasses import dataclass


@dataclass(frozen=True)
class Chip:
    family: str
    capability: tuple[int, int]
    cores: int  # multiprocessors
    shared_memory: int  # bytes that one block may use
    interpreted: bool = False  # whether the kernels run on the CPU, in the GPU interpreter

    @property
    def has_wgmma(self) -> bool:
        return self.family == "h100"

    @property
    def has_tcgen05(self) -> bool:
        return self.family == "thor"

    @property
    def name(self) -> str:
        """Such as "h100", "spark:170" for 170 multiprocessors, or "thor:interpreted"."""
        cores = [] if self.cores == CHIPS[self.family].cores else [str(self.cores)]
        return ":".join([self.family, *cores, *(["interpreted"] if self.interpreted else [])])

    @staticmethod
    def named(name: str) -> "Chip":
        family, *details = name.split(":")
        cores = next((int(detail) for detail in details if detail.isdigit()), CHIPS[family].cores)
        return dataclasses.replace(CHIPS[family], cores=cores, interpreted="interpreted" in details)

    @staticmethod
    def of(capability: str, cores: int) -> "Chip | None":
        """The chip with a compute capability such as "9.0", if the kernels run on it. RTX 50 cards are like Spark."""
        family = {"9.0": "h100", "11.0": "thor", "12.0": "spark", "12.1": "spark"}.get(capability)
        return None if family is None else dataclasses.replace(CHIPS[family], cores=cores or CHIPS[family].cores)

    def stages(self, stage_bytes: int, blocks: int) -> int:
        """How many pipeline stages fit when this many blocks share a multiprocessor."""
        overhead = 2048  # the driver's kilobyte, and one for barriers and alignment
        return ((self.shared_memory + 1024) // blocks - overhead) // stage_bytes


CHIPS = {
    "h100": Chip("h100", (9, 0), 132, 232448),
    "thor": Chip("thor", (11, 0), 20, 232448),
    "spark": Chip("spark", (12, 1), 48, 101376),
}
