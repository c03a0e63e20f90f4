"""A target's rates as a long run sustains them, in operations, bytes and seconds."""

from dataclasses import dataclass
from typing import Literal, Self

from pipeline.targets import Target
from pipeline.targets.description import Curve

# Which of a GPU's units does the arithmetic. "f32" is the plain one, beside the tensor cores.
ArithmeticUnit = Literal["8bit", "16bit", "tf32", "f32", "f64"]


@dataclass(frozen=True)
class Rates:
    flops: dict[ArithmeticUnit, float]  # of large matmuls
    peak_flops: dict[ArithmeticUnit, float]
    attention_forward_flops: float
    attention_backward_flops: float
    instructions: float  # of elementwise code
    memory_bandwidth: float
    kernel_launch_s: float
    node_bandwidth: float
    network_bandwidth: float
    host_bandwidth: float | None
    collective_launch_s: float
    node_latency_s: float
    network_latency_s: float
    switch_speedup: float
    both_links_share: float
    collective_core_share: float
    curves: list[Curve]

    @classmethod
    def of(cls, target: Target) -> Self:
        if not target.predicts:
            raise ValueError(f"target {target.name} has no rates to predict from")

        def given(key: str) -> float:
            return float(getattr(target, key))

        def sustained(key: str) -> float:
            return given(key) * 1e12 * given("sustained_share")

        instructions = given("core_count") * given("fpus_per_core") * given("clock_rate_ghz") * 1e9
        peak = given("peak_tflops") * 1e12
        return cls(
            flops={
                "8bit": sustained("matmul_8bit_tflops"),
                "16bit": sustained("matmul_tflops"),
                "tf32": sustained("matmul_tf32_tflops"),
                "f32": 2 * instructions * given("sustained_share"),
                "f64": sustained("matmul_f64_tflops"),
            },
            peak_flops={
                "8bit": 2 * peak,
                "16bit": peak,
                "tf32": peak / 2,
                "f32": 2 * instructions,
                "f64": given("matmul_f64_tflops") * 1e12,
            },
            attention_forward_flops=sustained("attention_forward_tflops"),
            attention_backward_flops=sustained("attention_backward_tflops"),
            instructions=instructions,
            memory_bandwidth=given("memory_bandwidth") * given("memory_bandwidth_share") * given("sustained_share"),
            kernel_launch_s=given("kernel_launch_us") * 1e-6,
            node_bandwidth=given("node_bandwidth"),
            network_bandwidth=given("network_bandwidth"),
            host_bandwidth=target.host_bandwidth,
            collective_launch_s=given("collective_launch_us") * 1e-6,
            node_latency_s=given("node_latency_us") * 1e-6,
            network_latency_s=given("network_latency_us") * 1e-6,
            switch_speedup=given("switch_speedup"),
            both_links_share=given("both_links_share"),
            collective_core_share=min(1.0, given("collective_cores") / given("core_count")),
            curves=target.measured["curves"] if target.measured else [],
        )

    def matmul_flops(self, dtype: str) -> float:
        """At JAX's default precision, for a type by NumPy's name or HLO's."""
        return self.flops[unit_of(dtype)]


def unit_of(dtype: str) -> ArithmeticUnit:
    if dtype in ("bf16", "f16", "bfloat16", "float16"):
        return "16bit"
    if dtype in ("f32", "c64", "float32", "complex64"):
        return "tf32"
    if dtype in ("f64", "c128", "float64", "complex128"):
        return "f64"
    return "8bit" if dtype.startswith(("f8", "f4", "s8", "s4", "float8", "float4", "int8", "int4")) else "f32"
