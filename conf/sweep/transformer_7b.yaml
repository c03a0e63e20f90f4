# For `plan`: which layouts of a transformer of about 7B parameters fit on 8 to 256 H100s?
workload: transformer
strategy: [data_parallel, fsdp, tensor, fsdp_tensor]
devices: geom(8, 256)
size: 4096
target: h100
