"""Devices that can be compiled for but not run on, so that a GPU program can be read without a GPU."""

from typing import Any

import jax
from jax.experimental import topologies

from pipeline.sweep.target import Target, installed_cuda_version, require_compiler

# Autotuning times kernels on the card, and there is none.
COMPILER_OPTIONS: dict[str, Any] = {"xla_gpu_autotune_level": 0}


def target_devices(target: Target, count: int, gpus_per_node: int | None = None) -> list[jax.Device]:
    """`count` cards of a GPU target, filling one node after another. Compile for them with COMPILER_OPTIONS."""
    if target.platform != "gpu" or target.gpus_per_node is None:
        raise ValueError(f"{target.name} is not a GPU target")
    if count < 1:
        raise ValueError(f"cannot compile for {count} devices")
    require_compiler(target)
    per_node = min(count, gpus_per_node or target.gpus_per_node)
    nodes = -(-count // per_node)
    topology = topologies.get_topology_desc(
        target.name, "cuda", target_config=_target_config(target), topology=f"1x{nodes}x{per_node}"
    )
    return list(topology.devices[:count])


def _target_config(target: Target) -> str:
    """XLA's GpuTargetConfigProto as text. The limits at its end are those of every card in conf/target."""
    major, minor = str(target.compute_capability).split(".")
    return f"""
        platform_name: "CUDA"
        device_description_str: "{target.name}"
        dnn_version_info {{ major: 9 minor: 10 }}
        runtime_version {{ major: {installed_cuda_version()} minor: 0 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} }}
            core_count: {target.core_count}
            fpus_per_core: {target.fpus_per_core}
            clock_rate_ghz: {target.clock_rate_ghz}
            device_memory_size: {target.device_memory_size}
            memory_bandwidth: {target.memory_bandwidth}
            l2_cache_size: {target.l2_cache_size}
            shared_memory_per_core: {target.shared_memory_per_core}
            shared_memory_per_block_optin: {target.shared_memory_per_block_optin}
            shared_memory_per_block: 49152
            threads_per_block_limit: 1024
            threads_per_warp: 32
            threads_per_core_limit: 2048
            registers_per_core_limit: 65536
            registers_per_block_limit: 65536
            block_dim_limit_x: 2147483647
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
        }}"""
