"""A card and its links. conf/target/h100.yaml explains each key."""

import dataclasses
from typing import Any, Literal, TypedDict


class Curve(TypedDict):
    """The measured times of one collective on one group, by rising size of the message."""

    kind: str
    devices: int
    nodes: int
    message_bytes: list[int]
    time_s: list[float]


class Measured(TypedDict):
    folder: str
    device_kind: str
    curves: list[Curve]


def _key(purpose: Literal["compiler", "rate"]) -> Any:
    return dataclasses.field(default=None, metadata={"purpose": purpose})


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    platform: Literal["cpu", "gpu"]
    gpus_per_node: int | None = _key("compiler")
    device_memory_size: int | None = _key("compiler")
    memory_fraction: float = 0.75
    # For the GPU compiler, under its own names.
    compute_capability: str | None = _key("compiler")
    core_count: int | None = _key("compiler")
    fpus_per_core: int | None = _key("compiler")
    clock_rate_ghz: float | None = _key("compiler")
    memory_bandwidth: int | None = _key("compiler")
    l2_cache_size: int | None = _key("compiler")
    shared_memory_per_core: int | None = _key("compiler")
    shared_memory_per_block_optin: int | None = _key("compiler")
    # For predicting time. A target that lacks any of them is planned without a time.
    peak_tflops: float | None = _key("rate")
    matmul_tflops: float | None = _key("rate")
    matmul_8bit_tflops: float | None = _key("rate")
    matmul_tf32_tflops: float | None = _key("rate")
    matmul_f64_tflops: float | None = _key("rate")
    attention_forward_tflops: float | None = _key("rate")
    attention_backward_tflops: float | None = _key("rate")
    sustained_share: float | None = _key("rate")
    memory_bandwidth_share: float | None = _key("rate")
    kernel_launch_us: float | None = _key("rate")
    node_bandwidth: float | None = _key("rate")
    network_bandwidth: float | None = _key("rate")
    collective_launch_us: float | None = _key("rate")
    node_latency_us: float | None = _key("rate")
    network_latency_us: float | None = _key("rate")
    switch_speedup: float | None = _key("rate")
    both_links_share: float | None = _key("rate")
    collective_cores: int | None = _key("rate")
    host_bandwidth: float | None = None  # without it, only a copy to or from the host has no time
    measured: Measured | None = dataclasses.field(default=None, hash=False)

    @property
    def limit_bytes(self) -> int | None:
        """What JAX may use of one device."""
        return None if self.device_memory_size is None else int(self.device_memory_size * self.memory_fraction)

    def lacking(self, purpose: Literal["compiler", "rate"]) -> list[str]:
        keys = (field.name for field in dataclasses.fields(self) if field.metadata.get("purpose") == purpose)
        return [key for key in keys if getattr(self, key) is None]

    @property
    def predicts(self) -> bool:
        return self.platform == "gpu" and not self.lacking("rate")
