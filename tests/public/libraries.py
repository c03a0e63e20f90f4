"""An environment for each public library, and the commands that run MaxText."""

import os
import subprocess
import sys
from pathlib import Path

import filelock

HERE = Path(__file__).parent
HOME = Path(os.environ.get("SHARDSWEEP_PUBLIC_HOME", HERE.parents[1] / ".venv-public"))
# No cloud, and no look-up of a cluster.
_OFFLINE = """
    run_name=trial hardware=cpu skip_jax_distributed_system=true steps=20 dataset_type=synthetic
    enable_checkpointing=false enable_tensorboard=false jax_cache_dir= log_config=false enable_goodput_recording=false
    monitor_goodput=false monitor_step_time_deviation=false enable_gcp_goodput_metrics=false
    enable_gcp_step_deviation_metrics=false
"""
# A model of a few thousand weights.
MAXTEXT = f"""{_OFFLINE}
    per_device_batch_size=2 max_target_length=32 base_emb_dim=64 base_mlp_dim=128 base_num_query_heads=4
    base_num_kv_heads=4 head_dim=16 base_num_decoder_layers=2 vocab_size=256 sharding_tolerance=0.5
    attention=dot_product
"""
# To which a model_name is added.
LARGE = f"{_OFFLINE} per_device_batch_size=2 max_target_length=4096 attention=cudnn_flash_jax packing=false "
EXPERTS = """
    decoder_block=mixtral num_experts=4 num_experts_per_tok=2 base_moe_mlp_dim=128 ici_expert_parallelism=2
    ici_fsdp_parallelism=2 megablox=false sparse_matmul=true use_ring_of_experts=true
"""


def python_of(library):
    HOME.mkdir(exist_ok=True)
    with filelock.FileLock(HOME / f"{library}.lock"):
        if not (HOME / library / ".installed").exists():
            path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # for uv
            command = [HERE / "install.sh", library, HOME / library, os.environ.get("SHARDSWEEP_PUBLIC_PYTHON", "3.12")]
            subprocess.run(command, env=os.environ | {"PATH": path}, check=True)
    return HOME / library / "bin" / "python"


def packages_of(library):
    return next(python_of(library).parents[1].glob("lib/*/site-packages"))


def maxtext_command(folder, keys):
    base = packages_of("maxtext") / "maxtext/configs/base.yml"
    return ["-m", "maxtext.trainers.pre_train.train", base, f"base_output_directory={folder}/run", *keys.split()]
