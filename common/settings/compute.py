"""How a machine does the work. Unlike the other sections, it may change on resuming."""

from typing import Literal

from fedprompt.common.settings.limits import Cap, NonNegative, Positive, Text, Threads
from fedprompt.common.settings.section import Section


class ComputeSettings(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    workers: Cap | None = None
    threads: Threads | None = None
    cache_gb: NonNegative = 10.0
    step_gb: Positive | None = None
    ray_address: Text | None = None
